-- Fields of text as people and spreadsheets save them, and files of names.
local files = require "dnnlua.util.files"
local text = require "dnnlua.util.text"

local delimited = {}

-- A quote that stays open for more lines than this is a stray one.
local MOST_JOINED = 100

---@param field string
---@return string
function delimited.trim(field)
  local first = field:find "%S"
  return first and field:match(".*%S", first) or ""
end

---The file that each result of `names` came from, for messages.
---@type table<string[], string>
delimited.file_of = setmetatable({}, { __mode = "k" })

---The names in a file that has one on each line, trimmed. A spreadsheet puts quotes around all of
---them or around those with a comma, and these are taken off.
---@param path string
---@param encoding? string
---@return string[]
function delimited.names(path, encoding)
  local names, are_all_quoted = {}, true
  for _, line in ipairs(text.read_lines(path, encoding)) do
    if line:find "%S" then names[#names + 1] = delimited.trim(line) end
  end
  files.refuse_empty(path)
  for _, name in ipairs(names) do
    are_all_quoted = are_all_quoted and name:find '^".*"$' ~= nil
  end
  for i, name in ipairs(names) do
    local inner = name:match '^"(.*)"$'
    if inner and (are_all_quoted or inner:find "[,;]" or inner:find '""') then
      names[i] = inner:gsub('""', '"')
    end
  end
  delimited.file_of[names] = path
  return names
end

---A field in double quotes, if the line has one at `at` and nothing but blanks follows it.
---@param line string
---@param at integer
---@param separator string
---@return string? field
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
  field = delimited.trim(field:gsub("^\u{a0}", ""):gsub("\u{a0}$", ""))
  return delimited.trim(
    field:match '^"(.*)"$' or field:match "^'(.*)'$" or field:match "^“(.*)”$" or field
  )
end

---@param line string
---@return boolean
local function has_odd_quotes(line) return select(2, line:gsub('"', "")) % 2 == 1 end

---Joins the lines that a quoted field spans. Those that it takes become empty, so that the others
---keep their numbers.
---@param lines string[]
---@return string[] lines
function delimited.join_quoted(lines)
  for first, line in ipairs(lines) do
    if line:find '[,;\t|]"' and has_odd_quotes(line) then
      local last, limit = first + 1, math.min(first + MOST_JOINED, #lines)
      while last <= limit and not has_odd_quotes(lines[last]) do
        last = last + 1
      end
      local closes = last <= limit and lines[last]:gsub('""', ""):match '^[^"]*"(.?)'
      if closes and closes:find "^[,;\t|]?$" then
        lines[first] = table.concat(lines, " ", first, last)
        for joined = first + 1, last do
          lines[joined] = ""
        end
      end
    end
  end
  return lines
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

---A flag gives a column's number as text.
---@param name string that is no heading
---@return integer?
function delimited.column_number(name)
  return math.tointeger(tonumber(name:match "^[1-9]%d?%d?$" or ""))
end

---A line of a CSV file. Text that a spreadsheet would take for a formula gets a leading apostrophe.
---@param cells (string|number)[]
---@return string
function delimited.line(cells)
  local fields = {}
  for i, cell in ipairs(cells) do
    local field = tostring(cell)
    if math.type(cell) == "float" then
      field = ("%.7g"):format(cell)
    elseif field:find "^%s*[=+@-]" and not tonumber(field) then
      field = "'" .. field
    end
    fields[i] = field:find '[,;"\t\r\n]' and '"' .. field:gsub('"', '""') .. '"' or field
  end
  return table.concat(fields, ",")
end

---@param heading string
---@return string
local function plain_heading(heading)
  return (text.composed(heading):lower():gsub("^#%s*", ""):gsub("[ -]", "_"))
end

---Finds a column by its heading, whatever the case, and with blanks, dashes and underscores alike.
---@param header? string[]
---@param name string|integer or its number
---@return integer?
function delimited.column(header, name)
  if type(name) == "number" then return name end
  local found
  for column, heading in ipairs(header or {}) do
    if heading == name then return column end
    if not found and plain_heading(heading) == plain_heading(tostring(name)) then found = column end
  end
  return found
end

return delimited
