-- Normalisation. Statistics are always f32 or f64.
local arguments = require "dnnlua.ops.arguments"
local define = require "dnnlua.ops.define"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local primitive = require "dnnlua.ops.primitive"
local shapes = require "dnnlua.compile.shape"
local state = require "dnnlua.tensor.state"

local ops = {}

---@param op string
---@param x dnn.Value
local function expect_channels(op, x)
  arguments.expect_float(op, x)
  if #x.shape < 2 then
    errors.reject(op, "expects [N, C, ...] and got %s", shapes.format(x.shape))
  end
end

---Both moments in one pass. The sums are of distances from each channel's first element, so the
---variance keeps its digits even when the mean is far from 0.
---@param x dnn.Value
---@param dims integer[]
---@return dnn.Value mean, dnn.Value variance
local function moments(x, dims)
  local first = x
  for _, dim in ipairs(dims) do
    first = first:narrow(dim, 1, 1)
  end
  local distance = x:widened() - first
  local drift = distance:mean(dims)
  local spread = (distance * distance):mean(dims)
  return drift + first, (spread - drift * drift):maximum(0)
end

---@class dnn.BatchNormOptions
---@field training? boolean use the batch's statistics, and update the running ones
---@field running_mean? dnn.Tensor
---@field running_var? dnn.Tensor
---@field momentum? number the weight of a batch in the running statistics; 0.1 by default
---@field eps? number

local BATCH_NORM_OPTIONS = {
  training = { "boolean", true },
  running_mean = { "tensor" },
  running_var = { "tensor" },
  momentum = { "fraction", 0.1 },
  eps = { "amount", 1e-5 },
}

---Moves a running statistic towards the batch's, unless the batch overflowed.
---@param running? dnn.Tensor
---@param fresh dnn.Value
---@param is_sound dnn.Value
---@param momentum number
local function track(running, fresh, is_sound, momentum)
  if not running then return end
  state.update(running, function(whole)
    local old = arguments.per_channel("batch_norm", whole, fresh)
    return old:assign(is_sound:where(old + (fresh - old) * momentum, old))
  end)
end

---@param x dnn.Value
---@param dims integer[]
---@param settings dnn.BatchNormOptions
---@return dnn.Value mean, dnn.Value variance
local function batch_statistics(x, dims, settings)
  if not settings.training then
    if not (settings.running_mean and settings.running_var) then
      errors.reject("batch_norm", "needs running_mean and running_var unless it is training")
    end
    return arguments.per_channel("batch_norm", state.value(settings.running_mean), x),
      arguments.per_channel("batch_norm", state.value(settings.running_var), x)
  end
  local mean, variance = moments(x, dims)
  local count, is_sound = x:count() // x.shape[2], (mean + variance):isfinite()
  track(settings.running_mean, mean, is_sound, settings.momentum)
  track(
    settings.running_var,
    variance * (count / math.max(count - 1, 1)),
    is_sound,
    settings.momentum
  )
  return mean, variance
end

