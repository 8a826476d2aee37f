-- Images whose targets are masks, from a folder of masks beside one of images, or from outlines.
--
-- Images may be streamed, but all masks are kept, as bytes and at one size. Augmentation finds a
-- pixel by its shares of the sides, so that size need not be its image's.
local beside = require "dnnlua.data.read.masks_beside"
local box_sets = require "dnnlua.data.read.box_sets"
local codings = require "dnnlua.data.read.mask_coding"
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local delimited = require "dnnlua.util.delimited"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local labels = require "dnnlua.data.labels"
local layouts = require "dnnlua.data.read.layouts"
local legends = require "dnnlua.data.read.mask_legend"
local naming = require "dnnlua.data.read.annotation_names"
local options = require "dnnlua.util.options"
local outlines = require "dnnlua.data.read.outlines"
local read_outlines = require "dnnlua.data.read.outline_sets"
local record_sets = require "dnnlua.data.read.record_sets"
local survey = require "dnnlua.data.source.survey"

local mask_sets = { targets = "mask", has_records = true, finds_classes_by_name = true }

local NAME = "dnn.data.open"

---@class dnn.MaskSetOptions: dnn.RecordOptions
---@field classes? string[]|integer their names, each perhaps with its value, or their number
---@field mask_values? dnn.MaskValue[] the one that each of those has
---@field masks? string the name of their folder, or how their own names end
---@field root? string the folder of the images that a COCO file names
---@field split? dnn.Split the only part to read, if the set has it
---@field void? integer|string|false the value or "#rrggbb" of pixels that do not count

local OPTIONS = options.merge(record_sets.OPTIONS, {
  classes = { "table|count" },
  void = { "whole|string|boolean" },
  mask_values = { "table" },
  masks = { "string" },
  root = { "string" },
  resize_mode = { { "squash" } }, -- masks would not follow the others
  split = { { "train", "val", "test" } },
  targets = { { "mask" } },
})

---@type dnn.LayoutKind
local LAYOUT = {
  words = "1stmanual manual1 masks mask segmentationclasspng segmentationclass labels label "
    .. "annotations annot anndir segmentations segmentation groundtruth gt gtfine trimaps",
  image_words = "input data original leftimg8bit",
  endings = "labeltrainids labelids", -- Cityscapes has pictures and instances too.
  is_annotation = files.is_image,
  lists = { "ImageSets/Segmentation", "ImageSets", "splits", "annotations", "" },
  may_be_classes = true,
}

local HEADER, ENTRY = "=i4i4i4i4", "=i4i4i4"
local MOST_BYTES, LONGEST_SIDE = 2 << 30, 1 << 14

---The legend behind each set's list of classes, so that a second set can be read in the same way.
---@type table<string[], dnn.MaskCoding>
local coding_of = setmetatable({}, { __mode = "k" })

---@param path string
---@param runs string
---@return dnn.MaskFile
local function unpack_mask(path, runs)
  local height, width, has_palette, count, at = HEADER:unpack(runs)
  local mask = { path = path, runs = runs, height = height, width = width, entries = {} }
  mask.has_palette = has_palette == 1
  for i = 1, count do
    local entry = {}
    entry.colour, entry.level, entry.count, at = ENTRY:unpack(runs, at)
    mask.entries[i] = entry
  end
  return mask
end

---A mask may be smaller or larger than its image, if it has the same proportions.
---@param mask dnn.MaskFile
---@param image string
---@param row integer[] the image's facts
---@return string? fault
local function misfit(mask, image, row)
  local height, width = row[survey.COLUMNS.height], row[survey.COLUMNS.width]
  local skew = math.abs(mask.height * width - mask.width * height)
  if skew <= math.max(height, width, mask.height, mask.width) then return nil end
  local message = "%s: it is %dx%d, but its image %s is %dx%d"
  return message:format(mask.path, mask.width, mask.height, image, width, height)
end

---The examples of one part, and what is wrong with the others.
---@class dnn.MaskPart
---@field name string
---@field split? dnn.Split
---@field examples { image: string, mask: table, labels: string?, outlines: dnn.Outline[]? }[]
---@field faults string[]

---@param name? string of the masks' folder, or how their names end
---@return dnn.LayoutKind kind for a set that is known to have masks, which looks for those first
local function kind_for(name)
  local word = naming.letters(name or ""):match "([^/]*)/*$" .. " "
  return options.merge(
    LAYOUT,
    { words = word .. LAYOUT.words, endings = word .. LAYOUT.endings, may_be_classes = false }
  )
end

