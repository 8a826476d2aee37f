-- A legend says which value of a mask is which class. This reads one from the lines of a file.
local delimited = require "dnnlua.util.delimited"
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
    if field:find "^%d+$" then
      table.insert(numbers, math.tointeger(tonumber(field)))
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

---Unless every line but a heading has a value, the lines are just names.
---@param lines string[]
---@return dnn.Legend
function legends.read(lines)
  local legend = { names = {}, values = {} }
  for i, line in ipairs(lines) do
    local name, value = read_line(line)
    if value then
      table.insert(legend.names, name)
      table.insert(legend.values, value)
    elseif i > 1 or #lines < 3 then
      local first = lines[1] == "__ignore__" and 2 or 1 -- LabelMe's has no value.
      return { names = table.move(lines, first, #lines, 1, {}) }
    end
  end
  return legend
end

return legends
