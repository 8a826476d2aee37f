-- The curves of a score: ROC, precision against recall, and calibration.
--
-- A test follows every epoch, so examples are counted in bins and never sorted. Each point of a
-- curve is exact for its threshold.
local create = require "dnnlua.ops.create"
local json = require "dnnlua.util.json"

local curves = {}

---@class dnn.ScoreLine
---@field name string
---@field x number[]
---@field y number[]

---@class dnn.ScoreCurve
---@field name string
---@field x_label string
---@field y_label string
---@field lines dnn.ScoreLine[]
---@field dots? boolean its points are not joined
---@field diagonal? boolean it is to be compared with the line where x equals y

local CPU = { device = "cpu" }
local BINS, LARGEST_ODDS = 128, 16 -- The thresholds evenly divide each class's range of log odds.
local MOST_LINES = 12 -- with more classes, one line pools them all
local CALIBRATION_BINS = 15

---@param odds dnn.Tensor [N, classes]
---@param weights dnn.Tensor likewise
---@return number[][] sums of the weights, by class and bin
local function histogram(odds, weights)
  local known = odds:eq(odds):where(odds, -LARGEST_ODDS):clamp(-LARGEST_ODDS, LARGEST_ODDS)
  local above = known - known:min(1)
  local bins = (above / above:max(1):maximum(1e-20) * BINS):floor():clamp(0, BINS - 1):to "i32" + 1
  local sums = create.zeros({ BINS, odds:size(2) }, CPU):scatter_add(1, bins, weights)
  return sums:transpose():totable()
end

---@param line dnn.ScoreLine
---@param x number
---@param y number
local function add_point(line, x, y)
  table.insert(line.x, json.rounded(x, 4))
  table.insert(line.y, json.rounded(y, 4))
end

---@param list number[]
---@return number
local function sum_of(list)
  local sum = 0
  for _, number in ipairs(list) do
    sum = sum + number
  end
  return sum
end

---@param name string
---@param positives number[] by bin
---@param negatives number[]
---@return dnn.ScoreLine? roc unless the class has no examples, or has them all
---@return dnn.ScoreLine? precision
local function lines_of(name, positives, negatives)
  local present, absent = sum_of(positives), sum_of(negatives)
  if present == 0 or absent == 0 then return nil end
  local roc, precision = { name = name, x = { 0 }, y = { 0 } }, { name = name, x = {}, y = {} }
  local right, wrong = 0, 0
  for bin = BINS, 1, -1 do
    if positives[bin] + negatives[bin] > 0 then
      right, wrong = right + positives[bin], wrong + negatives[bin]
      add_point(roc, wrong / absent, right / present)
      add_point(precision, right / present, right / (right + wrong))
    end
  end
  return roc, precision
end

---Each class is ranked against all the others.
---@param odds dnn.Tensor [N, classes] the log odds that an example has a class
---@param truths dnn.Tensor likewise, 1 where it has and 0 where it has not
---@param names string[]
---@return dnn.ScoreCurve roc
---@return dnn.ScoreCurve precision
function curves.of_ranking(odds, truths, names)
  if odds:size(2) > MOST_LINES then
    odds, truths, names = odds:reshape(-1, 1), truths:reshape(-1, 1), { "all, pooled" }
  end
  local positives, negatives = histogram(odds, truths), histogram(odds, 1 - truths)
  local roc = { name = "ROC", x_label = "false positive rate", y_label = "recall", lines = {} }
  local precision =
    { name = "Precision and recall", x_label = "recall", y_label = "precision", lines = {} }
  roc.diagonal = true
  for class in ipairs(positives) do
    roc.lines[#roc.lines + 1], precision.lines[#precision.lines + 1] =
      lines_of(names[class], positives[class], negatives[class])
  end
  return roc, precision
end

---Whether the choices that a net gives 80% are right 80% of the time, and so on.
---@param confidence dnn.Tensor [N] the probability of each choice
---@param is_right dnn.Tensor [N] 1 or 0
---@return dnn.ScoreCurve
---@return number error the mean gap between confidence and accuracy, over equal bins of confidence
function curves.of_calibration(confidence, is_right)
  confidence = confidence:eq(confidence):where(confidence, 0)
  local bins = (confidence * CALIBRATION_BINS):ceil():clamp(1, CALIBRATION_BINS):to "i32"
  local function sums(weights)
    local none = create.zeros({ CALIBRATION_BINS }, { device = "cpu", dtype = "f64" })
    return none:scatter_add(1, bins, weights:to "f64"):totable()
  end
  local claimed, right = sums(confidence), sums(is_right)
  local line, gaps = { name = "first choice", x = {}, y = {} }, 0
  for bin, count in ipairs(sums(create.ones({ #confidence }, CPU))) do
    if count > 0 then add_point(line, claimed[bin] / count, right[bin] / count) end
    gaps = gaps + math.abs(claimed[bin] - right[bin])
  end
  local curve = { name = "Calibration", x_label = "probability", y_label = "accuracy" }
  curve.lines, curve.diagonal = { line }, true
  return curve, gaps / #confidence
end

return curves
