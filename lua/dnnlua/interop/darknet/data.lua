-- A .data file, and the data sets that it names.
local augment = require "dnnlua.data.transform.augment"
local blur = require "dnnlua.interop.darknet.blur"
local box_sets = require "dnnlua.data.read.box_sets"
local classes_of = require "dnnlua.interop.darknet.class_paths"
local console = require "dnnlua.util.console"
local decoding = require "dnnlua.data.source.decoding"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local list_images = require "dnnlua.data.read.image_lists"
local locator = require "dnnlua.data.read.locator"
local mixing = require "dnnlua.interop.darknet.mixing"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local record_sets = require "dnnlua.data.read.record_sets"
local sampling = require "dnnlua.data.sampling"
local sections = require "dnnlua.interop.darknet.sections"
local yolo = require "dnnlua.task.detect.yolo"

local PATH = { "string" }

-- Darknet trains on what it can read of a JPEG, and goes on past bad labels and images.
local RULES = { quirks = { reads_damaged = true }, is_lenient = true }

---@type dnn.darknet.Schema
local SCHEMA = {
  keys = {
    classes = { "count" },
    train = PATH,
    valid = PATH,
    difficult = PATH,
    names = PATH,
    labels = PATH,
    backup = { "string", "backup" },
    top = { "count" },
    saveweights = { "count" },
    savelast = { "count", 100 },
    results = { "string", "results" },
    eval = { "string", "voc" },
  },
  ignored = "test map",
  fixed = { leaves = false },
}

---@class dnn.darknet.Data: { [string]: any } With the values of SCHEMA's keys.
---@field section dnn.darknet.Section
local Data = {}
Data.__index = Data

---@param path string
---@return dnn.darknet.Data
function Data.read(path)
  local others, section = sections.parse(files.head(path), path)
  if others[1] then
    errors.raise("%s has sections, as a cfg does; the .data file comes first", path)
  end
  local self = setmetatable(section:read(SCHEMA), Data)
  section:print_warnings()
  self.section, self.backup = section, files.trim((self.backup:gsub("\\", "/")))
  return self
end

---The file that a key names, from the working folder or else from the .data file's.
---@param key string
---@return string?
---@package
function Data:find(key)
  local name, folder = self[key], locator.folder_of(self.section.path)
  return locator.choose({ "", folder }, { name })(name) or files.kind(name) and name
end

---@param key string
---@return string path as `find` gives it
function Data:file(key)
  if not self[key] then self.section:reject(nil, "%s= is missing", key) end
  local path = self:find(key)
  if not path then
    self.section:reject(key, "there is no file %s; paths start from the working folder", self[key])
  end
  return path --[[@as string]]
end

