-- Losses. They are computed and returned in f32, or in f64 for f64 inputs.
local Value = require "dnnlua.graph.value"
local arguments = require "dnnlua.ops.arguments"
local checks = require "dnnlua.tensor.checks"
local define = require "dnnlua.ops.define"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local public = require "dnnlua.ops.public"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

local ops = {}

---@alias dnn.Reduction "mean"|"sum"|"none"

local REDUCTION = { reduction = { { "mean", "sum", "none" }, "mean" } }

---Reduces per-sample losses. A mean over no weight at all is 0.
---@param losses dnn.Value
---@param reduction dnn.Reduction
---@param shape dnn.Shape of the result, if it is not reduced
---@param weights? dnn.Value what each sample counts in a mean
---@return dnn.Value loss
---@return fun(dy: dnn.Value): dnn.Value spread gives the gradient of `losses`
local function reduce(losses, reduction, shape, weights)
  local each, all = losses.shape, shapes.dims(1, #losses.shape)
  if reduction == "none" then
    return losses:reshape(shape), function(dy) return dy:reshape(each) end
  end
  local sum, share = losses:sum(all), Value.of(reduction == "sum" and 1.0 or 1 / losses:count())
  if reduction == "mean" and weights then
    local total = weights:sum(all)
    share = total:gt(0):where(1 / total, 0)
  end
  return (sum * share):reshape {}, function(dy) return dy * share end
end

---@class dnn.CrossEntropyOptions
---@field label_smoothing? number the share of the target that is spread over all classes
---@field ignore? integer a label that counts for nothing
---@field class_weights? dnn.Tensor
---@field zero_based? boolean labels count from 0
---@field reduction? dnn.Reduction

local CROSS_ENTROPY_OPTIONS = options.merge(REDUCTION, {
  label_smoothing = { "fraction", 0 },
  ignore = { "integer" },
  class_weights = { "tensor" },
  zero_based = { "boolean", false },
})

---@param classes integer
---@param first integer
---@return fun(label: integer): string
local function explain_label(classes, first)
  local last = classes + first - 1
  return function(label)
    if label >= first and label <= last then
      return "cross_entropy got a label that is not whole"
    end
    local message = "cross_entropy got label %d, but there are %d classes (labels %d to %d)"
    local hint = label == 0 and "; for labels that count from 0, pass { zero_based = true }" or ""
    return message:format(label, classes, first, last) .. hint
  end
end

---@param logits dnn.Value
---@param labels dnn.Value
---@param settings dnn.CrossEntropyOptions
---@return dnn.Value one_hot, dnn.Value is_counted
local function read_labels(logits, labels, settings)
  local classes, first = logits.shape[2], settings.zero_based and 0 or 1
  local label = labels:original():reshape(shapes.with(logits.shape, 2, 1)):cast "f32"
  local is_counted = label:floor():clamp(first, classes + first - 1):eq(label)
  local is_faulty = is_counted:eq(0)
  if settings.ignore then
    local is_ignored = label:eq(settings.ignore)
    is_counted, is_faulty = is_ignored:where(0.0, is_counted), is_ignored:where(0.0, is_faulty)
  end
  -- A label that is not whole is reported as the first, which is otherwise never at fault.
  local reported = label:floor():eq(label):where(label, first)
  checks.reject(reported, is_faulty, explain_label(classes, first))
  return (Value.index(logits.shape, 2) + first):eq(label):cast(logits.dtype), is_counted
end

---What each class of each sample counts in the loss, and each sample in a mean.
---@param logits dnn.Value
---@param target dnn.Value
---@param settings dnn.CrossEntropyOptions
---@return dnn.Value wanted, dnn.Value? sample_weights
local function weigh_classes(logits, target, settings)
  local exact, is_counted = target, nil
  if not shapes.equal(target.shape, logits.shape) then
    exact, is_counted = read_labels(logits, target, settings)
  end
  local wanted, smoothing = exact:cast(logits.dtype), settings.label_smoothing
  if smoothing > 0 then wanted = wanted * (1 - smoothing) + smoothing / logits.shape[2] end
  local sample_weights = is_counted and is_counted:cast(logits.dtype)
  if settings.class_weights then
    local given = state.value(settings.class_weights)
    local weights = arguments.per_channel("cross_entropy", given, logits, "class_weights")
    wanted = wanted * weights
    sample_weights = is_counted and is_counted:where(exact * weights, 0):sum { 2 }
  end
  return is_counted and is_counted:where(wanted, 0) or wanted, sample_weights
end

---How much of a probability target `weigh_classes` passes on, for each class.
---@param logits dnn.Value
---@param settings dnn.CrossEntropyOptions
---@return dnn.Operand
local function gain(logits, settings)
  local weights = settings.class_weights and state.value(settings.class_weights)
  return (1 - settings.label_smoothing)
    * (weights and weights:reshape(shapes.per_channel(logits.shape)) or 1)
end

---The softmax loss of logits [N, classes, ...]. The target is labels [N, ...], or probabilities
---with the shape of the logits.
---@type fun(logits: dnn.Tensor, target: dnn.Tensor, options?: dnn.CrossEntropyOptions): dnn.Tensor
ops.cross_entropy = define(
  "cross_entropy",
  { "tensor", "tensor" },
  function(logits, target, settings)
    settings = options.read("cross_entropy", settings, CROSS_ENTROPY_OPTIONS)
    arguments.expect_float("cross_entropy", logits)
    local samples = { logits.shape[1], table.unpack(logits.shape, 3) }
    local fits = shapes.equal(target.shape, samples) or shapes.equal(target.shape, logits.shape)
    if #logits.shape < 2 or not fits then
      local given = shapes.format(logits.shape) .. " and " .. shapes.format(target.shape)
      errors.reject(
        "cross_entropy",
        "expects logits [N, classes] and labels [N], and got %s",
        given
      )
    end
    local x = logits:widened()
    local wanted, sample_weights = weigh_classes(x, target, settings)
    local shifted = x - x:max { 2 }
    local log_sum = shifted:exp():sum({ 2 }):log()
    -- What a label wants adds up to its sample's weight, unless classes have weights of their own.
    local mass = not settings.class_weights and sample_weights or wanted:sum { 2 }
    local losses = mass * log_sum - wanted:eq(0):where(0, wanted * shifted):sum { 2 }
    local loss, spread = reduce(losses, settings.reduction, samples, sample_weights)
    return loss,
      function(dy)
        local by_target = shapes.equal(target.shape, x.shape)
          and (log_sum - shifted) * gain(x, settings) * spread(dy)
        return ((shifted - log_sum):exp() * mass - wanted) * spread(dy), by_target or nil
      end
  end
)

---`lower` gives each element's loss, then its derivatives by `x` and by the target.
---@param name string
---@param spec table
---@param lower fun(x: dnn.Value, target: dnn.Value, settings: table): dnn.Value, ...
---@return fun(x: dnn.Tensor, target: dnn.Tensor, options?: table): dnn.Tensor
local function elementwise(name, spec, lower)
  return define(name, { "tensor", "tensor" }, function(x, target, settings)
    settings = options.read(name, settings, spec)
    if not shapes.equal(x.shape, target.shape) then
      local a, b = shapes.format(x.shape), shapes.format(target.shape)
      errors.reject(name, "expects a target with the shape of its input, and got %s and %s", a, b)
    end
    x = x:widened()
    local losses, by_x, by_target = lower(x, target:cast(x.dtype), settings)
    local loss, spread = reduce(losses, settings.reduction, x.shape)
    return loss, function(dy) return by_x * spread(dy), by_target * spread(dy) end
  end)
end

---The mean squared error.
ops.mse = elementwise("mse", REDUCTION, function(x, target)
  local miss = x - target
  return miss * miss, 2 * miss, -2 * miss
end)

---The loss of the sigmoid of logits against targets from 0 to 1. `positive_weight`, a number or
---a tensor that broadcasts, scales the part that is due to positive targets.
ops.binary_cross_entropy = elementwise(
  "binary_cross_entropy",
  options.merge(REDUCTION, { positive_weight = { "amount|tensor", 1 } }),
  function(x, target, settings)
    local weight = settings.positive_weight
    if state.is_tensor(weight) then weight = state.value(weight) end
    local tail = (-x:abs()):exp():log1p()
    local if_positive, if_negative = (tail + (-x):maximum(0)) * weight, tail + x:maximum(0)
    return target * if_positive + (1 - target) * if_negative,
      (1 - target) * x:sigmoid() - target * weight * (-x):sigmoid(),
      if_positive - if_negative
  end
)

return public.all(ops)
