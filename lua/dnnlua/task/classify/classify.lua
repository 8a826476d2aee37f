-- dnn.models.classify and dnn.models.classifier: what `dnnlua predict` computes, for a script.
local Classifier = require "dnnlua.task.classify.classifier"
local choose_task = require "dnnlua.task.choose"
local errors = require "dnnlua.util.errors"
local module = require "dnnlua.nn.module"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local rearrange = require "dnnlua.ops.rearrange"

local classify = {}

local NAME = "dnn.models.classify"

local OPTIONS =
  { batch_size = { "count", 32 }, mean = { "number|table" }, std = { "number|table" } }

---@param owner string
---@param net any
local function expect_classifier(owner, net)
  if not nn.is_module(net) then
    errors.raise("%s takes a net first, not %s", owner, errors.show(net))
  elseif choose_task.name_of(net) == "detect" then
    errors.raise("%s: the model is a detector; for boxes there is dnn.detection.detect", owner)
  end
end

---Compiles a model once, to classify any number of files. It leaves the model in eval mode.
---@param net dnn.Model
---@param given? { batch_size: integer?, classes: string[]? }
---@return dnn.Classifier
function classify.new(net, given)
  local owner = "dnn.models.classifier"
  expect_classifier(owner, net)
  local spec = { batch_size = OPTIONS.batch_size, classes = { "words" } }
  return Classifier.new(net, options.read(owner, given, spec))
end

---Runs a classifier on image files, in eval mode and with its own preprocessing.
---@param net dnn.Model
---@param paths string[]
---@param given? { batch_size: integer?, mean: (number|number[])?, std: (number|number[])? }
---@return dnn.Tensor probabilities [files, classes], on the CPU
function classify.files(net, paths, given)
  expect_classifier(NAME, net)
  if not net.class_count then
    errors.raise("%s: the net tells no classes; if it is a classifier, set its class_count", NAME)
  end
  local settings = options.read(NAME, given, OPTIONS)
  for i = 1, math.max(#options.check(NAME, "the list of files", paths, "table"), 1) do
    options.check(NAME, "file " .. i, paths[i], "string")
  end
  local _ <close> = module.eval_mode(net)
  local runner, parts = Classifier.new(net, settings).runner, {}
  local images = preprocessing.files(runner.preprocessing, paths)
  runner:run(images, function(rows) parts[#parts + 1] = rows end)
  return rearrange.cat(parts, 1)
end

return classify
