-- The sections that have weights, and the activations.
local devices = require "dnnlua.device"
local modules = require "dnnlua.interop.darknet.modules"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"

local weighted = {}

---@type table<string, dnn.darknet.Kind>
local KINDS = {}
weighted.KINDS = KINDS

---@param f fun(x: dnn.Tensor): dnn.Tensor
---@return fun(): fun(x: dnn.Tensor): dnn.Tensor
local function formula(f)
  return function() return f end
end

-- Darknet adds this to the sum that it divides a pixel's channels by.
local CHANNELS_EPSILON, KEEP = 1e-4, { keep_dims = true }

---@param x dnn.Tensor
---@param epsilon number|dnn.Tensor
---@return dnn.Tensor
local function shares(x, epsilon) return x / (x:sum(2, KEEP) + epsilon) end

---@type table<string, function> each makes a layer or a function of a tensor, or nothing
local ACTIVATIONS = {
  linear = function() return nil end,
  logistic = nn.Sigmoid,
  relu = nn.ReLU,
  relu6 = nn.ReLU6,
  mish = nn.Mish,
  swish = nn.SiLU,
  tanh = nn.Tanh,
  elu = nn.ELU,
  leaky = function() return nn.LeakyReLU(0.1) end,
  revleaky = function() return nn.LeakyReLU(0.1) end,
  relie = function() return nn.LeakyReLU(0.01) end,
  loggy = formula(function(x) return 2 * x:sigmoid() - 1 end),
  ramp = formula(function(x) return x:relu() + 0.1 * x end),
  hardtan = formula(function(x) return x:clamp(-1, 1) end),
  lhtan = formula(function(x) return 0.001 * x + 0.999 * x:clamp(0, 1) end),
  plse = formula(function(x) return 0.01 * x + 0.115 * x:clamp(-4, 4) + 0.5 end),
  hard_mish = formula(function(x) return x * (x / 2 + 1):clamp(0, 1) end),
  selu = formula(function(x) return 1.0507 * x:elu(1.6732) end),
  gelu = formula(
    function(x) return 0.5 * x * (1 + (0.797885 * x + 0.035677 * x * x * x):tanh()) end
  ),
  stair = formula(function(x)
    local step = (x:detach() / 2):floor()
    return step + (x - 2 * step - 1):relu()
  end),
  normalize_channels = formula(function(x) return shares(x:relu(), CHANNELS_EPSILON) end),
  normalize_channels_softmax = formula(function(x)
    local shift = x:detach():max(2, KEEP):relu() -- cancels out, and keeps the powers finite
    return shares((x - shift):exp(), CHANNELS_EPSILON * (-shift):exp())
  end),
  normalize_channels_softmax_maxval = formula(
    function(x) return shares((x - x:max(2, KEEP)):exp(), CHANNELS_EPSILON) end
  ),
}

---@param default string
---@return dnn.darknet.Key
function weighted.activation_key(default)
  return { options.sorted_keys(ACTIVATIONS), default, otherwise = "relu" }
end

---@param layer dnn.Module a Sequential
---@param name string
---@return dnn.Module layer
function weighted.activate(layer, name)
  local activation = ACTIVATIONS[name]()
  return activation and layer:add(activation, "activation") or layer
end

-- The weight of a pass in the running statistics differs between Darknet's builds.
local GPU_MOMENTUM, CPU_MOMENTUM = 0.01, { conv = 0.1, linear = 0.05 }

---@param channels integer
---@param after "conv"|"linear"
---@return dnn.Module
local function new_norm(channels, after)
  local momentum = devices.is_gpu(devices.default()) and GPU_MOMENTUM or CPU_MOMENTUM[after]
  local norm = nn.BatchNorm(channels, { momentum = momentum })
  norm.running_var:zero_()
  return norm
end

---@param norm dnn.Module
---@return dnn.Tensor[]
local function norm_tensors(norm)
  return { norm.bias, norm.weight, norm.running_mean, norm.running_var }
end

---@param layer dnn.Module a convolution or a connected layer
---@return dnn.Tensor[]
local function filter_tensors(layer)
  local main = layer.conv or layer.linear
  if not layer.norm then return { main.bias, main.weight } end
  local tensors = norm_tensors(layer.norm)
  table.insert(tensors, layer.conv and 5 or 2, main.weight)
  return tensors
end

---Starts a layer as Darknet does, and gives it what follows. Only weights decay.
---@param layer dnn.Module a Sequential
---@param name "conv"|"linear" of its part with the weights
---@param keys table
---@return dnn.Module layer
local function complete(layer, name, keys)
  local main = layer[name]
  local bound = math.sqrt(2 / shapes.count(main.weight.shape, 2))
  main.weight:uniform_(-bound, bound)
  if keys.batch_normalize then
    layer:add(new_norm(main.outputs, name), "norm")
  else
    main.bias:zero_()
  end
  for _, parameter in ipairs(layer:parameters()) do
    parameter.lr_mult, parameter.decay_mult =
      keys.learning_rate, parameter == main.weight and 1 or 0
  end
  return weighted.activate(layer, keys.activation)
end

local COMMON = {
  batch_normalize = { "boolean", false },
  activation = weighted.activation_key "logistic",
}