---Normalises each channel over all other dimensions.
---@type fun(x: dnn.Tensor, weight?: dnn.Tensor, bias?: dnn.Tensor, options?: dnn.BatchNormOptions):
---  dnn.Tensor
ops.batch_norm = define(
  "batch_norm",
  { "tensor", "optional", "optional" },
  function(x, weight, bias, settings)
    settings = options.read("batch_norm", settings, BATCH_NORM_OPTIONS)
    expect_channels("batch_norm", x)
    local gamma = weight and arguments.per_channel("batch_norm", weight, x) or 1
    local beta = bias and arguments.per_channel("batch_norm", bias, x) or 0
    local dims, channels = { 1, table.unpack(shapes.dims(3, #x.shape)) }, { x.shape[2] }
    local mean, variance = batch_statistics(x, dims, settings)
    local inverse_std = 1 / (variance + settings.eps):sqrt()
    local scale = gamma * inverse_std
    local shift = beta - mean * scale
    return (x * scale + shift):cast(x.dtype),
      function(dy)
        local dbeta = dy:sum(dims)
        local dgamma = (dy:widened() * (x - mean)):sum(dims) * inverse_std
        local dx = dy * scale
        if settings.training then
          -- What flows through the statistics is affine in x, with two numbers for each channel.
          local share = scale * (x.shape[2] / x:count())
          local slope = share * dgamma * inverse_std
          dx = dx - (x * slope + (share * dbeta - mean * slope))
        end
        return dx, dgamma:reshape(channels), dbeta:reshape(channels)
      end
  end
)

---@param x dnn.Value
---@param eps number
---@param average fun(value: dnn.Value): dnn.Value over each set that is normalised together
---@return dnn.Value, dnn.Backward
local function standardise(x, eps, average)
  local centred = x:widened() - average(x)
  local inverse_std = 1 / (average(centred * centred) + eps):sqrt()
  local y = centred * inverse_std
  return y:cast(x.dtype),
    function(dy) return (dy - average(dy) - y * average(dy * y)) * inverse_std end
end

local standardise_dims = define("layer_norm", { "tensor" }, function(x, dims, eps)
  arguments.expect_float("layer_norm", x)
  return standardise(x, eps, function(value) return value:mean(dims) end)
end)

local standardise_groups = define("group_norm", { "tensor" }, function(x, groups, eps)
  expect_channels("group_norm", x)
  local images, channels, space = x.shape[1], x.shape[2], shapes.dims(3, #x.shape)
  if channels % groups ~= 0 then
    errors.reject("group_norm", "cannot split %s into %d groups", shapes.format(x.shape), groups)
  end
  -- The large tensor is only ever reduced to one number for each image and channel.
  local grouped = { images, groups, channels // groups }
  return standardise(x, eps, function(value)
    local means = value:mean(space)
    return means:reshape(grouped):mean({ 3 }):copy(grouped):reshape(means.shape)
  end)
end)

---Scales and shifts along the dimensions `dims`.
---@param op string
---@param y dnn.Tensor
---@param dims integer[]
---@param weight? dnn.Tensor
---@param bias? dnn.Tensor
---@return dnn.Tensor
local function affine(op, y, dims, weight, bias)
  local shape, wanted = shapes.filled(y:dim(), 1), shapes.permute(y.shape, dims)
  for i, dim in ipairs(dims) do
    shape[dim] = wanted[i]
  end
  local function spread(tensor)
    if not shapes.equal(options.check(op, "a weight or bias", tensor, "tensor").shape, wanted) then
      local own, input = shapes.format(tensor.shape), shapes.format(y.shape)
      errors.reject(op, "expects %s features and got %s", own, input)
    end
    return tensor:reshape(shape)
  end
  if weight then y = y * spread(weight) end
  return bias and y + spread(bias) or y
end

---@class dnn.LayerNormOptions
---@field dims? integer|integer[] by default the last, as many as the weight has
---@field eps? number

---@param x dnn.Tensor
---@param weight? dnn.Tensor
---@param bias? dnn.Tensor
---@param settings? dnn.LayerNormOptions
---@return dnn.Tensor
function ops.layer_norm(x, weight, bias, settings)
  settings =
    options.read("layer_norm", settings, { dims = { "integer|table" }, eps = { "amount", 1e-5 } })
  local rank = options.check("layer_norm", "its input", x, "tensor"):dim()
  local last = shapes.dims(weight and state.is_tensor(weight) and -weight:dim() or -1, -1)
  local dims = arguments.dims("layer_norm", settings.dims or last, rank)
  return affine("layer_norm", standardise_dims(x, dims, settings.eps), dims, weight, bias)
end

---@param x dnn.Tensor
---@param groups integer
---@param weight? dnn.Tensor
---@param bias? dnn.Tensor
---@param settings? { eps: number }
---@return dnn.Tensor
function ops.group_norm(x, groups, weight, bias, settings)
  settings = options.read("group_norm", settings, { eps = { "amount", 1e-5 } })
  groups = options.check("group_norm", "groups", groups, "count")
  return affine("group_norm", standardise_groups(x, groups, settings.eps), { 2 }, weight, bias)
end

---@class dnn.LRNOptions
---@field alpha? number
---@field beta? number
---@field k? number

ops.LRN_OPTIONS = { alpha = { "amount", 1e-4 }, beta = { "amount", 0.75 }, k = { "positive", 1 } }

---x * (k + alpha / size * the sum of x^2 over `size` neighbouring channels) ^ -beta
---@type fun(x: dnn.Tensor, size: integer, options?: dnn.LRNOptions): dnn.Tensor
ops.lrn = define("lrn", { "tensor" }, function(x, size, settings)
  arguments.expect_float("lrn", x)
  arguments.expect_rank("lrn", x, 4, "images [N, C, H, W]")
  local lrn = options.read("lrn", settings, ops.LRN_OPTIONS)
  lrn.size, x = options.check("lrn", "the size", size, "count"), x:dense()
  local function call(kind, ...)
    return primitive.call(
      { kind = kind, lrn = lrn },
      { ... },
      { { shape = x.shape, dtype = x.dtype } }
    )
  end
  return call("lrn", x), function(dy) return call("lrn_grad", x, dy) end
end)

return ops
