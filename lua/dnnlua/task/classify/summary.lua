-- A classifier's score, as a few lines of text.
local numbers = require "dnnlua.util.numbers"

local WORST_SHOWN = 5
local MOST_IMBALANCE = 2 -- of the commonest class over the rarest, for accuracy to be a fair score

---@param counts integer[]
---@return boolean
local function is_unequal(counts)
  local least, most = math.huge, 0
  for _, count in ipairs(counts) do
    if count > 0 then
      least, most = math.min(least, count), math.max(most, count)
    end
  end
  return most > MOST_IMBALANCE * least
end

---@param score dnn.Score
---@param label integer
---@return string
local function class_line(score, label)
  local row, rival = score.confusion[label], nil
  for other = 1, #score.classes do
    if other ~= label and row[other] > (rival and row[rival] or 0) then rival = other end
  end
  return ("  %s: recall %.3f (%d of %d), precision %.3f%s"):format(
    score.classes[label],
    score.recall[label],
    row[label],
    score.counts[label],
    score.precision[label],
    rival and score.classes[3] and ", most often taken for " .. score.classes[rival] or ""
  )
end

---@param score dnn.Score
---@return integer[] labels of the classes with mistakes, the lowest recall first
local function worst_classes(score)
  local labels, recall = {}, score.recall --[[@as number[] ]]
  for label, count in ipairs(score.counts) do
    if count > 0 and recall[label] < 1 then labels[#labels + 1] = label end
  end
  table.sort(
    labels,
    function(a, b) return recall[a] < recall[b] or recall[a] == recall[b] and a < b end
  )
  return { table.unpack(labels, 1, math.min(#labels, WORST_SHOWN)) }
end

---A confident net's threshold is near 0 or 1, where three decimals would say nothing.
---@param number number
---@return string text with three digits of its distance from the nearer end
local function probability(number)
  local margin = math.max(math.min(number, 1 - number), 1e-15)
  return ("%." .. 2 - math.floor(math.log(margin, 10)) .. "f"):format(number)
end

---@param score dnn.Score
---@return string
return function(score)
  local classes = score.classes
  if not classes then return ("%.4f of the pixels are right"):format(score.accuracy or 0) end
  local first = "top-1 %.4f, top-5 %.4f, on %s held-out images"
  local lines = { first:format(score.accuracy, score.top5, numbers.commas(score.samples)) }
  if is_unequal(score.counts) then
    local advice = "; the classes are unequal, so go by the balanced accuracy, %.4f"
    lines[1] = lines[1] .. advice:format(score.balanced_accuracy)
  end
  local shown = classes[3] and worst_classes(score) or { 1, 2 }
  if classes[3] then
    lines[2] = shown[1] and "worst classes:" or "worst classes: none has a mistake"
  end
  for _, label in ipairs(shown) do
    lines[#lines + 1] = class_line(score, label)
  end
  if score.intervals then
    local line = "the classes' mean recall is %.4f; probabilities are off by %.3f on average"
    lines[#lines + 1] = line:format(score.balanced_accuracy, score.calibration_error)
  else
    local interval = assert(score.accuracy_interval)
    local line = "top-1 is from %.3f to %.3f with 95%% confidence; the classes' mean recall is %.4f"
    lines[#lines + 1] = line:format(interval[1], interval[2], score.balanced_accuracy)
  end
  if score.recall_at_threshold then
    local line = "ROC-AUC %.4f; choosing %s from a probability of %s, the mean recall is %.4f"
    local threshold = probability(score.threshold)
    lines[#lines + 1] = line:format(score.auc, classes[2], threshold, score.recall_at_threshold)
  elseif score.auc then
    local line = "ROC-AUC %.4f; suggested threshold: choose %s from a probability of %s"
    lines[#lines + 1] = line:format(score.auc, classes[2], probability(score.threshold))
  end
  return table.concat(lines, "\n")
end