---@param path string of a mask that has been taken
---@param rival? string what has been passed over
---@param wanted? string
local function check_choice(path, rival, wanted)
  local option = errors.option "masks"
  if wanted and not naming.letters(path):find(naming.letters(wanted), 1, true) then
    errors.raise('%s is "%s", but the masks that are found are such as %s', option, wanted, path)
  elseif rival and not wanted then
    console.tell("took masks such as %s, and passed over %s; %s chooses", path, rival, option)
  end
end

---@param layout dnn.LayoutPart
---@param how dnn.Decoding
---@param settings dnn.MaskSetOptions
---@return dnn.MaskPart
local function read_part(layout, how, settings)
  local pairing, images, paths = layouts.pair(layout, kind_for(settings.masks)), {}, {}
  local part = { name = layout.list or layout.images, examples = {}, faults = pairing.faults }
  part.split = layout.split
  layouts.tell_of_leftovers(layout, pairing.strays)
  for i, image in ipairs(pairing.images) do
    if pairing.annotations[i] then
      images[#images + 1], paths[#paths + 1] = image, pairing.annotations[i]
    else
      table.insert(
        part.faults,
        ("%s has no mask of its name in %s"):format(image, layout.annotations)
      )
    end
  end
  if not paths[1] then errors.raise("%s", part.faults[1] or part.name .. " has no images") end
  check_choice(paths[1], pairing.rival, settings.masks)
  local image_records, mask_records = files.records(images), files.records(paths)
  for piece, before in survey.pieces(core.permutation(#paths)) do
    local image_faults, facts = image_records:survey(how, piece)
    local faults, packed = mask_records:read_masks(how, piece)
    for i, row in ipairs(facts:totable()) do
      local fault, image = image_faults[i] or faults[i], images[before + i]
      local mask = not fault and unpack_mask(paths[before + i], packed[i])
      fault = fault or misfit(mask --[[@as dnn.MaskFile]], image, row)
      table.insert(fault and part.faults or part.examples, fault or { image = image, mask = mask })
    end
  end
  return part
end

---@param part dnn.MaskPart
---@param settings dnn.MaskSetOptions
local function stop_at_faults(part, settings)
  if not part.examples[1] then
    errors.raise("nothing in %s can be read; %s", part.name, part.faults[1])
  elseif part.faults[1] and not settings.skip_bad then
    errors.raise("%s; %s leaves out such images", part.faults[1], errors.option("skip_bad", "true"))
  end
end

---The names that are given count, but a file of the set's may know their values.
---@param root string
---@param layout dnn.LayoutPart
---@param settings dnn.MaskSetOptions
---@return dnn.Legend?
local function find_legend(root, layout, settings)
  local given = settings.classes
  local known = coding_of[given]
  if known then
    local legend =
      { names = { table.unpack(known.classes) }, values = { table.unpack(known.values) } }
    for value in pairs(known.is_void) do
      table.insert(legend.names, "void")
      table.insert(legend.values, value)
    end
    return legend
  end
  local places = { root, layout.annotations, files.parent(layout.annotations) }
  if layouts.is_part(root) then table.insert(places, root .. "/..") end
  local path = legends.find(places)
  local own = path and legends.read(delimited.names(path, settings.encoding)) or nil
  if not given then return own end
  local names = labels.names(NAME, given, 0)
  if own and table.concat(own.names, "\n"):find(table.concat(names, "\n"), 1, true) then
    return own
  end
  if not settings.mask_values then return legends.read(names) end
  for i in ipairs(names) do
    options.check(NAME, "the value of each class", settings.mask_values[i], "whole|string")
  end
  return { names = names, values = settings.mask_values }
end

---The largest size, unless a few masks are far larger than the rest, or all would not fit.
---@param part dnn.MaskPart
---@return integer[] size { height, width }
local function common_size(part)
  local size = {}
  for axis, key in ipairs { "height", "width" } do
    local sides = {}
    for i, example in ipairs(part.examples) do
      sides[i] = example.mask[key]
    end
    table.sort(sides)
    size[axis] = math.min(sides[#sides], 2 * sides[#sides // 2 + 1], LONGEST_SIDE)
  end
  local scale = math.sqrt(MOST_BYTES / (#part.examples * size[1] * size[2]))
  if scale >= 1 then return size end
  size = { math.ceil(size[1] * scale), math.ceil(size[2] * scale) }
  console.tell("the masks of %s are kept at %dx%d, to fit in memory", part.name, size[2], size[1])
  return size
end

---@param part dnn.MaskPart
---@param coding dnn.MaskCoding
local function label_part(part, coding)
  local examples = part.examples
  part.examples = {}
  for _, example in ipairs(examples) do
    local fault
    example.labels, fault = codings.labels(coding, example.mask)
    table.insert(fault and part.faults or part.examples, fault or example)
  end
end

---@param part dnn.MaskPart
---@param classes string[]
---@param settings dnn.MaskSetOptions
---@return dnn.Part
local function paint_part(part, classes, settings)
  stop_at_faults(part, settings)
  local size, images = common_size(part), {}
  local painted = core.empty(devices.get "cpu", "u8", { #part.examples, size[1], size[2] })
  for i, example in ipairs(part.examples) do
    images[i] = example.image
    if example.outlines then
      painted[i]:copy_(outlines.paint(example.outlines, size))
    else
      core.paint_mask(example.mask.runs, example.labels, painted, i)
    end
  end
  return {
    name = part.name,
    records = files.records(images),
    labels = painted,
    classes = classes,
    split = part.split,
    targets = "mask",
    skipped = part.faults,
  }
end

---@param void any the option, perhaps as a command line has it
---@return dnn.MaskValue|false|nil
local function read_void(void)
  if void == "none" then return false end
  if type(void) ~= "string" and void ~= true then return void end
  local value = math.tointeger(tonumber(void)) or tostring(void):lower():match "^#%x%x%x%x%x%x$"
  return value or errors.raise('%s must be a number, "#rrggbb" or "none"', errors.option "void")
end

---@param path string
---@return boolean
function mask_sets.recognises(path) return layouts.have_pairs(layouts.find(path, LAYOUT), LAYOUT) end

---@param path string
---@param others string what it has beside masks
---@param task string the one for those
local function ask_for_task(path, others, task)
  local message = "%s has both masks and %s; set %s to segment or to %s"
  errors.raise(message, path, others, errors.option "task", task)
end

---A set such as Pascal VOC has boxes too.
---@param path string
---@return dnn.Targets
function mask_sets.find_targets(path)
  if box_sets.recognises(path) then ask_for_task(path, "boxes", "detect") end
  return "mask"
end

---Whether what could be read as class folders is meant for masks, though they may not pair up.
---@param path string
---@return boolean
function mask_sets.is_meant(path)
  if layouts.find(path, LAYOUT)[1] then return true end
  local folder = beside.find(path)
  if folder and folder ~= path and not layouts.is_part(folder) then
    ask_for_task(path, "folders that could be classes", "classify")
  end
  return folder ~= nil
end

---The value that each of a set's classes has in its files.
---@param classes string[] the set's own list
---@return dnn.MaskValue[]?
function mask_sets.values_of(classes) return coding_of[classes] and coding_of[classes].values end

---@param root string
---@param found dnn.LayoutPart[]
---@param settings dnn.MaskSetOptions
---@return dnn.MaskPart[]
---@return string[] classes
local function read_files(root, found, settings)
  local how, parts, masks = decoding.new({ exif = settings.exif }, 0), {}, {}
  for i, layout in ipairs(found) do
    parts[i] = read_part(layout, how, settings)
    stop_at_faults(parts[i], settings)
    for _, example in ipairs(parts[i].examples) do
      table.insert(masks, example.mask)
    end
  end
  local void = read_void(settings.void)
  local is_settled, coding = errors.try(
    function() return codings.settle(masks, find_legend(root, found[1], settings), void) end
  )
  if not is_settled then errors.reword(coding, "%s: %s", root, errors.without_place(coding)) end
  if not settings.classes or not coding_of[settings.classes] then
    console.tell("%s", codings.describe(coding))
  end
  coding_of[coding.classes] = coding
  for _, part in ipairs(parts) do
    label_part(part, coding)
  end
  return parts, coding.classes
end

---@param root string
---@param given? dnn.MaskSetOptions
---@return dnn.Dataset set
---@return dnn.Dataset? held_out
function mask_sets.open(root, given)
  local settings, painted = options.read(NAME, given, OPTIONS), {}
  local found = layouts.find(root, kind_for(settings.masks), settings.split)
  if not found[1] then found = layouts.mixed(root, settings.split) end
  local parts, classes
  if found[1] then
    parts, classes = read_files(root, found, settings)
  elseif box_sets.recognises(root) then
    parts, classes = read_outlines(root, settings)
  elseif files.kind(root) ~= "directory" then
    errors.raise("%s has no masks; name their set's folder, or COCO's JSON or a data.yaml", root)
  else
    local message = "%s has no folder images/ beside a folder masks/, itself or in train/; "
      .. "%s names another folder of masks"
    errors.raise(message, root, errors.option "masks")
  end
  for i, part in ipairs(parts) do
    painted[i] = paint_part(part, classes, settings)
  end
  return record_sets.open(painted, settings)
end

return mask_sets
