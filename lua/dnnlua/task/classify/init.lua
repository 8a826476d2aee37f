-- The task of choosing one class for each example, or for each pixel.
local Tally = require "dnnlua.task.classify.tally"
local confidence = require "dnnlua.task.classify.confidence"
local errors = require "dnnlua.util.errors"
local examples = require "dnnlua.task.examples"
local json = require "dnnlua.util.json"
local nn = require "dnnlua.nn"
local numbers = require "dnnlua.util.numbers"
local outputs = require "dnnlua.task.classify.outputs"
local rearrange = require "dnnlua.ops.rearrange"
local registry = require "dnnlua.task.registry"
local state = require "dnnlua.tensor.state"
local summarise = require "dnnlua.task.classify.summary"
local trace = require "dnnlua.graph.trace"

local CLASSES_READ = 5

---A net with several outputs is trained on its first.
---@param output any
---@return dnn.Tensor
local function first_of(output) return state.is_tensor(output) and output or output[1] end

---@param output any
---@param target dnn.Tensor
---@param context dnn.TaskContext
---@return dnn.Tensor
local function loss(output, target, context)
  local scores, classes = first_of(output), context.classes
  if classes and state.is_tensor(scores) and scores:dim() >= 2 and scores:size(2) ~= #classes then
    local message = "the data has %d classes, but the net has %d outputs; give its last layer %d"
    errors.raise(message, #classes, scores:size(2), #classes)
  end
  return nn.cross_entropy(scores, target)
end

---A user's loss may take any output, such as an embedding. A class that it ignores needs no score.
---@param output any
---@param target dnn.Tensor
---@param context dnn.TaskContext
---@return dnn.Tensor? scores if the output has one for each class, and the targets are labels
local function scores_of(output, target, context)
  local scores, classes = context.has_own_loss and output or first_of(output), context.classes
  if not (classes and state.is_tensor(scores)) or scores:dim() ~= target:dim() + 1 then
    return nil
  end
  local is_scored = scores:size(2) == #classes or context.counted and scores:size(2) < #classes
  return is_scored and scores or nil
end

---With a label for each pixel, a row holds the right ones and the counted ones.
---@param output any
---@param target dnn.Tensor
---@param context dnn.TaskContext
---@return dnn.Tensor?
local function measure(output, target, context)
  local scores = scores_of(output, target, context)
  if not scores then return nil end
  local labels = context.counted and context.counted:where(target, 0) or target
  if scores:dim() == 2 then
    return rearrange.cat({ Tally.verdicts(scores, labels), confidence.measure(scores, labels) }, 2)
  end
  local function count(mask) return mask:to("f32"):flatten(2):sum(2, { keep_dims = true }) end
  return rearrange.cat({ count(scores:argmax(2):eq(labels)), count(labels:ne(0)) }, 2)
end

---@param rows dnn.Tensor
---@param context dnn.TaskContext
---@return table
local function score(rows, context)
  if rows:size(2) < Tally.COLUMNS then
    local right, counted = table.unpack(rows:to("f64"):sum(1):totable())
    return { accuracy = counted > 0 and right / counted or nil }
  end
  local tally = Tally.new(assert(context.classes), context.mistakes or examples.MOST_LISTED)
  tally:add(rows:slice(2, 1, Tally.COLUMNS))
  local figures = tally:figures()
  if figures.auc and context.chosen then
    figures.threshold = context.chosen.threshold or 0.5
    figures.recall_at_threshold = tally:mean_recall_at(figures.threshold)
  end
  figures.top_k = context.top and tally:within(context.top)
  figures.curves, figures.calibration_error = confidence.score(rows, context)
  examples.add_names(assert(context.set), figures.mistakes)
  return figures
end

---@param output any
---@param context dnn.TaskContext
---@return dnn.Tensor probabilities
local function predict(output, context)
  local count = context.net.class_count
  if count and not (state.is_tensor(output) and output:size(2) == count) then
    errors.raise "the model is no classifier: it must give one score for each class"
  end
  local scores = first_of(output):to "f32"
  if trace.outside(outputs.are_probabilities, context.net) then return scores end
  return scores:size(2) == 1 and scores:sigmoid() or scores:softmax(2)
end

local PRINTS_TOP = {}

---@return string
function PRINTS_TOP:__tostring()
  local words = {}
  for i, choice in ipairs(self.top) do
    words[i] = ("%s %.3f"):format(choice.class, choice.probability)
  end
  return table.concat(words, ", ")
end

---@param row dnn.Tensor
---@param context dnn.TaskContext
---@return { top: { class: string, probability: number }[] }
local function read(row, context)
  local probabilities, top = examples.probabilities(row), {}
  local labels = numbers.ranking(probabilities)
  if context.threshold and #labels == 2 then
    labels = probabilities[2] > context.threshold and { 2, 1 } or { 1, 2 }
  end
  for rank = 1, math.min(#labels, context.top or CLASSES_READ) do
    local label = labels[rank]
    local name = context.classes and context.classes[label] or tostring(label - 1)
    top[rank] = { class = name, probability = json.rounded(probabilities[label]) }
  end
  return setmetatable({ top = top }, PRINTS_TOP)
end

local task = registry.build_in("classify", {
  targets = { "label", "mask", "numbers" }, -- numbers are each class's probability
  loss = loss,
  measure = measure,
  score = score,
  metric = "accuracy",
  metrics = { balanced_accuracy = "higher", auc = "higher" },
  shares = { "accuracy", "balanced_accuracy", "auc" },
  summary = summarise,
  tabulate = confidence.tabulate,
  predict_options = "top threshold tta embeddings explain",
  predict = predict,
  read = read,
})

return { task = task, scores_of = scores_of }
