-- A classifier's figures. The device boils each example down to four numbers, which the host
-- counts. So the memory goes with the examples, and not with classes times examples.
local create = require "dnnlua.ops.create"
local host = require "dnnlua.tensor.host"
local intervals = require "dnnlua.task.intervals"
local rearrange = require "dnnlua.ops.rearrange"
local roc = require "dnnlua.task.classify.roc"

---@class dnn.Mistake
---@field index integer the example's place in the set
---@field label integer
---@field predicted integer
---@field probability number that the net gave `predicted`
---@field name? string the example's path or key

---@class dnn.ClassTally
---@field package classes string[]
---@field package count integer of the examples, ignored ones too
---@field package ignored integer
---@field package ranks table<integer, integer> how many labels were the first choice, and so on
---@field package confusion table<integer, integer>[] without its zeros
---@field package most_mistakes integer
---@field package mistakes { index: integer, label: integer, predicted: integer, odds: number }[]
---@field package margins? number[][] with two classes: the second's log odds, by true class
local Tally = {}
Tally.__index = Tally

Tally.COLUMNS = 4

---Each example's label, its prediction, that prediction's log odds, and how many classes rank
---before the label. Odds still order examples whose probabilities all round to 1. It can be traced.
---@param logits dnn.Tensor [N, classes]
---@param labels dnn.Tensor [N]; 0 for an example that is ignored
---@return dnn.Tensor verdicts f32 [N, 4]
function Tally.verdicts(logits, labels)
  local x, keep = logits:to "f32", { keep_dims = true }
  local class = create.range(1, x:size(2), 1, { device = x.device })
  local label, predicted = labels:to("f32"):unsqueeze(2), x:argmax(2, keep):to "f32"

  local others = class:eq(predicted):where(-math.huge, x)
  local second = others:max(2, keep):maximum(-1e30)
  local odds = x:max(2, keep) - second - (others - second):exp():sum(2, keep):log()

  -- Ties go to the lower class, as in argmax, and a NaN is beaten by everything.
  local own = class:eq(label):where(x, 0):sum(2, keep)
  local is_ahead = x:eq(own):where(class:lt(label):to "f32", 1 - x:lt(own):to "f32")
  return rearrange.cat({ label, predicted, odds, is_ahead:sum(2, keep) }, 2)
end

---Rows that read like lists of `size` counts, and store only those above 0.
---@param size integer
---@return table<integer, integer>[]
local function sparse_matrix(size)
  local rows, zeros = {}, { __len = function() return size end }
  function zeros.__index(_, i) return math.type(i) == "integer" and rows[i] and 0 or nil end
  for i = 1, size do
    rows[i] = setmetatable({}, zeros)
  end
  return rows
end

---@param classes string[]
---@param most_mistakes integer
---@return dnn.ClassTally
function Tally.new(classes, most_mistakes)
  return setmetatable({
    classes = classes,
    count = 0,
    ignored = 0,
    ranks = {},
    confusion = sparse_matrix(#classes),
    most_mistakes = most_mistakes,
    mistakes = {},
    margins = #classes == 2 and { {}, {} } or nil,
  }, Tally)
end

---Leaves only the most confident mistakes, in order.
---@package
function Tally:trim_mistakes()
  local mistakes = self.mistakes
  table.sort(
    mistakes,
    function(a, b) return a.odds > b.odds or a.odds == b.odds and a.index < b.index end
  )
  for i = #mistakes, self.most_mistakes + 1, -1 do
    mistakes[i] = nil
  end
end

---@param label integer
---@param predicted integer
---@param odds number
---@param ahead number
---@package
function Tally:add_example(label, predicted, odds, ahead)
  self.count = self.count + 1
  if label == 0 then
    self.ignored = self.ignored + 1
    return
  end
  local row, mistakes = self.confusion[label], self.mistakes
  local rank = predicted == label and 1 or math.max(math.floor(ahead) + 1, 2)
  row[predicted], self.ranks[rank] = row[predicted] + 1, (self.ranks[rank] or 0) + 1
  if odds ~= odds then odds = 0 end -- a NaN cannot be sorted
  if self.margins then table.insert(self.margins[label], predicted == 2 and odds or -odds) end
  if predicted == label then return end
  table.insert(mistakes, { index = self.count, label = label, predicted = predicted, odds = odds })
  if #mistakes > 2 * self.most_mistakes then self:trim_mistakes() end
end

---@param verdicts dnn.Tensor
function Tally:add(verdicts)
  local numbers, whole = host.numbers(verdicts), math.floor
  for at = 1, #numbers, Tally.COLUMNS do
    self:add_example(whole(numbers[at]), whole(numbers[at + 1]), numbers[at + 2], numbers[at + 3])
  end
end

---@param score dnn.Score
---@package
function Tally:add_classes(score)
  local counts, predicted, precision, recall = {}, {}, {}, {}
  for class = 1, #self.classes do
    counts[class], predicted[class] = 0, 0
  end
  for label, row in ipairs(self.confusion) do
    for class, count in pairs(row) do
      counts[label], predicted[class] = counts[label] + count, predicted[class] + count
    end
  end
  local recalls, present = 0, 0
  for class, row in ipairs(self.confusion) do
    precision[class] = row[class] / math.max(predicted[class], 1)
    recall[class] = row[class] / math.max(counts[class], 1)
    recalls, present = recalls + recall[class], present + math.min(counts[class], 1)
  end
  score.balanced_accuracy = recalls / present
  score.counts, score.predicted, score.precision, score.recall =
    counts, predicted, precision, recall
end

---@param choices integer
---@return number share of the labels that were among so many first choices
function Tally:within(choices)
  local right, all = 0, 0
  for rank, count in pairs(self.ranks) do
    all = all + count
    if rank <= choices then right = right + count end
  end
  return right / all
end

---@param threshold number the second class's probability above which it is chosen
---@return number mean of the two classes' recalls
function Tally:mean_recall_at(threshold)
  local sum = 0
  for label, margins in ipairs(self.margins) do
    for _, odds in ipairs(margins) do
      local chosen = roc.probability(odds) > threshold and 2 or 1
      if chosen == label then sum = sum + 1 / #margins end
    end
  end
  return sum / 2
end

---@return table figures those of a dnn.Score
function Tally:figures()
  local score = { classes = self.classes, confusion = self.confusion, mistakes = {} }
  score.accuracy, score.top5 = self:within(1), self:within(5)
  self:add_classes(score)
  score.accuracy_interval = intervals.of_share(score.accuracy, self.count - self.ignored)
  self:trim_mistakes()
  for i, mistake in ipairs(self.mistakes) do
    score.mistakes[i] = {
      index = mistake.index,
      label = mistake.label,
      predicted = mistake.predicted,
      probability = roc.probability(mistake.odds),
    }
  end
  if self.margins then
    score.auc, score.threshold = roc.measure(table.unpack(self.margins))
  end
  return score
end

return Tally
