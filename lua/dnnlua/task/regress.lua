-- The task of predicting one or more numbers for each example.
--
-- A net learns best what lies around 0 and 1. So a head that has been fitted to a set ends in a
-- Rescale layer, which gives the user's units, and the loss counts in the targets' deviations.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local examples = require "dnnlua.task.examples"
local json = require "dnnlua.util.json"
local nn = require "dnnlua.nn"
local numbers = require "dnnlua.util.numbers"
local rearrange = require "dnnlua.ops.rearrange"
local registry = require "dnnlua.task.registry"

local MISS = "%s is %.5g, but got %.5g"
local MOST_DOTS, MOST_PLOTS = 200, 6

local Rescale = nn.define("Rescale", {
  init = function(self, mean, deviation)
    self.mean, self.deviation = mean, deviation
  end,
  forward = function(self, x)
    if x:dim() == 2 then return x:to "f32" * self.deviation + self.mean end
    -- A head may be a convolution, which a pool then follows.
    return x:to "f32" * self.deviation:reshape(-1, 1, 1) + self.mean:reshape(-1, 1, 1)
  end,
})

---@param set dnn.Dataset
---@return dnn.Module layer that gives its targets' mean and deviation to numbers around 0 and 1
local function rescaling_for(set)
  local targets = set:labels():reshape(#set, -1):to "f64"
  local mean = targets:mean(1)
  local deviation = ((targets - mean) ^ 2):mean(1):sqrt()
  deviation = deviation:gt(0):where(deviation, 1)
  return Rescale(create.tensor(mean:totable()), create.tensor(deviation:totable()))
end

---@param net dnn.Module
---@return dnn.Module?
local function rescaling_of(net)
  for _, layer in ipairs(net:modules()) do
    if layer.kind == "Rescale" then return layer end
  end
end

---@param output dnn.Tensor
---@param target dnn.Tensor
---@return dnn.Tensor predicted [N, numbers]
---@return dnn.Tensor target likewise
local function as_rows(output, target)
  if output:numel() ~= target:numel() then
    local message = "the data has %d numbers for each example, but the net has %d outputs"
    errors.raise(message, target:numel() // #target, output:numel() // #output)
  end
  return output:reshape(#target, -1):to "f32", target:reshape(#target, -1)
end

---@param output dnn.Tensor
---@param target dnn.Tensor
---@param context dnn.TaskContext
---@return dnn.Tensor
local function loss(output, target, context)
  local predicted, wanted = as_rows(output, target)
  local misses = predicted - wanted
  local scale = rescaling_of(context.net)
  if scale then misses = misses / scale.deviation end
  return (misses * misses):mean()
end

---@param column integer
---@param context dnn.TaskContext
---@return string
local function name_of(column, context)
  return context.classes and context.classes[column] or tostring(column)
end

---@param name string
---@param predicted number[]
---@param wanted number[]
---@return dnn.ScoreCurve plot of evenly spread examples
local function plot_of(name, predicted, wanted)
  local line = { name = name, x = {}, y = {} }
  for i = 1, #wanted, (#wanted - 1) // MOST_DOTS + 1 do
    table.insert(line.x, json.rounded(wanted[i]))
    table.insert(line.y, json.rounded(predicted[i]))
  end
  local plot = { name = name, x_label = "true", y_label = "predicted", lines = { line } }
  plot.dots, plot.diagonal = true, true
  return plot
end

---@type table<dnn.TaskContext, number[]> so that a net is searched once, and not for each example
local deviations_in = setmetatable({}, { __mode = "k" })

---@param row dnn.Tensor an example's predictions, and then its targets
---@param context dnn.TaskContext
---@return table[] cells
---@return number? doubt its largest error, in the deviations that the loss counts in
---@return string? text
local function tabulate(row, context)
  local values, count, cells, doubt, text = row:totable(), #row // 2, {}, 0, nil
  if not deviations_in[context] then
    local scale = rescaling_of(context.net)
    deviations_in[context] = scale and scale.deviation:totable() or {}
  end
  local deviations = deviations_in[context]
  for i = 1, count do
    local name, predicted, wanted = name_of(i, context), values[i], values[count + i]
    table.insert(cells, { name, wanted })
    table.insert(cells, { "predicted " .. name, predicted })
    local miss = math.abs(predicted - wanted) / (deviations[i] or 1)
    if miss > doubt then
      doubt, text = miss, MISS:format(name, wanted, predicted)
    end
  end
  return cells, text and doubt, text
end

---The set's figures are the means of its columns', as in scikit-learn.
---@param rows dnn.Tensor each example's predictions, and then its targets
---@param context dnn.TaskContext
---@return table
local function score(rows, context)
  local count = rows:size(2) // 2
  local predicted, wanted = rows:slice(2, 1, count):to "f64", rows:slice(2, count + 1):to "f64"
  local misses = (predicted - wanted):abs()
  local absolute, squared = misses:mean(1):totable(), (misses ^ 2):mean(1):totable()
  local variances = ((wanted - wanted:mean(1)) ^ 2):mean(1):totable()
  local figures = { mae = 0, rmse = 0, r2 = 0, columns = {}, curves = {} }
  for i = 1, count do
    local column =
      { mae = absolute[i], rmse = math.sqrt(squared[i]), r2 = squared[i] == 0 and 1 or 0 }
    if variances[i] > 0 then column.r2 = 1 - squared[i] / variances[i] end
    for name, figure in pairs(column) do
      figures[name] = figures[name] + figure / count
    end
    column.name, figures.columns[i] = name_of(i, context), column
    if i <= MOST_PLOTS then
      figures.curves[i] =
        plot_of(column.name, predicted:select(2, i):totable(), wanted:select(2, i):totable())
    end
  end
  local in_deviations = misses / ((wanted - wanted:mean(1)) ^ 2):mean(1):sqrt():maximum(1e-30)
  figures.worst = examples.worst(in_deviations:max(2), context, function(index)
    local at = { index, math.floor(in_deviations[index]:argmax():item()) }
    local name = figures.columns[at[2]].name
    return MISS:format(name, wanted[at]:item(), predicted[at]:item())
  end)
  return figures
end

---@param figures table
---@return string
local function summarise(figures)
  local lines = { ("on %s held-out images:"):format(numbers.commas(figures.samples)) }
  for i, column in ipairs(figures.columns) do
    lines[i + 1] = ("  %s: MAE %.4g, RMSE %.4g, R² %.4f"):format(
      column.name,
      column.mae,
      column.rmse,
      column.r2
    )
  end
  return table.concat(lines, "\n")
end

local PRINTS_VALUES = {}

---@return string
function PRINTS_VALUES:__tostring()
  local words = {}
  for i, entry in ipairs(self.values) do
    words[i] = ("%s %.6g"):format(entry.name, entry.value)
  end
  return table.concat(words, ", ")
end

---@param row dnn.Tensor
---@param context dnn.TaskContext
---@return { values: { name: string, value: number }[] }
local function read(row, context)
  local values = {}
  for i, value in ipairs(row:totable()) do
    values[i] = { name = name_of(i, context), value = json.rounded(value, 7) }
  end
  return setmetatable({ values = values }, PRINTS_VALUES)
end

return registry.build_in("regress", {
  targets = "numbers",
  loss = loss,
  measure = function(output, target) return rearrange.cat({ as_rows(output, target) }, 2) end,
  score = score,
  metric = "r2", -- unlike an error, it weighs columns of different units alike
  metrics = { mae = "lower", rmse = "lower" },
  limits = { r2 = { -math.huge, 1 }, mae = { 0, math.huge }, rmse = { 0, math.huge } },
  summary = summarise,
  tabulate = tabulate,
  recipe = { flip = false, crop = false }, -- which would change a size or a place
  predict_options = "tta embeddings explain",
  after_head = rescaling_for,
  predict = function(output) return output:reshape(#output, -1):to "f32" end,
  read = read,
})
