-- Text as people and spreadsheets save it: its encodings, its line ends and its quoted fields.
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"

local delimited = {}

local LONGEST_LINE = 1 << 16

local BYTE_ORDERS = { ["\xff\xfe"] = "<I2", ["\xfe\xff"] = ">I2" }

-- What Windows-1252 has from 0x80 to 0x9f. The rest of it is Latin-1.
local WINDOWS_CHARACTERS =
  "€?‚ƒ„…†‡ˆ‰Š‹Œ?Ž??‘’“”•–—˜™š›œ?žŸ"

---@param bytes string
---@param unit string the format of 16 bits
---@return string
local function from_utf16(bytes, unit)
  local characters = {}
  for at = 3, #bytes - 1, 2 do
    local code, last = unit:unpack(bytes, at), #characters
    if code >> 10 == 0x37 and last > 0 then -- the second half of a pair
      local high = utf8.codepoint(characters[last], 1, 1, true)
      characters[last] = utf8.char(0x10000 + ((high & 0x3ff) << 10 | code & 0x3ff))
    else
      characters[last + 1] = utf8.char(code)
    end
  end
  return table.concat(characters)
end

---Text that is not UTF-8 is taken to be Windows-1252.
---@param text string
---@return string
function delimited.to_utf8(text)
  if utf8.len(text) then return text end
  return (
    text:gsub("[\x80-\xff]", function(character)
      local code = character:byte()
      if code >= 0xa0 then return utf8.char(code) end
      return WINDOWS_CHARACTERS:match(
        utf8.charpattern,
        utf8.offset(WINDOWS_CHARACTERS, code - 0x7f)
      )
    end)
  )
end

---@param head string a file's first bytes
---@return boolean
function delimited.is_text(head)
  local unit = BYTE_ORDERS[head:sub(1, 2)]
  return not (unit and from_utf16(head, unit) or head):find "[\0-\8\14-\25]"
end

---@param text string
---@return string
function delimited.trim(text)
  local first = text:find "%S"
  return first and text:match(".*%S", first) or ""
end

---Undoes what editors do to text: byte-order marks, UTF-16 and other line ends.
---@param bytes string
---@return string
function delimited.plain(bytes)
  local function as_feeds(returns, feed) return feed == "" and ("\n"):rep(#returns) or feed end
  local unit = BYTE_ORDERS[bytes:sub(1, 2)]
  local text = (unit and from_utf16(bytes, unit) or bytes):gsub("\u{feff}", ""):gsub("\26$", "")
  return (text:gsub("(\r+)(\n?)", as_feeds))
end

---Every line, without its end.
---@param bytes string
---@return string[]
function delimited.lines(bytes)
  local lines = {}
  for line in (delimited.plain(bytes) .. "\n"):gmatch "([^\n]*)\n" do
    lines[#lines + 1] = line
  end
  return lines
end

---Every line of a file.
---@param path string
---@return string[]
function delimited.read(path)
  local lines = delimited.lines(files.head(path))
  for number, line in ipairs(lines) do
    if #line > LONGEST_LINE then
      errors.raise("%s, line %d: it is over the limit of %d bytes", path, number, LONGEST_LINE)
    end
  end
  return lines
end

---The file that each result of `names` came from, for messages.
---@type table<string[], string>
delimited.file_of = setmetatable({}, { __mode = "k" })

---The lines that are not blank, trimmed, as a file of class names has them.
---@param path string
---@return string[]
function delimited.names(path)
  local names = {}
  for _, line in ipairs(delimited.lines(files.head(path))) do
    if line:find "%S" then names[#names + 1] = delimited.trim(delimited.to_utf8(line)) end
  end
  delimited.file_of[names] = path
  return names
end

---A field in double quotes, if the line has one at `at` and nothing but blanks follows it.
---@param line string
---@param at integer
---@param separator string
---@return string? text
---@return integer stop the place of the separator after it
local function read_quoted(line, at, separator)
  local first = line:match('^ *"()', at)
  local after = first
  while after do
    after = line:match('"()', after)
    if after and line:sub(after, after) ~= '"' then
      local stop = line:find(separator, after, true) or #line + 1
      if line:sub(after, stop - 1):find "%S" then break end
      return line:sub(first, after - 2):gsub('""', '"'), stop
    end
    after = after and after + 1
  end
  return nil, line:find(separator, at, true) or #line + 1
end

---@param field string
---@return string
function delimited.unquote(field)
  local text = delimited.trim(field:gsub("^\u{a0}", ""):gsub("\u{a0}$", ""))
  return delimited.trim(
    text:match '^"(.*)"$' or text:match "^'(.*)'$" or text:match "^“(.*)”$" or text
  )
end

---A line's fields, trimmed. One in double quotes may hold the separator.
---@param line string
---@param separator string one character
---@return string[]
function delimited.fields(line, separator)
  local fields, at = {}, 1
  while at <= #line + 1 do
    local quoted, stop = read_quoted(line, at, separator)
    fields[#fields + 1] = quoted and delimited.trim(quoted)
      or delimited.unquote(line:sub(at, stop - 1))
    at = stop + 1
  end
  return fields
end

return delimited
