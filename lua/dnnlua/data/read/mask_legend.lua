-- A legend says which value of a mask is which class. This reads one from the lines of a file.
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"

local legends = {}

---A grey level or a palette's index, or a colour as "#rrggbb".
---@alias dnn.MaskValue integer|string

---@class dnn.Legend
---@field names string[]
---@field values? dnn.MaskValue[] one for each name, if they are known

local FILES = {
  "class_dict.csv",
  "classes.csv",
  "_classes.csv",
  "labelmap.txt",
  "label_colors.txt",
  "classes.txt",
  "class_names.txt",
  "labels.txt",
  "codes.txt",
}

---@param folders string[] the nearest first
---@return string? path
function legends.find(folders)
  for _, folder in ipairs(folders) do
    for _, name in ipairs(FILES) do
      if files.kind(folder .. "/" .. name) == "file" then return folder .. "/" .. name end
    end
  end
  return nil
end

---A line has a name and a value in either order: "road,128,64,128", "road:#804080" or "7 road".
---@param line string
---@return string name
---@return dnn.MaskValue? value
local function read_line(line)
  local name, numbers, colour = nil, {}, nil
  local leading, rest = line:match "^([%d%s]*%d)%s+(%a.*)$"
  if leading then line = leading:gsub("%s+", ",") .. "," .. rest end
  for piece in line:gmatch "[^,;:\t]+" do
    local field = delimited.trim(piece):match '^"?(.-)"?$'
    local number = field:find "^%d" and math.tointeger(tonumber(field))
    if number then
      table.insert(numbers, number)
    elseif field:find "^#%x%x%x%x%x%x$" then
      colour = field:lower()
    elseif field ~= "" then
      name = name or field
    end
  end
  if #numbers >= 3 then colour = ("#%02x%02x%02x"):format(table.unpack(numbers, #numbers - 2)) end
  local value = colour or #numbers == 1 and numbers[1] or nil
  return name or tostring(value), value
end

---@param line string
---@return boolean is_aside it is a comment, or an empty row of a table
local function is_aside(line) return line:find "^#[^%x]" ~= nil or not line:find '[^%s,;:"]' end

---The lines are a table if they have both names and values, or if each is just a value. A table may
---have headings. Other lines are just names, in the order of their values.
---@param lines string[]
---@return dnn.Legend
function legends.read(lines)
  local legend, is_seen, named, stray = { names = {}, values = {} }, {}, 0, nil
  for _, line in ipairs(lines) do
    local name, value = read_line(line)
    if value and not is_aside(line) and not is_seen[value] then
      table.insert(legend.names, name)
      table.insert(legend.values, value)
      is_seen[value], named = true, named + (name == tostring(value) and 0 or 1)
    elseif
      not is_aside(line) and (legend.names[1] or not line:find "[,;:\t]" or line:find "%d%s*,")
    then
      stray = stray or line
    end
  end
  if not stray and (named > 1 or #legend.names == #lines) then return legend end
  if named > 1 and 2 * named >= #lines then
    errors.raise('the class "%s" needs a value of its own, as the others have', stray)
  end
  local first = lines[1] == "__ignore__" and 2 or 1 -- LabelMe's has no value.
  return { names = table.move(lines, first, #lines, 1, {}) }
end

return legends
