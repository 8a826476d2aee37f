-- Capitals and digits of 3 by 5 dots, to caption boxes with. Each octal digit is a row.
local accents = require "dnnlua.util.accents"

local font = { WIDTH = 3, HEIGHT = 5 }

-- stylua: ignore
local GLYPHS = {
  A = "25755", B = "65656", C = "34443", D = "65556", E = "74647", F = "74644", G = "34553",
  H = "55755", I = "72227", J = "11152", K = "55655", L = "44447", M = "57755", N = "65555",
  O = "25552", P = "65644", Q = "25573", R = "65655", S = "34216", T = "72222", U = "55557",
  V = "55552", W = "55775", X = "55255", Y = "55222", Z = "71247",
  ["0"] = "75557", ["1"] = "26227", ["2"] = "71747", ["3"] = "71317", ["4"] = "55711",
  ["5"] = "74717", ["6"] = "74757", ["7"] = "71122", ["8"] = "75757", ["9"] = "75717",
  [" "] = "00000", ["%"] = "51245", ["-"] = "00700", ["_"] = "00007", ["."] = "00002",
  [","] = "00024", [":"] = "02020", ["/"] = "11244", ["'"] = "22000", ["?"] = "61202",
}

---@param text string
---@return integer[][] dots { column, row } from 0, with a column left between two characters
---@return integer width
function font.render(text)
  local dots, left = {}, 0
  local plain = accents.part(text):gsub("[\xcc\xcd][\x80-\xbf]", ""):upper()
  for character in plain:gmatch(utf8.charpattern) do
    local glyph = tonumber(GLYPHS[character] or GLYPHS["?"], 8)
    for place = 0, font.WIDTH * font.HEIGHT - 1 do
      if glyph >> font.WIDTH * font.HEIGHT - 1 - place & 1 == 1 then
        dots[#dots + 1] = { left + place % font.WIDTH, place // font.WIDTH }
      end
    end
    left = left + font.WIDTH + 1
  end
  return dots, left - 1
end

return font
