-- dnn.darknet: what the commands of Darknet's own tool work on.
local Data = require "dnnlua.interop.darknet.data"
local box_sets = require "dnnlua.data.read.box_sets"
local errors = require "dnnlua.util.errors"
local list_images = require "dnnlua.data.read.image_lists"
local model = require "dnnlua.interop.darknet.model"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local results = require "dnnlua.interop.darknet.results"

local darknet = {}

---A net together with the .data file that names its images and its classes.
---@class dnn.darknet.Project
---@field net dnn.Model
---@field top? integer what the .data file gives as top=
---@field package data dnn.darknet.Data
local Project = {}
Project.__index = Project

---@class dnn.darknet.TrainOptions
---@field clear? boolean count the iterations from 0
---@field show? fun(line: dnn.darknet.Line) is called for each iteration
---@field score? fun(valid: dnn.Dataset): table is called now and then, to keep the best weights
---@field metric? string the figure of that score which chooses them; the higher the better
---@field show_score? fun(score: table)
---@field epochs? integer between two scores; 4 by default

local function nothing() end

local TRAIN_OPTIONS = {
  clear = { "boolean" },
  show = { "function", nothing },
  score = { "function" },
  metric = { "string" },
  show_score = { "function", nothing },
  epochs = { "count", 4 },
}

---Trains as Darknet does, and writes its weights to the folder that backup= names.
---@param given? dnn.darknet.TrainOptions
function Project:train(given)
  local settings = options.read("train", given, TRAIN_OPTIONS)
  local net = self.net --[[@as dnn.darknet.Net]]
  if settings.score and not settings.metric then
    errors.raise "train: a score needs a metric, which names the figure that counts"
  end
  if settings.clear then net.seen = 0 end
  local is_long_detector = net.definition.heads[1] and net.definition.settings.max_batches >= 10000
  settings.save_every = self.data.saveweights or is_long_detector and 10000 or 1000
  require("dnnlua.interop.darknet.job").new(net, self.data, settings):run()
end

---The images that valid= names, or else the training images, as the net takes them.
---@return dnn.Dataset
function Project:valid_set()
  return self.data:valid_set(self.net --[[@as dnn.darknet.Net]])
end

---Writes the boxes in the images that valid= names into the folder results=, in the format eval=.
---@param name? string how the files' names begin
---@return string stem how their paths begin
function Project:write_results(name)
  if name then options.check("write_results", "the name", name, "string") end
  local where = { folder = self.data.results, format = self.data.eval, name = name }
  -- ImageNet's results name an image by its place in the list, which a gap would shift.
  local is_lenient = where.format ~= "imagenet"
  return results.write(
    self.net --[[@as dnn.darknet.Net]],
    list_images(self.data:file "valid", nil, is_lenient),
    where
  )
end

---Any image files, as the net takes them.
---@param paths string[]
---@return dnn.Dataset
function Project:images(paths)
  return preprocessing.files(self.net.preprocessing --[[@as table]], paths, { resident = true })
end

---@class dnn.darknet.OpenOptions
---@field any_classes? boolean the weights may be for another number of classes, to train from

local OPEN_OPTIONS = { any_classes = { "boolean" } }

---@param owner string
---@param data string
---@param cfg string
---@param weights? string
---@param given? dnn.darknet.OpenOptions
---@param wants_detector boolean
---@return dnn.darknet.Project
local function open(owner, data, cfg, weights, given, wants_detector)
  local settings = options.read(owner, given, OPEN_OPTIONS)
  local keys = Data.read(options.check(owner, "the .data file", data, "string"))
  if weights then options.check(owner, "the weights", weights, "string") end
  local net = model.load(options.check(owner, "the cfg", cfg, "string"), weights, settings)
  if (net.definition.heads[1] ~= nil) ~= wants_detector then
    local other = wants_detector and "no [yolo]; use dnnlua classifier"
      or ("a [%s]; use dnnlua detector"):format(net.definition.heads[1].name)
    errors.raise("%s has %s", cfg, other)
  end
  keys:name_classes(net)
  return setmetatable({ net = net, top = keys.top, data = keys }, Project)
end

---Opens the files of `darknet detector`.
---@param data string
---@param cfg string
---@param weights? string
---@param given? dnn.darknet.OpenOptions
---@return dnn.darknet.Project
function darknet.detector(data, cfg, weights, given)
  return open("dnn.darknet.detector", data, cfg, weights, given, true)
end

---Opens the files of `darknet classifier`.
---@param data string
---@param cfg string
---@param weights? string
---@param given? dnn.darknet.OpenOptions
---@return dnn.darknet.Project
function darknet.classifier(data, cfg, weights, given)
  return open("dnn.darknet.classifier", data, cfg, weights, given, false)
end

---The training images that a .data file names, with their boxes.
---@param data string
---@return dnn.Dataset
function darknet.boxes(data)
  local keys = Data.read(options.check("dnn.darknet.boxes", "the .data file", data, "string"))
  local classes = keys.classes or keys:file "names"
  return box_sets.open(
    keys:file "train",
    { classes = classes, resident = false },
    { is_lenient = true }
  )
end

return darknet
