-- The fields of Caffe's nets and solvers, in both forks. Those of single layer types are beside
-- their layers.
local message = require "dnnlua.util.protobuf.message"
local options = require "dnnlua.util.options"

local choice, list, refused = message.choice, message.list, message.refused
local count, integer, whole = message.count, message.integer, message.whole
local flag, number, text = message.flag, message.number, message.text

local schema = {}

---A choice that may also be given by its number, as `solver_mode: 1` is in old files.
---@param default? string
---@param names string[] in the order of their numbers
---@param first? integer the first one's; 0 by default
---@return dnn.proto.Field
local function enum(default, names, first)
  local field = choice(default, names)
  local by_name = field.read
  function field.read(node)
    local numbered = tonumber(node.word or "")
    return by_name(node) or numbered and names[numbered - (first or 0) + 1]
  end
  return field
end

schema.enum = enum

---Caffe's counts have a sign, which it makes nothing of.
---@param unsigned fun(number: integer): integer
---@return dnn.proto.Field
local function signed(unsigned)
  local field = integer(0)
  local read = field.read
  function field.read(node)
    local value = read(node)
    return value and (value < 0 and unsigned(value) or whole().read(node))
  end
  return field
end

local PERIOD, REPEATS = signed(math.abs), signed(function() return 0 end)

local PHASE = enum(nil, { "TRAIN", "TEST" })
local TYPE = enum(nil, { "DOUBLE", "FLOAT", "FLOAT16" })

---It only picks among Caffe's own kernels.
schema.ENGINE = enum("DEFAULT", { "DEFAULT", "CAFFE", "CUDNN" })

schema.SHAPE = { dim = list(integer()) }

schema.FILLER = {
  type = choice(
    "constant",
    { "constant", "gaussian", "uniform", "xavier", "msra", "positive_unitball", "bilinear" },
    true
  ),
  value = 0,
  min = 0,
  max = 1,
  mean = 0,
  std = 1,
  sparse = integer(-1),
  variance_norm = enum("FAN_IN", { "FAN_IN", "FAN_OUT", "AVERAGE" }),
}

schema.STATE = { phase = PHASE, level = integer(), stage = list(text()) }

local RULES = list {
  phase = PHASE,
  min_level = integer(),
  max_level = integer(),
  stage = list(text()),
  not_stage = list(text()),
}

---What decides whether a layer is in a net at all.
schema.SELECTION = { name = "", include = RULES, exclude = RULES }

schema.SHARE_MODE = enum("STRICT", { "STRICT", "PERMISSIVE" })
schema.PARAM = { name = "", share_mode = schema.SHARE_MODE, lr_mult = 1, decay_mult = 1 }

---Each layer type adds its own block.
schema.LAYER = options.merge(schema.SELECTION, {
  type = "",
  bottom = list(text()),
  top = list(text()),
  phase = PHASE,
  loss_weight = list(number()),
  param = list(schema.PARAM),
  propagate_down = list(flag()),
  blobs = refused "keep weights in a .caffemodel",
  forward_type = TYPE,
  backward_type = TYPE,
  forward_math = TYPE,
  backward_math = TYPE,
  cudnn_math_override = integer(),
  debug = false,
})

---NVCaffe's, which belong to a net but are also found pasted into solvers.
schema.ARITHMETIC = {
  default_forward_type = TYPE,
  default_backward_type = TYPE,
  default_forward_math = TYPE,
  default_backward_math = TYPE,
  global_grad_scale = 1,
  global_grad_scale_adaptive = false,
}

schema.NET = options.merge(schema.ARITHMETIC, {
  name = "",
  input = list(text()),
  input_shape = list(schema.SHAPE),
  input_dim = list(integer()),
  state = schema.STATE,
  layer = list(message.unchecked()),
  layers = list(message.unchecked()),
  force_backward = false,
  debug_info = false,
  default_conv_algos_override = "",
  default_cudnn_math_override = integer(),
  reduce_buckets = integer(),
  eltwise_mem_sharing = true,
})

local METHODS = { "SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam" }
local POLICIES = { "fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid" }

schema.SOLVER = options.merge(schema.ARITHMETIC, {
  net = text(),
  net_param = schema.NET,
  train_net = text(),
  train_net_param = schema.NET,
  train_state = schema.STATE,
  test_net = list(text()),
  test_net_param = list(schema.NET),
  test_state = list(schema.STATE),
  weights = list(text()),

  max_iter = REPEATS,
  iter_size = count(1),
  display = PERIOD,
  average_loss = count(1),
  test_iter = list(REPEATS),
  test_interval = PERIOD,
  test_initialization = flag(),
  test_compute_loss = false,
  snapshot = PERIOD,
  snapshot_prefix = "",
  snapshot_after_train = true,
  snapshot_format = enum("BINARYPROTO", { "HDF5", "BINARYPROTO" }),
  snapshot_diff = false,
  solver_mode = enum(nil, { "CPU", "GPU" }),
  device_id = list(integer()), -- Yuanjun Xiong's fork has one for each rank
  random_seed = integer(-1),
  debug_info = false,
  layer_wise_reduce = true,

  type = choice("SGD", METHODS, true),
  solver_type = enum(nil, { "SGD", "NESTEROV", "ADAGRAD", "RMSPROP", "ADADELTA", "ADAM" }),
  base_lr = 0,
  lr_policy = choice(nil, POLICIES, true),
  gamma = 0,
  power = 0,
  stepsize = integer(0),
  stepvalue = list(REPEATS),
  momentum = 0,
  momentum2 = 0.999,
  rms_decay = 0.99,
  delta = 1e-8,
  weight_decay = 0,
  regularization_type = "L2",
  clip_gradients = -1,

  rampup_interval = whole(0),
  rampup_lr = 0,
  min_lr = 0,
  momentum_policy = choice("fixed", { "fixed", "poly", "opt" }, true),
  max_momentum = 0.99,
  momentum_power = 1,
  weight_decay_policy = choice("fixed", { "fixed", "poly" }, true),
  max_weight_decay = 0,
  weight_decay_power = 1,
  larc = false,
  larc_policy = choice("scale", { "scale", "clip" }, true),
  larc_eta = 0.001,
  larc_turbo = false,
  solver_data_type = TYPE,
  store_blobs_in_old_format = false,
  test_and_snapshot_last_epochs = whole(0),
  eval_type = choice("classification", { "classification", "detection" }, true),
  ap_version = choice("Integral", { "11point", "MaxIntegral", "Integral" }, true),
  show_per_class_result = false,
  plateau_winsize = list(integer()),
})

return schema
