-- Images whose targets are boxes, from the files of YOLO, Pascal VOC or COCO.
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local labels = require "dnnlua.data.labels"
local matching = require "dnnlua.data.classes"
local numbers = require "dnnlua.util.numbers"
local options = require "dnnlua.util.options"
local record_sets = require "dnnlua.data.read.record_sets"
local yolo = require "dnnlua.data.read.box_yolo"

local box_sets = { targets = "boxes", has_records = true }

local NAME = "dnn.data.boxes"

---@class dnn.BoxSetOptions: dnn.RecordOptions
---@field classes? string|string[]|integer a file of names, the names, or their number
---@field max_boxes? integer the boxes that are kept of one image; all by default
---@field split? dnn.Split the only part to read, if the set has it
---@field root? string the folder of the images that a COCO file names

local OPTIONS = options.merge(record_sets.OPTIONS, {
  classes = { "string|table|count" },
  max_boxes = { "count" },
  root = { "string" },
  resize_mode = { { "squash" } }, -- boxes would not follow the others
  split = { { "train", "val", "test" } },
  targets = { { "boxes" } },
})

---@class dnn.BoxPart
---@field name string
---@field split? dnn.Split
---@field images string[]
---@field boxes table<integer, table[]> rows of dnn.Boxes, for each image that has a file of them;
---  a row may also have its `outline`

---@class dnn.BoxFormat
---@field find fun(path: string, split?: dnn.Split): any what `read` takes, if it is such a set
---@field read fun(plan: any, settings: table, findings: dnn.BoxFindings): dnn.BoxPart[], string[]

---@type dnn.BoxFormat[]
local FORMATS = { yolo, require "dnnlua.data.read.box_voc", (require "dnnlua.data.read.box_coco") }

local FAULTS_SHOWN = 10
local ROW = "<fffff"

