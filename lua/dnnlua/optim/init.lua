-- dnn.optim: the update rules and their options. Defaults and formulas are PyTorch's.
local Optimizer = require "dnnlua.optim.optimizer"
local options = require "dnnlua.util.options"

local optim = {}

---@class dnn.OptimizerOptions
---@field lr number|dnn.Schedule
---@field weight_decay? number|dnn.Schedule
---@field decay_kind? "l2"|"l1"|"decoupled"
---@field clip? number the largest global norm of the gradients
---@field accumulate? integer how many calls of `step` make one update
---@field loss_scale? "dynamic"|number by default dynamic under fp16, and otherwise none
---@field exchange_dtype? "f32"|"bf16"|"f16" in which gradients go between ranks
---@field momentum? number|dnn.Schedule SGD, Nesterov, RMSProp, LARS and LARC
---@field form? "pytorch"|"caffe"|"nvcaffe" where the rate and eps stand, and whose trust ratio
---@field beta1? number|dnn.Schedule Adam and AdamW
---@field beta2? number Adam and AdamW
---@field rho? number the decay of the mean square in RMSProp and AdaDelta
---@field eps? number
---@field trust? number LARS and LARC

local COMMON = {
  lr = { "amount|function", required = true },
  weight_decay = { "amount|function", 0 },
  decay_kind = { { "l2", "l1", "decoupled" }, "l2" },
  clip = { "positive" },
  accumulate = { "count", 1 },
  loss_scale = { "positive|string" },
  exchange_dtype = { { "f32", "bf16", "f16" }, "f32" },
}

local FORM = { { "pytorch", "caffe" }, "pytorch" }
local MOMENTUM = { momentum = { "fraction|function", 0.9 }, form = FORM }
local TRUST = {
  trust = { "positive", 0.001 },
  eps = { "amount", 1e-8 },
  form = { { "pytorch", "caffe", "nvcaffe" }, "pytorch" },
}
local ADAM = {
  beta1 = { "fraction|function", 0.9 },
  beta2 = { "fraction", 0.999 },
  eps = { "amount", 1e-8 },
  form = FORM,
}

---@param name string
---@param fixed { method: string, nesterov: boolean?, trust_kind: string? }
---@param ... table<string, dnn.OptionSpec> its own options
---@return fun(net: dnn.Module|dnn.Tensor[], options: dnn.OptimizerOptions): dnn.Optimizer
local function rule(name, fixed, ...)
  local spec = options.merge(COMMON, ...)
  return function(net, given)
    local settings = options.read(name, given, spec)
    settings.momentum, settings.beta1 = settings.momentum or settings.beta1, nil
    return Optimizer.new(name, net, settings, {
      method = fixed.method,
      nesterov = fixed.nesterov,
      trust_kind = fixed.trust_kind or "none",
      decay_kind = settings.decay_kind,
      caffe = settings.form == "caffe" or settings.form == "nvcaffe",
      nvcaffe = settings.form == "nvcaffe",
      parts = settings.accumulate,
      square_decay = settings.beta2 or settings.rho or 0,
      eps = settings.eps or 0,
      clip = settings.clip or 0,
      trust = settings.trust or 0,
    })
  end
end

local NO_MOMENTUM = { momentum = { "fraction|function", 0 } }

---Gradient descent, by default without momentum.
optim.SGD = rule("SGD", { method = "sgd" }, MOMENTUM, NO_MOMENTUM)

---SGD with Nesterov's momentum, by default 0.9.
optim.Nesterov = rule("Nesterov", { method = "sgd", nesterov = true }, MOMENTUM)

---SGD with each parameter's step scaled by trust * |w| / (|g| + weight_decay * |w|).
optim.LARS = rule("LARS", { method = "sgd", trust_kind = "lars" }, MOMENTUM, TRUST)

---Like LARS, but that ratio is an upper limit on the rate, not a factor.
optim.LARC = rule("LARC", { method = "sgd", trust_kind = "larc" }, MOMENTUM, TRUST)

---Steps by the running mean of the gradient over the root of that of its square.
optim.Adam = rule("Adam", { method = "adam" }, ADAM)

---Adam with decoupled weight decay, by default 0.01.
optim.AdamW = rule("AdamW", { method = "adam" }, ADAM, {
  weight_decay = { COMMON.weight_decay[1], 0.01 },
  decay_kind = { COMMON.decay_kind[1], "decoupled" },
})

---Divides the gradient by the root of the running mean of its square.
optim.RMSProp = rule("RMSProp", { method = "rmsprop" }, NO_MOMENTUM, {
  rho = { "fraction", 0.99 },
  eps = { "amount", 1e-8 },
})

---Divides the gradient by the root of the sum of its squares so far.
optim.AdaGrad = rule("AdaGrad", { method = "adagrad" }, { eps = { "amount", 1e-10 } })

---Like RMSProp, times the root of the running mean of the squared updates. `lr` is 1 by default.
optim.AdaDelta = rule("AdaDelta", { method = "adadelta" }, {
  lr = { COMMON.lr[1], 1 },
  rho = { "fraction", 0.9 },
  eps = { "amount", 1e-6 },
})

return optim
