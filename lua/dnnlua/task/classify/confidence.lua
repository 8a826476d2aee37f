-- What a classifier's probabilities add to its score: the curves, and each example's own results.
-- A row of measurements has a verdict of the tally's, and then the columns of `confidence.measure`.
local Tally = require "dnnlua.task.classify.tally"
local create = require "dnnlua.ops.create"
local curves = require "dnnlua.task.curves"
local rearrange = require "dnnlua.ops.rearrange"
local roc = require "dnnlua.task.classify.roc"
local sampling = require "dnnlua.data.sampling"

local confidence = {}

-- A set's rows are all kept in memory, so with more classes they lack each one's probability.
local MOST_CLASSES = 32

local LABEL, PREDICTED, ODDS, OWN = 1, 2, 3, Tally.COLUMNS + 1

---It can be traced.
---@param logits dnn.Tensor [N, classes]
---@param labels dnn.Tensor [N]
---@return dnn.Tensor logs of the label's probability, and then of each class's if they are few
function confidence.measure(logits, labels)
  local logs = logits:to("f32"):log_softmax(2)
  local class = create.range(1, logs:size(2), 1, { device = logs.device })
  local own = class:eq(labels:to("f32"):unsqueeze(2)):where(logs, 0):sum(2, { keep_dims = true })
  return logs:size(2) <= MOST_CLASSES and rearrange.cat({ own, logs }, 2) or own
end

---@param rows dnn.Tensor
---@return dnn.Tensor? rows of the examples that the loss has not ignored, if there are any
local function counted(rows)
  local places = {}
  for place, label in ipairs(rows:select(2, LABEL):totable()) do
    if label > 0 then table.insert(places, place) end
  end
  return places[1] and rows:index_select(1, sampling.indices(places))
end

---@param all dnn.Tensor the rows
---@param context dnn.TaskContext
---@return dnn.ScoreCurve[]? curves
---@return number? calibration_error
function confidence.score(all, context)
  local rows = counted(all)
  if not rows then return nil end
  local labels, names = rows:slice(2, LABEL, LABEL), assert(context.classes)
  local is_right = rows:select(2, LABEL):eq(rows:select(2, PREDICTED))
  local calibration, gap = curves.of_calibration(rows:select(2, ODDS):sigmoid(), is_right)
  if rows:size(2) == OWN then return { calibration }, gap end
  local logs = rows:slice(2, OWN + 1)
  local odds = logs - (-logs:expm1()):log()
  local truths = labels:eq(create.range(1, logs:size(2), 1, { device = "cpu" })):to "f32"
  if logs:size(2) == 2 then
    odds, truths, names = odds:slice(2, 2), truths:slice(2, 2), { names[2] }
  end
  local by_rate, by_precision = curves.of_ranking(odds, truths, names)
  return { by_rate, by_precision, calibration }, gap
end

---@param row dnn.Tensor
---@param context dnn.TaskContext
---@return table[] cells
---@return number? doubt the label's negative log probability, if the net has chosen another class
---@return string? text
function confidence.tabulate(row, context)
  local values, names = row:totable(), assert(context.classes)
  if #values < OWN then return { { "right pixels", values[1] }, { "pixels", values[2] } } end
  local label, predicted = names[values[LABEL]], names[values[PREDICTED]]
  local probability = roc.probability(values[ODDS])
  local cells = {
    { "label", label or "" },
    { "predicted", predicted },
    { "probability", probability },
    { "label's probability", label and math.exp(values[OWN]) or "" },
  }
  for class = 1, #values - OWN do
    table.insert(cells, { "probability of " .. names[class], math.exp(values[OWN + class]) })
  end
  if not label or label == predicted or probability ~= probability then return cells end
  return cells, -values[OWN], ("is %s, but got %s %.2f"):format(label, predicted, probability)
end

return confidence
