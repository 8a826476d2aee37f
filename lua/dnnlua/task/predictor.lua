-- Runs a model of any task on image files, and has the task read each result.
local Runner = require "dnnlua.task.runner"
local choose = require "dnnlua.task.choose"
local compile = require "dnnlua.jit"
local errors = require "dnnlua.util.errors"
local features = require "dnnlua.task.features"
local labels = require "dnnlua.data.labels"
local module = require "dnnlua.nn.module"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"

---@class dnn.Predictor
---@field package net dnn.Model
---@field package task dnn.Task
---@field package context dnn.TaskContext
---@field package runner? dnn.Runner
---@field package predict_file? fun(path: string): table if the task runs its files itself
local Predictor = {}
Predictor.__index = Predictor

---What a task reads from a model's output for one image. Its other fields are the task's.
---@class dnn.Prediction: { [string]: any }
---@field embedding? dnn.Tensor

---@class dnn.PredictOptions
---@field batch_size? integer 32 by default
---@field top? integer the classes that a classifier's prediction lists; 5 by default
---@field threshold? number the probability above which a label, a box or a second class counts
---@field window? integer|integer[] the size of the tiles in which a mask is predicted
---@field tta? boolean average the predictions for an image and for its mirror image
---@field embeddings? boolean each prediction gets `embedding`, the features that the head is given

Predictor.OPTIONS = {
  batch_size = { "count", 32 },
  top = { "count" },
  threshold = { "fraction" },
  window = { "counts" },
  tta = { "boolean" },
  embeddings = { "boolean" },
}

local PRINTS_SIZE = { __tostring = function(self) return #self.embedding .. " features" end }

-- It stands in for the task of a model without a head, whose predictions hold embeddings alone.
local FEATURES = { read = function() return setmetatable({}, PRINTS_SIZE) end }

---@param net dnn.Model
---@param x dnn.Tensor
---@return dnn.Tensor embeddings [N, features]
---@return any ... the net's results
local function run_with_embeddings(net, x)
  local results = table.pack(features.of(net, x))
  local found = results[1]:to "f32"
  if found:dim() == 4 then found = found:mean { 3, 4 } end
  return found:flatten(2), table.unpack(results, 2, results.n)
end

---@param task dnn.Task
---@param context dnn.TaskContext
---@param settings dnn.PredictOptions
---@return dnn.Compiled forward that gives the predictions, and any embeddings
local function compile_forward(task, context, settings)
  local net = context.net --[[@as dnn.Model]]
  local function meaning(...)
    if task.predict then return task.predict(select("#", ...) > 1 and { ... } or ..., context) end
    if select("#", ...) > 1 then
      errors.raise('the task "%s" needs a `predict` for this net', task.name)
    end
    return ...
  end
  local function run(x)
    if not settings.embeddings then return meaning(net(x)) end
    local results = table.pack(run_with_embeddings(net, x))
    return meaning(table.unpack(results, 2, results.n)), results[1]
  end
  return compile(function(x)
    local results = { run(x) }
    if settings.tta then
      for i, mirrored in ipairs { run(x:flip(4)) } do
        results[i] = (results[i] + mirrored) / 2
      end
    end
    return table.unpack(results)
  end)
end

---@param net dnn.Model
---@param settings dnn.PredictOptions
---@return dnn.Predictor
function Predictor.new(net, settings)
  local task = choose.of_predictions(net)
  local context =
    { net = net, classes = net.classes, top = settings.top, threshold = settings.threshold }
  if choose.hint_of(net) and not net.classes then
    context.classes = labels.names("predict", net.class_count, 0) -- Caffe counts from 0.
  end
  if settings.embeddings and net.architecture and not net.class_count then task = FEATURES end
  local self = setmetatable({ net = net, task = task, context = context }, Predictor)
  if task.predict_file then
    self.predict_file = task.predict_file(net, settings)
    return self
  end
  self.runner = Runner.new {
    preprocessing = preprocessing.for_model(net, {}),
    batch_size = assert(settings.batch_size),
    forward = compile_forward(task, context, settings),
  }
  return self
end

---@param rows dnn.Tensor
---@param embeddings? dnn.Tensor
---@return table[] predictions
---@package
function Predictor:read(rows, embeddings)
  local read, predictions = self.task.read, {}
  for i = 1, #rows do
    predictions[i] = read and read(rows[i], options.merge(self.context))
      or { output = rows[i]:totable() }
    predictions[i].embedding = embeddings and embeddings[i]
  end
  return predictions
end

---Calls `visit` for each file, in order, with its prediction or else with what is wrong with it.
---@param paths string[]
---@param visit fun(path: string, prediction?: dnn.Prediction, problem?: string)
function Predictor:each_file(paths, visit)
  local _ <close> = module.eval_mode(self.net)
  if self.runner then
    return self.runner:each_file(paths, function(...) return self:read(...) end, visit)
  end
  for _, path in ipairs(paths) do
    local is_done, result = errors.try(self.predict_file, path)
    if is_done then
      visit(path, result)
    else
      visit(path, nil, errors.without_place(result))
    end
  end
end

return Predictor
