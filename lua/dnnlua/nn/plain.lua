-- Layers that only call an op: activations, pools and the like.
local create = require "dnnlua.tensor.create"
local define = require("dnnlua.nn.module").define
local describe = require "dnnlua.nn.describe"
local norm = require "dnnlua.ops.norm"
local options = require "dnnlua.util.options"
local pointwise = require "dnnlua.ops.pointwise"
local pool = require "dnnlua.ops.pool"
local rearrange = require "dnnlua.ops.rearrange"
local reduce = require "dnnlua.ops.reduce"
local sample = require "dnnlua.ops.sample"
local shapes = require "dnnlua.compile.shape"

local layers = {}

---@param kind string
---@param op fun(x: dnn.Tensor): dnn.Tensor
---@return fun(): dnn.Module
local function bare(kind, op)
  return define(kind, { forward = function(_, x) return op(x) end })
end

---A layer that keeps one argument in the field `name`, and maybe options, and passes them on.
---@param kind string
---@param op function
---@param name string
---@param argument dnn.OptionSpec
---@param spec? table<string, dnn.OptionSpec>
---@return fun(argument?: any, options?: table): dnn.Module
local function configured(kind, op, name, argument, spec)
  return define(kind, {
    init = function(self, value, given)
      self[name] = options.check(kind, name, value or argument[2], argument[1])
      self.options = spec and options.read(kind, given, spec)
    end,
    forward = function(self, x) return op(x, self[name], self.options) end,
    describe = function(self) return describe({ self[name] }, self.options, spec) end,
  })
end

layers.Identity = bare("Identity", function(x) return x end)
layers.ReLU = bare("ReLU", pointwise.relu)
layers.ReLU6 = bare("ReLU6", pointwise.relu6)
layers.GELU = bare("GELU", pointwise.gelu)
layers.SiLU = bare("SiLU", pointwise.silu)
layers.Mish = bare("Mish", pointwise.mish)
layers.Sigmoid = bare("Sigmoid", pointwise.sigmoid)
layers.Tanh = bare("Tanh", pointwise.tanh)
layers.Softplus = bare("Softplus", pointwise.softplus)
layers.Hardsigmoid = bare("Hardsigmoid", pointwise.hardsigmoid)
layers.Hardswish = bare("Hardswish", pointwise.hardswish)
layers.LeakyReLU = configured("LeakyReLU", pointwise.leaky_relu, "slope", { "number", 0.01 })
layers.ELU = configured("ELU", pointwise.elu, "alpha", { "number", 1 })
layers.Softmax = configured("Softmax", reduce.softmax, "dim", { "integer", 2 })
layers.LogSoftmax = configured("LogSoftmax", reduce.log_softmax, "dim", { "integer", 2 })
layers.Flatten = configured("Flatten", rearrange.flatten, "first", { "integer", 2 })

layers.MaxPool2d = configured("MaxPool2d", pool.max_pool2d, "size", { "counts" }, pool.MAX_OPTIONS)
layers.AvgPool2d =
  configured("AvgPool2d", pool.avg_pool2d, "size", { "counts" }, pool.AVERAGE_OPTIONS)
layers.GlobalAvgPool = bare("GlobalAvgPool", pool.global_avg_pool)
layers.GlobalMaxPool = bare("GlobalMaxPool", pool.global_max_pool)
layers.LRN = configured("LRN", norm.lrn, "size", { "count", 5 }, norm.LRN_OPTIONS)

---A leaky ReLU that learns its slope: one in all, or one for each channel.
---@type fun(channels?: integer): dnn.Module
layers.PReLU = define("PReLU", {
  init = function(self, channels)
    self.channels = options.check("PReLU", "the number of channels", channels or 1, "count")
    self.weight = create.parameter(create.full({ self.channels }, 0.25))
  end,
  forward = function(self, x)
    local slope = self.weight:reshape(shapes.with(shapes.filled(x:dim() - 1, 1), 1, self.channels))
    return x:gt(0):where(x, x * slope)
  end,
  describe = function(self) return describe { self.channels } end,
})

---@type fun(p?: number): dnn.Module
layers.Dropout = define("Dropout", {
  init = function(self, p) self.p = options.check("Dropout", "p", p or 0.5, "fraction") end,
  forward = function(self, x)
    return self.training and self.p > 0 and sample.dropout(x, self.p) or x
  end,
  describe = function(self) return describe { self.p } end,
})

---`nn.Upsample(2)`, `nn.Upsample(2, { mode = "bilinear" })` or `nn.Upsample { size = 64 }`.
---@type fun(scale: dnn.Pair|dnn.UpsampleOptions, options?: dnn.UpsampleOptions): dnn.Module
layers.Upsample = define("Upsample", {
  init = function(self, scale, given)
    local has_scale = type(scale) ~= "table" or #scale > 0
    given = has_scale and options.merge(given or {}, { scale = scale }) or scale
    self.options = options.read("Upsample", given, sample.UPSAMPLE_OPTIONS)
  end,
  forward = function(self, x) return sample.upsample(x, self.options) end,
  describe = function(self) return describe({}, self.options, sample.UPSAMPLE_OPTIONS) end,
})

return layers
