-- dnn.evaluate: a Solver's test, for any net and set.
local Objective = require "dnnlua.train.objective"
local Tester = require "dnnlua.train.tester"
local choose_task = require "dnnlua.task.choose"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local examples = require "dnnlua.task.examples"
local intervals = require "dnnlua.task.intervals"
local matching = require "dnnlua.data.classes"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local outputs = require "dnnlua.task.classify.outputs"
local precision = require "dnnlua.device.precision"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local reader_for = require "dnnlua.data.read"
local state = require "dnnlua.tensor.state"

local NAME = "dnn.evaluate"

---@class dnn.EvaluateOptions
---@field batch_size? integer 64 by default, and halved until it fits
---@field task? dnn.Task|string by default the net's, or else the one that suits the targets
---@field loss? dnn.Loss the task's by default
---@field metrics? table<string, dnn.Loss> further means to score
---@field trained_on? dnn.Dataset to be told how many of the set's images are in it
---@field top? integer a classifier's score gets `top_k`, the accuracy within so many choices
---@field mistakes? integer how many to list; 24 by default
---@field intervals? boolean the score gets `intervals`, at 95%, for the task's metrics
---@field per_image? boolean the score gets `per_image`, a table with a row for each example
---@field thresholds_from? dnn.Score a held-out set's, so that a test set chooses no thresholds
---@field precision? dnn.Precision
---@field memory_limit? number bytes on the device

local OPTIONS = {
  batch_size = { "count", 64 },
  task = { "string|table" },
  loss = { "function" },
  metrics = { "table" },
  top = { "count" },
  trained_on = { "table" },
  mistakes = { "whole" },
  intervals = { "boolean" },
  per_image = { "boolean" },
  thresholds_from = { "table" },
  precision = { precision.NAMES },
  memory_limit = { "positive" },
}

---Of the names that the net and the set have for the same labels, those that say more.
---@param of_net? string[]
---@param of_set? string[]
---@return string[]?
local function common_classes(of_net, of_set)
  if not of_net or not of_set then return of_set end
  local names_more = #of_set == #of_net and not matching.are_numbers(of_set)
  return names_more and of_set or of_net
end

---Reads images as the model was trained on them. Of two sets it takes the held-out one.
---@param model dnn.Model
---@param path string
---@return dnn.Dataset
local function open(model, path)
  if not model.preprocessing then
    errors.raise("%s: the net has no preprocessing, so give a data set and not a path", NAME)
  end
  -- The option `classes` would rename the classes of a set that names its own, as an LMDB may.
  local has_names = model.classes and not matching.are_numbers(model.classes)
  local classes = has_names and reader_for(path).finds_classes_by_name and model.classes or nil
  local more = options.merge({ classes = classes }, choose_task.reading(choose_task.of_net(model)))
  if more.targets then
    more.classes, more.mask_values = model.classes, model.mask_values
  end
  local set, held_out = preprocessing.open(model.preprocessing, path, more)
  return held_out or set
end

---A set of images that has not been normalised gets the levels that the model was trained on.
---@param model dnn.Model
---@param set dnn.Dataset
local function give_levels(model, set)
  local how, levels = model.preprocessing, set.normalization
  if not (how and levels and levels.is_default) then return end
  if set.source.dtype ~= "u8" or set.shape[1] ~= how.channels then return end
  set:normalize { mean = how.mean, std = how.std }
  set.normalization.is_default = true -- so that another model can give it its own
end

local LEAST_PROBABILITY = 2 ^ -126

---What a Tester runs in place of a classifier that gives [N, classes, 1, 1] or ends in a softmax,
---as Caffe's do.
---@param model dnn.Model
---@return fun(...: dnn.Tensor): any
local function giving_logits(model)
  local has_softmax = outputs.has_softmax(model)
  return function(...)
    local y = model(...)
    if state.is_tensor(y) and y:numel() == #y * model.class_count then y = y:reshape(#y, -1) end
    return has_softmax and y:to("f32"):maximum(LEAST_PROBABILITY):log() or y
  end
end

---@param score dnn.Score
---@param task dnn.Task
---@param rows dnn.Tensor|table[]
---@param context dnn.TaskContext
local function add_intervals(score, task, rows, context)
  local summarise = getmetatable(score).__tostring
  score.intervals = intervals.of(task, score, rows, context)
  score.accuracy_interval = score.intervals.accuracy or score.accuracy_interval
  local function as_text() return summarise(score) .. "\n" .. intervals.describe(score.intervals) end
  setmetatable(score, { __tostring = as_text })
end

---Scores a net on every example of a set, in eval mode, on the device of its parameters.
---@param net dnn.Module
---@param set dnn.Dataset|string or a path, which is read with the net's `preprocessing`
---@param given? dnn.EvaluateOptions
---@return dnn.Score
return function(net, set, given)
  if not nn.is_module(net) then
    errors.raise("%s: the net must be a module, not %s", NAME, errors.show(net))
  elseif type(set) == "string" then
    set = open(net --[[@as dnn.Model]], set)
  elseif type(set) ~= "table" or not set.feed then
    errors.raise("%s needs a data set, such as dnn.data.open(path), not %s", NAME, errors.show(set))
  end
  ---@cast set dnn.Dataset
  give_levels(net --[[@as dnn.Model]], set)
  if net.classes and set.matched_to then set = set:matched_to(net.classes, "the net") end
  local settings, tensor = options.read(NAME, given, OPTIONS), net:tensors()[1]
  if settings.trained_on then set = set:held_out_from(settings.trained_on) end
  choose_task.expect_targets(net.classes, set, "the net")
  local task = choose_task.of_run(settings.task, net, set, NAME)
  local is_model = task.name == "classify"
    and net.class_count
    and net.input_shape
    and not settings.loss
  local tester = Tester.new {
    objective = Objective.new {
      net = net,
      task = task,
      classes = set.target_names or common_classes(net.classes, set.classes),
      forward = is_model and giving_logits(net --[[@as dnn.Model]]) or nil,
      loss = settings.loss,
      metrics = settings.metrics,
    },
    set = set,
    batch_size = settings.batch_size,
    device = tensor and tensor.device or devices.default(),
    compile = { precision = settings.precision, memory_limit = settings.memory_limit },
    wishes = { mistakes = settings.mistakes, top = settings.top, chosen = settings.thresholds_from },
  }
  tester:fit()
  local score, rows = tester:run()
  if rows and settings.per_image then
    score.per_image = examples.tabulate(task, rows, tester:context())
  end
  if rows and settings.intervals then add_intervals(score, task, rows, tester:context()) end
  return score
end
