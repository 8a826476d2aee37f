-- Reads an HDF5 file of inputs and their targets, or a list of such files, as Caffe has them.
local Dataset = require "dnnlua.data.dataset"
local Resident = require "dnnlua.data.source.resident"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local hdf5 = require "dnnlua.io.hdf5"
local labels = require "dnnlua.data.labels"
local locator = require "dnnlua.data.read.locator"
local options = require "dnnlua.util.options"
local rearrange = require "dnnlua.ops.rearrange"
local shapes = require "dnnlua.graph.shape"
local text = require "dnnlua.util.text"

local reader = {}

local OPTIONS = {
  classes = { "table|count" },
  inputs = { "string", "data" },
  labels = { "string", "label" },
  targets = { { "label", "numbers" } },
}

local EXTENSIONS = { h5 = true, hdf5 = true, hdf = true, hd5 = true }

---@param path string
---@return boolean
function reader.recognises(path)
  if hdf5.recognises(path) then return true end
  if files.kind(path) ~= "file" then return false end
  local first_line = files.head(path, 4096):match "^%s*([^\r\n]*)"
  return EXTENSIONS[first_line:lower():match "%.(%w+)%s*$"] == true
end

---The files that a list names: one on each line, or several with blanks between them.
---@param list string
---@param roots string[] the folders that they may start from, in order of preference
---@param follow? dnn.Locator finds a file that has been moved
---@return string[] paths
function reader.listed(list, roots, follow)
  local lines, paths = text.read_lines(list, text.BYTES), {}
  for i, line in ipairs(lines) do
    lines[i] = delimited.trim(line)
  end
  local locate = locator.choose(roots, lines, text.BYTES)
  for number, line in ipairs(lines) do
    for name in line:gmatch(locate(line) and ".+" or "%S+") do
      paths[#paths + 1] = locate(name)
        or follow and follow(name)
        or errors.raise('%s, line %d: there is no file "%s"', list, number, name)
    end
  end
  if not paths[1] then errors.raise("%s lists no HDF5 files", list) end
  return paths
end

---Checks that files have the named arrays, with one row of each for every example.
---@param paths string[]
---@param names string[]
---@return dnn.Shape[] shapes of one row of each array
---@return integer[] counts of each file's rows
function reader.measure(paths, names)
  local row_shapes, counts = {}, {}
  for i, path in ipairs(paths) do
    local file <close> = hdf5.open(path)
    for j, name in ipairs(names) do
      local shape = file:describe(name)
      local row = { table.unpack(shape, 2) }
      counts[i], row_shapes[j] = counts[i] or shape[1], row_shapes[j] or row
      if not shape[1] then
        errors.raise('%s: "%s" is one number, and must have a row for each example', path, name)
      elseif shape[1] ~= counts[i] then
        local problem = '%s: "%s" has %d rows, but "%s" has %d; each needs one for each example'
        errors.raise(problem, path, name, shape[1], names[1], counts[i])
      elseif shapes.count(row) ~= shapes.count(row_shapes[j]) then
        local found, first = table.concat(row, "x"), table.concat(row_shapes[j], "x")
        errors.raise('%s: a row of "%s" is %s, but %s in %s', path, name, found, first, paths[1])
      end
    end
  end
  return row_shapes, counts
end

---@param paths string[]
---@param name string
---@param row dnn.Shape
---@return dnn.Tensor rows u8 if all files have bytes, and else f32
local function read_all(paths, name, row)
  local parts, are_bytes = {}, true
  for i, path in ipairs(paths) do
    local file <close> = hdf5.open(path)
    local is_bytes = select(2, file:describe(name)) == "u8"
    parts[i], are_bytes = file:elements(name, is_bytes and "u8" or "f32"), are_bytes and is_bytes
  end
  for i, part in ipairs(parts) do
    parts[i] = part:to(are_bytes and "u8" or "f32")
  end
  return (parts[2] and rearrange.cat(parts, 1) or parts[1]):reshape { -1, table.unpack(row) }
end

---Caffe's files keep classes as floats, so only the numbers can tell what they are.
---@param targets dnn.Tensor
---@return boolean
local function look_like_classes(targets)
  return targets:dim() == 1 and targets:floor():clamp(0):eq(targets):all():item() == 1
end

---@param path string
---@param settings? table
---@return dnn.Dataset
function reader.open(path, settings)
  settings = options.read("dnn.data.open", settings, OPTIONS)
  local paths = hdf5.recognises(path) and { path }
    or reader.listed(path, { locator.folder_of(path), "" })
  local input, target = table.unpack((reader.measure(paths, { settings.inputs, settings.labels })))
  if #input == 2 then table.insert(input, 1, 1) end
  local inputs = read_all(paths, settings.inputs, input)
  local targets = read_all(paths, settings.labels, shapes.count(target) > 1 and target or {})
  targets = targets:to "f32"
  local are_classes = settings.targets == "label" or settings.classes ~= nil
  if not (are_classes or settings.targets) then are_classes = look_like_classes(targets) end
  local classes = settings.classes and labels.names(path, settings.classes, 0)
  if are_classes then
    local largest
    targets, largest = labels.read(path, targets, 0, classes)
    classes = classes or labels.names(path, largest, 0)
  end
  local source = Resident.new(inputs, targets)
  source.has_unknown_colours = true
  return Dataset.new(source, classes)
end

return reader
