-- Damages a file's bytes with math.random, in ways that parsers tend to trip over.

-- stylua: ignore
local NUMBERS = {
  "0", "-1", "1", "2", "3", "7", "1.5", "-0.5", "1e30", "1e999", "nan", "inf", "0x10", "", "2147483647",
  "2147483648", "4294967297", "9223372036854775807", "-9223372036854775808", "99999999999999999999",
}
-- stylua: ignore
local WORDS = {
  "{", "}", "[", "]", "[]", "{}", '"', '""', "'", ",", ":", "\n", "\\", "%", "%s", "null", "true", "\0",
  "\xff", "\xff\xfe", "\x80\x80\x80\x80\x08", "\xff\xff\xff\xff\xff\xff\xff\xff\xff\1", "\xff\xff\xff\x7f",
}
local TOKENS =
  { '()"[^"\n]*"()', '()\\"[%w_.]*\\"()', "()[%a_]+()", "()[^\n]*\n()", "()%b{}()", "()%b[]()" }

local function any(list) return list[math.random(#list)] end

local function splice(bytes, first, after, text)
  return bytes:sub(1, first - 1) .. text .. bytes:sub(after)
end

-- Where a random match starts and ends; or a random empty place, if there is none.
local function find(bytes, pattern)
  local found, at = {}, math.random(#bytes + 1)
  for first, after in bytes:gmatch(pattern) do
    found[#found + 1] = { first, after }
  end
  return table.unpack(found[1] and any(found) or { at, at })
end

-- Most of a sparse file is zeros that nothing reads, so a place is chosen near something else.
local function place(bytes)
  local at = bytes:find("[^\0]", math.random(#bytes + 1)) or 1
  return math.max(at + math.random(-2, 8), 1)
end

local function overwrite(bytes, text)
  local at = place(bytes)
  return splice(bytes, at, at + #text, text)
end

local function change_byte(bytes) return overwrite(bytes, string.char(math.random(0, 255))) end
local function change_word(bytes) return overwrite(bytes, any(WORDS)) end
local function cut_off(bytes) return bytes:sub(1, math.random(0, #bytes)) end

local function nudge_byte(bytes)
  local at = place(bytes)
  return splice(bytes, at, at + 1, string.char((bytes:byte(at) or 0) ~ 1 << math.random(0, 7)))
end

local function change_number(bytes)
  local first, after = find(bytes, "()%d[%d.]*()")
  return splice(bytes, first, after, any(NUMBERS))
end

-- Drops a token, doubles it, or puts a word or another token of its kind in its place.
local function change_token(bytes)
  local kind = any(TOKENS)
  local first, after = find(bytes, kind)
  local from, to = find(bytes, kind)
  local other = bytes:sub(from, to - 1)
  local choices = { "", bytes:sub(first, after - 1):rep(2), other, other, any(WORDS), any(NUMBERS) }
  return splice(bytes, first, after, any(choices))
end

local BINARY = { change_byte, change_byte, nudge_byte, nudge_byte, change_word, cut_off }
local TEXT = { change_number, change_number, change_token }

return function(bytes, is_text)
  for _ = 1, any { 1, 1, 1, 2, 4 } do
    bytes = any(is_text and math.random(10) > 1 and TEXT or BINARY)(bytes)
  end
  return bytes
end
