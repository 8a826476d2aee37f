-- dnn.task: what a kind of target means to the loss, the scores and a prediction.
local Predictor = require "dnnlua.task.predictor"
local choose = require "dnnlua.task.choose"
local errors = require "dnnlua.util.errors"
local explain = require "dnnlua.task.explain"
local folds = require "dnnlua.task.folds"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local registry = require "dnnlua.task.registry"

local task = { define = registry.define, get = registry.get, folds = folds.of, pool = folds.pool }

---@param owner string
---@param net any
local function expect_net(owner, net)
  if not nn.is_module(net) then errors.raise("%s takes a net, not %s", owner, errors.show(net)) end
end

---The task that a net is for: the one that its file names, or else the one that its layers suit.
---@param net dnn.Module
---@return dnn.Task
function task.of(net)
  expect_net("dnn.task.of", net)
  return choose.of_predictions(net)
end

local COLUMNS = {
  root = { "string" },
  encoding = { "string" },
  classes = { "table|string" },
  path_column = { "string|count" },
  split_column = { "string|count|boolean" },
  group_column = { "string|count|boolean" },
  label_column = { "string|count|table" },
}

---The task that a data set is for. It is "classify" unless the data leaves no doubt of another.
---@param path string
---@param given? table how a list is read: `root`, `encoding`, `classes` and the four columns
---@return dnn.Task
function task.of_data(path, given)
  local owner = "dnn.task.of_data"
  options.check(owner, "the path", path, "string")
  return choose.of_data(path, options.read(owner, given, COLUMNS))
end

---Compiles a model of any task once, to run it on any number of image files.
---@param net dnn.Model
---@param given? dnn.PredictOptions
---@return dnn.Predictor
function task.predictor(net, given)
  expect_net("dnn.task.predictor", net)
  return Predictor.new(net, options.read("dnn.task.predictor", given, Predictor.OPTIONS))
end

---Runs a model on image files, in eval mode and with its own preprocessing.
---@param net dnn.Model
---@param paths string[]
---@param given? dnn.PredictOptions
---@return dnn.Prediction[] predictions for each file, what the model's task reads from its output
function task.predict(net, paths, given)
  local owner = "dnn.task.predict"
  expect_net(owner, net)
  for i, path in ipairs(options.check(owner, "the list of files", paths, "table")) do
    options.check(owner, "file " .. i, path, "string")
  end
  local predictor, predictions =
    Predictor.new(net, options.read(owner, given, Predictor.OPTIONS)), {}
  predictor:each_file(
    paths,
    function(_, prediction, problem)
      table.insert(predictions, prediction or errors.raise("%s", problem))
    end
  )
  return predictions
end

---Saves a picture of where in an image a model has found the grounds for an output (Grad-CAM).
---@param net dnn.Model
---@param path string of the image
---@param picture string the file to write
---@param given? { output: integer? } the class, label or number to explain; by default the highest
---@return integer output
function task.explain(net, path, picture, given)
  local owner = "dnn.task.explain"
  expect_net(owner, net)
  options.check(owner, "the image's path", path, "string")
  options.check(owner, "the picture's path", picture, "string")
  return explain.save(
    net,
    path,
    picture,
    options.read(owner, given, { output = { "count" } }).output
  )
end

return task
