-- A Latin letter with an accent can be one character or two. macOS tends to write two in file
-- names, and nearly everything else writes one.
local accents = {}

-- For each combining mark, pairs of a plain letter and the one character that has both.
local PAIRS = {
  [0x300] = "AÀEÈIÌOÒUÙaàeèiìoòuù",
  [0x301] = "AÁEÉIÍOÓUÚYÝaáeéiíoóuúyýCĆcćLĹlĺNŃnńRŔrŕSŚsśZŹzź",
  [0x302] = "AÂEÊIÎOÔUÛaâeêiîoôuûCĈcĉGĜgĝHĤhĥJĴjĵSŜsŝWŴwŵYŶyŷ",
  [0x303] = "AÃNÑOÕaãnñoõIĨiĩUŨuũ",
  [0x304] = "AĀaāEĒeēIĪiīOŌoōUŪuū",
  [0x306] = "AĂaăEĔeĕGĞgğIĬiĭOŎoŏUŬuŭ",
  [0x307] = "CĊcċEĖeėGĠgġIİZŻzż",
  [0x308] = "AÄEËIÏOÖUÜaäeëiïoöuüyÿYŸ",
  [0x30a] = "AÅaåUŮuů",
  [0x30b] = "OŐoőUŰuű",
  [0x30c] = "CČcčDĎdďEĚeěLĽlľNŇnňRŘrřSŠsšTŤtťZŽzž",
  [0x327] = "CÇcçGĢgģKĶkķLĻlļNŅnņRŖrŗSŞsşTŢtţ",
  [0x328] = "AĄaąEĘeęIĮiįUŲuų",
}

local joined, parted = {}, {}
for mark, letters in pairs(PAIRS) do
  for plain, accented in letters:gmatch("(%a)(" .. utf8.charpattern .. ")") do
    joined[plain .. utf8.char(mark)], parted[accented] = accented, plain .. utf8.char(mark)
  end
end

---@param text string
---@return string
function accents.join(text) return (text:gsub("%a\xcc.", joined)) end

---@param text string
---@return string
function accents.part(text) return (text:gsub(utf8.charpattern, parted)) end

return accents
