-- Reads a set in COCO's or YOLO's files as one with masks, which are painted from its outlines.
local box_sets = require "dnnlua.data.read.box_sets"
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local labels = require "dnnlua.data.labels"
local matching = require "dnnlua.data.classes"
local numbers = require "dnnlua.util.numbers"
local options = require "dnnlua.util.options"
local outlines = require "dnnlua.data.read.outlines"
local survey = require "dnnlua.data.source.survey"

local BACKGROUND, MOST_CLASSES = "background", 255

---@param path string
---@param names string[]
---@return string[] classes with the background first
local function with_background(path, names)
  local classes = { BACKGROUND }
  for _, name in ipairs(names) do
    if name ~= BACKGROUND then table.insert(classes, name) end
  end
  if #classes > MOST_CLASSES then
    errors.raise("%s has %d classes, and the limit for masks is %d", path, #classes, MOST_CLASSES)
  end
  return classes
end

---Where things overlap, the smaller one lies on top, so that it does not vanish.
---@param rows table[] an image's boxes
---@param own string[] the names of their classes
---@param label_of fun(name: string): integer?
---@return dnn.Outline[]? list
---@return string? fault
local function outlines_of(rows, own, label_of)
  local areas, list = {}, {}
  for i, row in ipairs(rows) do
    areas[i] = row[4] * row[5]
  end
  for rank, i in ipairs(numbers.ranking(areas)) do
    local name, fault = own[math.abs(rows[i][1])], outlines.fault(rows[i].outline)
    if fault then return nil, fault end
    if not label_of(name) then return nil, ('"%s" is not among the classes'):format(name) end
    list[rank] = options.merge(rows[i].outline, { label = label_of(name) })
  end
  return list
end

---@param path string
---@param settings dnn.MaskSetOptions
---@return dnn.MaskPart[]
---@return string[] classes
return function(path, settings)
  local reading = options.merge(settings)
  reading.classes = nil -- They are matched by name here, since they have the background too.
  local boxed, own = box_sets.read(path, reading)
  local given = settings.classes and labels.names("dnn.data.open", settings.classes, 0)
  local classes, parts = with_background(path, given or own), {}
  local how, label_of = decoding.new({ exif = settings.exif }, 0), matching.index(classes)
  for i, part in ipairs(boxed) do
    local faults, all = {}, core.permutation(#part.images)
    local facts = survey.facts(files.records(part.images), how, all, { faults = faults })
    parts[i] = { name = part.name, split = part.split, examples = {}, faults = {} }
    for place, image in ipairs(part.images) do
      local list, fault = outlines_of(part.boxes[place] or {}, own, label_of)
      if list and not faults[place] then
        local size = survey.row(facts, place)
        table.insert(parts[i].examples, { image = image, mask = size, outlines = list })
      else
        table.insert(parts[i].faults, faults[place] or ("%s: %s"):format(image, fault))
      end
    end
  end
  return parts, classes
end
