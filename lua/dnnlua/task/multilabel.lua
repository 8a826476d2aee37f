-- The task of saying, for each of several labels, whether an example has it.
local curves = require "dnnlua.task.curves"
local errors = require "dnnlua.util.errors"
local examples = require "dnnlua.task.examples"
local host = require "dnnlua.tensor.host"
local json = require "dnnlua.util.json"
local nn = require "dnnlua.nn"
local numbers = require "dnnlua.util.numbers"
local rearrange = require "dnnlua.ops.rearrange"
local registry = require "dnnlua.task.registry"
local roc = require "dnnlua.task.classify.roc"

local WORST_SHOWN = 5

---A label that no example has gets only its name and its count.
---@class dnn.LabelScore
---@field name string
---@field count integer the examples that have it
---@field ap? number the average precision
---@field auc? number the area under the ROC curve, if some examples lack the label
---@field threshold? number the probability from which choosing the label gives the best F1
---@field f1? number at that threshold

---@param output dnn.Tensor
---@param target dnn.Tensor
---@return dnn.Tensor logits
local function logits_for(output, target)
  if output:numel() ~= target:numel() then
    local message = "the data has %d labels, but the net has %d outputs"
    errors.raise(message, target:numel() // #target, output:numel() // #output)
  end
  return output:reshape(target.shape):to "f32"
end

---Goes down the ranking. Examples with the same logit are taken together, as in scikit-learn.
---@param name string
---@param logits dnn.Tensor [N] without NaN
---@param has_label dnn.Tensor [N]
---@return dnn.LabelScore
local function score_label(name, logits, has_label)
  local sorted, order = logits:sort(1, { descending = true })
  local levels, truths = host.numbers(sorted), host.numbers(has_label:index_select(1, order))
  local count = math.floor(has_label:sum():item())
  local label = { name = name, count = count }
  if count == 0 then return label end
  local right, area, right_before, wrong_before = 0, 0, 0, 0
  label.ap, label.f1 = 0, -1
  for rank, level in ipairs(levels) do
    right = right + truths[rank]
    if level ~= levels[rank + 1] then
      local wrong, f1 = rank - right, 2 * right / (rank + count)
      label.ap = label.ap + (right - right_before) / count * right / rank
      area = area + (wrong - wrong_before) * (right + right_before) / 2
      if f1 > label.f1 then
        label.f1, label.threshold =
          f1, roc.probability((level + (levels[rank + 1] or level - 1)) / 2)
      end
      right_before, wrong_before = right, wrong
    end
  end
  if count < #levels then label.auc = area / (count * (#levels - count)) end
  return label
end

---@param labels dnn.LabelScore[]
---@param field string
---@return number? mean over the labels that have that figure
local function mean_of(labels, field)
  local sum, count = 0, 0
  for _, label in ipairs(labels) do
    if label[field] then
      sum, count = sum + label[field], count + 1
    end
  end
  return count > 0 and sum / count or nil
end

---@param label integer
---@param context dnn.TaskContext
---@return string
local function name_of(label, context)
  return context.classes and context.classes[label] or tostring(label)
end

---@param row dnn.Tensor an example's logits, and then its targets
---@param context dnn.TaskContext
---@return table[] cells
---@return number? doubt the log odds against the target that the net disputes most, if it does
---@return string? text
local function tabulate(row, context)
  local values, count, cells, doubt, text = row:totable(), #row // 2, {}, 0, nil
  for i = 1, count do
    local name, has_label = name_of(i, context), values[count + i] > 0.5
    local probability, against = roc.probability(values[i]), has_label and -values[i] or values[i]
    table.insert(cells, { name, values[count + i] })
    table.insert(cells, { "probability of " .. name, probability })
    if against > doubt then
      doubt = against
      text = ("%s %s, but got %.2f"):format(has_label and "has" or "lacks", name, probability)
    end
  end
  return cells, text and doubt, text
end

---@param rows dnn.Tensor each example's logits, and then its targets
---@param context dnn.TaskContext
---@return table
local function score(rows, context)
  local count, names, labels = rows:size(2) // 2, {}, {}
  local logits, has_label = rows:slice(2, 1, count), rows:slice(2, count + 1):gt(0.5)
  local sortable = logits:eq(logits):where(logits, -math.huge)
  for i = 1, count do
    names[i] = name_of(i, context)
    labels[i] = score_label(names[i], sortable:select(2, i), has_label:select(2, i))
    if context.chosen and labels[i].ap then
      local threshold = context.chosen.labels[i].threshold or 0.5
      local is_chosen = sortable:select(2, i):to("f64"):sigmoid():ge(threshold):to "f32"
      local right = (is_chosen * has_label:select(2, i)):sum():item()
      labels[i].threshold, labels[i].f1 =
        threshold, 2 * right / (is_chosen:sum():item() + labels[i].count)
    end
  end
  local wrongness = has_label:where(-logits, logits)
  local function describe(index)
    local _, _, text = tabulate(rows:select(1, index), context)
    return text or "got NaN"
  end
  return {
    mean_ap = mean_of(labels, "ap"),
    mean_auc = mean_of(labels, "auc"),
    labels = labels,
    curves = { curves.of_ranking(logits, has_label:to "f32", names) },
    worst = examples.worst(wrongness:max(2), context, describe),
  }
end

---@param figures table
---@return string
local function summarise(figures)
  local first = "mean AP %.4f, on %s held-out images; the hardest labels:"
  local lines, scored = { first:format(figures.mean_ap or 0, numbers.commas(figures.samples)) }, {}
  for _, label in ipairs(figures.labels) do
    if label.ap then table.insert(scored, label) end
  end
  table.sort(scored, function(a, b) return a.ap < b.ap or a.ap == b.ap and a.name < b.name end)
  for i = 1, math.min(#scored, WORST_SHOWN) do
    local label, line =
      scored[i], "  %s: AP %.3f with %d examples; F1 %.3f from a probability of %.3f"
    lines[i + 1] = line:format(label.name, label.ap, label.count, label.f1, label.threshold)
  end
  return table.concat(lines, "\n")
end

---@param labels { class: string, probability: number }[]
---@param threshold number
---@return string
local function list_likely(labels, threshold)
  local words = {}
  for _, label in ipairs(labels) do
    if label.probability > threshold then
      table.insert(words, ("%s %.3f"):format(label.class, label.probability))
    end
  end
  return words[1] and table.concat(words, ", ") or "no label"
end

---@param row dnn.Tensor
---@param context dnn.TaskContext
---@return { labels: { class: string, probability: number }[] } all the likeliest first
local function read(row, context)
  local probabilities, labels = examples.probabilities(row), {}
  for rank, i in ipairs(numbers.ranking(probabilities)) do
    labels[rank] = { class = name_of(i, context), probability = json.rounded(probabilities[i]) }
  end
  local function as_text() return list_likely(labels, context.threshold or 0.5) end
  return setmetatable({ labels = labels }, { __tostring = as_text })
end

return registry.build_in("multilabel", {
  targets = { "labels", "numbers" },
  loss = function(output, target)
    return nn.binary_cross_entropy(logits_for(output, target), target)
  end,
  measure = function(output, target)
    local logits = logits_for(output, target):reshape(#target, -1)
    return rearrange.cat({ logits, target:reshape(logits.shape) }, 2)
  end,
  score = score,
  metric = "mean_ap",
  metrics = { mean_auc = "higher" },
  shares = { "mean_ap", "mean_auc" },
  summary = summarise,
  tabulate = tabulate,
  predict_options = "threshold tta embeddings explain",
  predict = function(output) return output:flatten(2):to("f32"):sigmoid() end,
  exports_prediction = true,
  read = read,
})
