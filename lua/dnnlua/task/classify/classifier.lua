-- Runs a model on images, for their classes' probabilities.
local Runner = require "dnnlua.task.runner"
local choose_task = require "dnnlua.task.choose"
local compile = require "dnnlua.jit"
local errors = require "dnnlua.util.errors"
local heat_map = require "dnnlua.task.classify.heat_map"
local labels = require "dnnlua.data.labels"
local options = require "dnnlua.util.options"
local outputs = require "dnnlua.task.classify.outputs"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local state = require "dnnlua.tensor.state"

---A model that has been compiled to classify image files.
---@class dnn.Classifier
---@field classes string[] without names, their numbers from 0
---@field input_shape dnn.Shape internal
---@field runner dnn.Runner internal
local Classifier = {}
Classifier.__index = Classifier

---@class dnn.ClassifierOptions
---@field batch_size integer
---@field classes? string[]
---@field mean? number|number[]
---@field std? number|number[]

---@param model dnn.Model
---@return dnn.Compiled forward from inputs to probabilities
local function compile_forward(model)
  local are_probabilities, task =
    outputs.are_probabilities(model), choose_task.of_predictions(model)
  return compile(function(x)
    local y, more = model(x)
    if more or not state.is_tensor(y) or y:numel() ~= #x * model.class_count then
      errors.raise("the model is no classifier: it must give one score for each class")
    end
    y = y:reshape(#x, model.class_count):to "f32"
    if are_probabilities or not task.predict then return y end
    return task.predict(y, { net = model, classes = model.classes })
  end)
end

---Puts the model in eval mode.
---@param model dnn.Model
---@param settings dnn.ClassifierOptions
---@return dnn.Classifier
function Classifier.new(model, settings)
  model.class_count = model.class_count or settings.classes and #settings.classes
  local count = model.class_count
  if not count then
    errors.raise(
      "the model tells no classes; if it is a classifier, give %s",
      errors.option "classes"
    )
  end
  local classes = settings.classes or model.classes or labels.names("predict", count, 0)
  labels.expect_names(classes, count)
  model:eval()
  return setmetatable({
    classes = classes,
    input_shape = model.input_shape,
    runner = Runner.new {
      preprocessing = preprocessing.for_model(model, settings),
      batch_size = settings.batch_size,
      forward = compile_forward(model),
    },
  }, Classifier)
end

---Calls `visit` for each file, in order, with its probabilities or else with what is wrong with it.
---@param paths string[]
---@param visit fun(path: string, probabilities?: number[], problem?: string)
function Classifier:each_file(paths, visit)
  self.runner:each_file(paths, function(rows) return rows:totable() end, visit)
end

---Slides a window over one large image, and classifies what it sees at each place. The window has
---the size of the training images by default, and moves by half of that.
---@param path string
---@param given? { window: dnn.Pair?, stride: dnn.Pair? }
---@return dnn.HeatMap
function Classifier:heat_map(path, given)
  local settings = options.read("heat_map", given, { window = { "size" }, stride = { "size" } })
  options.check("heat_map", "the path", path, "string")
  return heat_map.scan(self, path, settings.window, settings.stride)
end

return Classifier