---@param places string[]
---@param format string takes their number and the first
local function warn(places, format)
  if places[1] then console.tell(format, numbers.commas(#places), places[1]) end
end

---@param faults string[]
local function stop_at(faults)
  if not faults[1] then return end
  local shown = table.concat(faults, "\n", 1, math.min(#faults, FAULTS_SHOWN))
  local rest = #faults > FAULTS_SHOWN
    and ("\nand %s more"):format(numbers.commas(#faults - FAULTS_SHOWN))
  errors.raise("%s%s", shown, rest or "")
end

---@param rows number[][]
---@param most? integer
---@return string bytes
local function pack(rows, most)
  local parts = {}
  for i = 1, math.min(#rows, most or #rows) do
    parts[i] = ROW:pack(table.unpack(rows[i]))
  end
  return table.concat(parts)
end

---@param packed string[] each image's rows
---@return dnn.Boxes
local function stack(packed)
  local row, longest = ROW:packsize(), 0
  for _, rows in ipairs(packed) do
    longest = math.max(longest, #rows, row)
  end
  for i, rows in ipairs(packed) do
    packed[i] = rows .. ("\0"):rep(longest - #rows)
  end
  return core.from_bytes("f32", { #packed, longest // row, 5 }, table.concat(packed))
end

---@param part dnn.BoxPart
local function tell_of_unlabelled(part)
  local unlabelled = {}
  for i, image in ipairs(part.images) do
    if not part.boxes[i] then table.insert(unlabelled, image) end
  end
  warn(unlabelled, "images without a label file count as background (%s); the first: %s")
end

---@param part dnn.BoxPart
---@param most? integer
---@return dnn.Boxes
local function as_tensor(part, most)
  local packed, crowded = {}, {}
  for i, image in ipairs(part.images) do
    local rows = part.boxes[i] or {}
    if #rows > (most or #rows) then table.insert(crowded, image) end
    packed[i] = pack(rows, most)
  end
  warn(crowded, ("images with over %d boxes lose the rest (%%s); the first: %%s"):format(most or 0))
  return stack(packed)
end

---Gives the boxes the labels that their classes have among `wanted`.
---@param part dnn.BoxPart
---@param own string[]
---@param wanted string[]
local function relabel(part, own, wanted)
  local label_of = matching.index(wanted)
  for place, image in ipairs(part.images) do
    for _, row in ipairs(part.boxes[place] or {}) do
      local name = own[math.abs(row[1])]
      local label = label_of(name)
      if not label then
        local message = '%s has a box of "%s", which is not among the classes; did you mean "%s"?'
        errors.raise(message, image, name, errors.nearest(name, wanted))
      end
      row[1] = row[1] < 0 and -label or label
    end
  end
end

---@param path string
---@param split? dnn.Split
---@return dnn.BoxFormat?
---@return any plan
local function find_format(path, split)
  for _, format in ipairs(FORMATS) do
    local plan = format.find(path, split)
    if plan then return format, plan end
  end
  return nil
end

---@param given? dnn.BoxSetOptions
---@return dnn.BoxSetOptions settings with a list for any classes
local function read_options(given)
  local settings = options.read(NAME, given, OPTIONS)
  local classes = settings.classes
  if type(classes) == "string" then classes = delimited.names(classes, settings.encoding) end
  settings.classes = classes and labels.names(NAME, classes, 0)
  return settings
end

---@param part dnn.BoxPart
---@return boolean
local function has_boxes(part)
  for _, rows in pairs(part.boxes) do
    if rows[1] then return true end
  end
  return false
end

---@param format dnn.BoxFormat
---@param plan any
---@param settings dnn.BoxSetOptions|dnn.Leniency
---@return dnn.BoxPart[]
---@return string[] classes the data's own
local function read(format, plan, settings)
  local findings = { faults = {}, empty = {} }
  local parts, own = format.read(plan, settings, findings)
  -- If no label at all is a box, they are in another format, and a job would learn nothing.
  local skips = settings.skip_bad or settings.is_lenient and has_boxes(parts[1])
  if not skips then stop_at(findings.faults) end
  warn(findings.faults, "bad labels are left out (%s); the first: %s")
  warn(findings.empty, "boxes without an area are left out (%s); the first: %s")
  for _, part in ipairs(parts) do
    tell_of_unlabelled(part)
  end
  return parts, own
end

---@param format dnn.BoxFormat
---@param plan any
---@param settings dnn.BoxSetOptions|dnn.Leniency
---@return dnn.Dataset ...
local function open(format, plan, settings)
  local sets, parts, own = {}, read(format, plan, settings)
  local classes = settings.classes or own --[[@as string[] ]]
  if not classes[1] then errors.raise("%s has no boxes", parts[1].name) end
  for i, part in ipairs(parts) do
    if classes ~= own then relabel(part, own, classes) end
    sets[i] = { name = part.name, records = files.records(part.images), classes = classes }
    sets[i].labels, sets[i].targets = as_tensor(part, settings.max_boxes), "boxes"
    sets[i].split = part.split
  end
  return record_sets.open(sets, settings)
end

---@param path string
---@return boolean
function box_sets.recognises(path) return find_format(path) ~= nil end

---The boxes of a set that is recognised, for another reader to make targets of.
---@param path string
---@param settings dnn.BoxSetOptions
---@return dnn.BoxPart[]
---@return string[] classes
function box_sets.read(path, settings)
  local format, plan = find_format(path, settings.split)
  return read(assert(format), plan, settings)
end

---@param path string
---@param given? dnn.BoxSetOptions
---@param rules? { quirks: table?, is_lenient: boolean? } how another tool reads
---@return dnn.Dataset set
---@return dnn.Dataset? held_out
function box_sets.open(path, given, rules)
  local settings = options.merge(read_options(given), rules or {})
  local format, plan = find_format(path, settings.split)
  if not format and settings.split and find_format(path) then
    errors.raise("%s has no boxes for its %s part", path, settings.split)
  end
  return open(format or yolo, plan or yolo.plain(path), settings)
end

---Opens images with boxes. With `classes`, a folder of YOLO's files is read as it lies, whatever
---data.yaml or lists it also has.
---@param source string a folder, a list of images, a data.yaml, Darknet's .data, or COCO's JSON
---@param given? dnn.BoxSetOptions
---@return dnn.Dataset set
---@return dnn.Dataset? held_out if there is a training part and a validation or test part
function box_sets.boxes(source, given)
  source = files.trim(options.check(NAME, "the path", source, "string"))
  local settings = read_options(given)
  if settings.classes and not settings.split and yolo.has_labels(source) then
    return open(yolo, yolo.plain(source), settings)
  end
  return box_sets.open(source, settings)
end

return box_sets