---What `antialiasing` puts after a layer, which itself then has a stride of 1.
---@param antialiasing integer
---@param input dnn.Shape
---@param stride integer[]
---@return dnn.Shape
---@return fun(): dnn.Module
function weighted.plan_blur(antialiasing, input, stride)
  local taps, shape = antialiasing == 2 and 2 or 3, { input[1] }
  for axis = 1, 2 do
    shape[axis + 1] = (input[axis + 1] - (taps == 2 and 2 or 1)) // stride[axis] + 1
  end
  return shape, function() return modules.BlurPool(taps, stride) end
end

---@param layers dnn.darknet.Layer[] up to a convolution that has `share_index`
---@return dnn.darknet.Layer owner of its weights
local function find_shared(layers)
  local layer = layers[#layers]
  local given = layer.keys.share_index
  local other = layers[(given < 0 and layer.index + given or given) + 1]
  local is_alike = other and other ~= layer and other.name == layer.name
  for _, key in ipairs { "filters", "size", "groups", "batch_normalize" } do
    is_alike = is_alike and other.keys[key] == layer.keys[key]
  end
  if not is_alike or other.inputs[1][1] ~= layer.inputs[1][1] then
    layer.section:reject("share_index", "%d names no earlier convolution of the same shape", given)
  end
  return other.shares or other
end

---Makes a convolution use the tensors of another.
---@param layer dnn.Module
---@param owner dnn.Module
function weighted.share(layer, owner)
  layer.conv.weight, layer.conv.bias = owner.conv.weight, owner.conv.bias
  if not layer.norm then return end
  for _, name in ipairs { "weight", "bias", "running_mean", "running_var" } do
    layer.norm[name] = owner.norm[name]
  end
end

KINDS.convolutional = {
  size_key = "filters",
  tensors = filter_tensors,
  keys = options.merge(COMMON, {
    filters = { "count", 1 },
    size = { "count", 1 },
    stride = { "count", 1 },
    stride_x = { "count" },
    stride_y = { "count" },
    pad = { "boolean", false },
    padding = { "whole", 0 },
    dilation = { "count", 1 },
    groups = { "count", 1 },
    antialiasing = { "whole", 0 },
    xnor = { "boolean", false },
    cbn = { "boolean", false },
    share_index = { "integer" },
  }),
  ignored = "dot angle bin_output",
  -- stylua: ignore
  fixed = {
    binary = 0, flipped = 0, coordconv = 0, sway = 0, rotate = 0, stretch = 0, stretch_sway = 0,
  },
  fixed_in_training = { assisted_excitation = 0, grad_centr = 0, reverse = 0 },
  plan = function(keys, input, section, context)
    local size, groups, layers = keys.size, keys.groups, context.layers
    keys.batch_normalize = keys.batch_normalize or keys.cbn
    if keys.share_index then layers[#layers].shares = find_shared(layers) end
    local pad, dilation = keys.pad and size // 2 or keys.padding, size > 1 and keys.dilation or 1
    local given_stride = { keys.stride_y or keys.stride, keys.stride_x or keys.stride }
    local stride, shape = keys.antialiasing > 0 and { 1, 1 } or given_stride, { keys.filters }
    if input[1] % groups ~= 0 or keys.filters % groups ~= 0 then
      local message = "%d groups must divide %d inputs and %d filters"
      section:reject("groups", message, groups, input[1], keys.filters)
    end
    for axis = 1, 2 do
      -- Darknet sizes the output without the dilation, and scrambles it if that makes a difference.
      local function steps(gap)
        return (input[axis + 1] - 1 + (2 * pad - size + 1) * gap) // stride[axis]
      end
      if steps(dilation) ~= steps(1) then
        section:reject("dilation", "dilation needs an odd size and pad=1")
      end
      shape[axis + 1] = steps(1) + 1
    end
    local settings = {
      stride = stride,
      pad = pad * dilation,
      dilation = dilation,
      groups = groups,
      bias = not keys.batch_normalize,
    }
    local function make()
      local conv = nn.Conv2d(input[1], keys.filters, size, settings)
      if keys.xnor then conv = modules.BinaryConv(conv) end
      return complete(nn.Sequential():add(conv, "conv"), "conv", keys)
    end
    if keys.antialiasing == 0 then return shape, make end
    local blurred, make_blur = weighted.plan_blur(keys.antialiasing, shape, given_stride)
    return blurred, function() return make():add(make_blur(), "blur") end
  end,
}

KINDS.connected = {
  size_key = "output",
  tensors = filter_tensors,
  takes_vectors = true,
  keys = options.merge(COMMON, { output = { "count", 1 } }),
  plan = function(keys, input)
    return { keys.output, 1, 1 }, function()
      local linear =
        nn.Linear(shapes.count(input), keys.output, { bias = not keys.batch_normalize })
      return complete(
        nn.Sequential():add(nn.Flatten(), "flatten"):add(linear, "linear"),
        "linear",
        keys
      )
    end
  end,
}

KINDS.batchnorm = {
  takes_vectors = true,
  keys = {},
  tensors = norm_tensors,
  plan = function(keys, input)
    local multipliers = { lr_mult = keys.learning_rate, decay_mult = 0 }
    return input, function() return new_norm(input[1], "conv"):set_multipliers(multipliers) end
  end,
}

return weighted