---Names the net's classes. As in Darknet, the cfg alone says how many a detector has.
---@param net dnn.darknet.Net
function Data:name_classes(net)
  local head, count, cfg = net.definition.heads[1], net.class_count, net.definition.path
  if self.classes and self.classes ~= count then
    local problem = ("classes=%d, but %s has %d"):format(self.classes, cfg, count)
    if not head then
      self.section:reject("classes", "%s; give its last layer %d outputs", problem, self.classes)
    end
    local message =
      "%s: %s, which holds; to change that, in each [%s] set classes=%d, and before it filters=%d"
    local filters = yolo.channels(head.yolo, self.classes)
    console.tell(message, self.section:place "classes", problem, head.name, self.classes, filters)
  end
  local key = self.names and "names" or "labels"
  if not self[key] then return end
  local path = self:find(key)
  if not path then
    return console.tell(
      "%s: there is no file %s, so the classes have numbers",
      self.section:place(key),
      self[key]
    )
  end
  local names = delimited.names(path)
  if #names ~= count then
    console.tell("%s has %d names, but %s has %d classes", path, #names, cfg, count)
  end
  net.classes = {}
  for class = 1, count do
    net.classes[class] = names[class] or tostring(class - 1)
  end
end

---@param net dnn.darknet.Net
---@param key "train"|"valid"
---@return dnn.Dataset set without augmentation
---@package
function Data:open(net, key)
  if not net.preprocessing then
    net.definition.settings.section:reject("channels", "images have 1 channel or 3")
  end
  local list, reading =
    self:file(key), options.merge(decoding.AS_STORED, { channels = net.input_shape[1] })
  if net.definition.heads[1] then
    return box_sets.open(
      list,
      options.merge(reading, { classes = net.classes or net.class_count }),
      RULES
    )
  end
  local labels, paths =
    delimited.names(self:file "labels"), list_images(list, nil, RULES.is_lenient)
  if #labels ~= net.class_count then
    local message = "%s has %d labels, but the net has %d outputs"
    self.section:reject("labels", message, self.labels, #labels, net.class_count)
  end
  local part = {
    name = list,
    records = files.records(paths),
    labels = sampling.indices(classes_of(paths, labels)),
    classes = labels,
  }
  local settings = options.read("the images", reading, record_sets.OPTIONS)
  return (record_sets.open({ part }, options.merge(settings, RULES)))
end

---Names each damaged JPEG that a set has read since the last call.
---@param set dnn.Dataset
function Data.warn_of_damage(set)
  local records = assert(set.source.stream).records
  for index in records.next_damaged, records do
    console.tell("warning: %s is a damaged JPEG; what is left of it is used", (records:name(index)))
  end
end

---@param net dnn.darknet.Net
---@return dnn.Dataset
function Data:valid_set(net)
  if self.difficult then
    self.section:reject("difficult", "scores with difficult= are not supported; delete that line")
  end
  local set = self:open(net, self.valid and "valid" or "train")
  Data.warn_of_damage(set)
  return preprocessing.apply(net.preprocessing --[[@as table]], set)
end

---@param factor number
---@return number[] range from the factor's inverse to itself
local function either_way(factor)
  return { math.min(factor, 1 / factor), math.max(factor, 1 / factor) }
end

---@param settings dnn.darknet.Settings
---@param head table the keys of the last [yolo]
---@return dnn.AugmentList
local function detector_moves(settings, head)
  local size = { settings.height, settings.width }
  local scale = head.resize < 1 and { 1, 1 / head.resize } or either_way(head.resize)
  local moves =
    { augment.jitter { share = head.jitter, scale = scale }, augment.resize { size = size } }
  if settings.letter_box then table.insert(moves, 1, augment.letterbox { size = size }) end
  return moves
end

---@param settings dnn.darknet.Settings
---@return dnn.AugmentList
local function classifier_moves(settings)
  local side, low, high =
    math.max(settings.height, settings.width),
    settings.min_crop or settings.width,
    settings.max_crop or (2 * settings.width)
  -- The scaled image's width changes by the aspect, and neither side stays below the crop's.
  local distortion = { kind = "distort", low = 1, high = 1, height = side, width = side }
  distortion.narrowest, distortion.widest = table.unpack(either_way(settings.aspect))
  local moves = {
    augment.resize { short_side = { math.min(low, high), math.max(low, high) } },
    { name = "move", move = distortion },
    augment.random_crop { size = side },
    augment.resize { size = { settings.height, settings.width } },
  }
  if settings.angle > 0 then table.insert(moves, 3, augment.rotate { degrees = settings.angle }) end
  return moves
end

---@param net dnn.darknet.Net
---@return dnn.Dataset
function Data:train_set(net)
  local settings, heads = net.definition.settings, net.definition.heads
  local head = heads[1] and heads[#heads].keys
  local steps = head and detector_moves(settings, head) or classifier_moves(settings)
  if settings.flip then table.insert(steps, augment.flip()) end
  if settings.hue > 0 or settings.saturation ~= 1 or settings.exposure ~= 1 then
    table.insert(
      steps,
      augment.hsv {
        hue = settings.hue,
        saturation = settings.saturation,
        exposure = settings.exposure,
      }
    )
  end
  local set = self:open(net, "train")
  if head then
    steps[#steps + 1] = blur.step(settings, true)
    steps[#steps + 1] = blur.noise_step(settings)
    -- Darknet draws `max` of an image's boxes anew each time. Here none of its own is lost.
    steps[#steps + 1] = mixing.for_detector(settings, math.max(head.max, set:labels():size(2)))
  else
    steps[#steps + 1] = mixing.for_classifier(settings)
    steps[#steps + 1] = blur.step(settings, false)
  end
  steps.fill, steps.antialias, steps.align_corners = "edge", false, head ~= nil
  return set:augment(steps)
end

return Data
