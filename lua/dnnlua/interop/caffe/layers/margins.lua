-- The layers of face recognition, which hold back the score of each sample's own class in training.
local create = require "dnnlua.ops.create"
local fill = require "dnnlua.interop.caffe.fill"
local message = require "dnnlua.util.protobuf.message"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local schema = require "dnnlua.interop.caffe.schema"
local scoring = require "dnnlua.interop.caffe.layers.scoring"
local shapes = require "dnnlua.graph.shape"
local unit_weight = require "dnnlua.interop.caffe.layers.unit_weight"

---@type table<string, dnn.caffe.LayerType>
local types = {}

local KEEP = { keep_dims = true }
local MARGINS = { SINGLE = 1, DOUBLE = 2, TRIPLE = 3, QUADRUPLE = 4 }

---@param layer dnn.proto.Message
---@param label dnn.Tensor
---@param count integer of samples
---@param classes integer
---@return dnn.Tensor labels [count, 1]
local function labels_of(layer, label, count, classes)
  return scoring.checked(layer, scoring.shaped(label, { count, 1 }):detach():trunc(), classes)
end

---The cosine of `margin` times an angle, with its later half waves turned so that it keeps falling.
---@param cosine dnn.Tensor of the angle
---@param margin integer
---@return dnn.Tensor value
---@return dnn.Tensor slope by the cosine
local function falling_cosine(cosine, margin)
  local zeros = cosine * 0
  local before, value, slope, turns = zeros + 1, cosine, zeros + 1, zeros
  for m = 2, margin do -- These are Chebyshev's polynomials.
    slope = (cosine * slope / (m - 1) + value) * m
    before, value = value, 2 * cosine * value - before
    turns = turns + cosine:lt(math.cos((m - 1) * math.pi / margin)):to "f32"
  end
  local sign = 1 - 2 * (turns % 2)
  return sign * value - 2 * turns, sign * slope
end

-- SphereFace's gradients are not those of its scores. The weights get a plain product's, and the
-- two coefficients of the features' are scaled to a length of 1.
local MarginInnerProduct = nn.define("MarginInnerProduct", {
  init = function(self, param, features)
    local weight = create.zeros(message.need(param, "num_output"), features)
    self.weight = fill.blob(create.parameter(weight), param.weight_filler)
    self._passes = create.full({ 1 }, param.iteration)
  end,
  forward = function(self, x, labels, param)
    self._passes:add_(1)
    local lambda = (param.base * (1 + param.gamma * self._passes) ^ -param.power):maximum(
      param.lambda_min
    )
    local weight, features = unit_weight(self, 0), x:detach()
    local own = weight:detach():index_select(1, labels:flatten() + 1, { checked = false })
    local length = (features * features):sum(2, KEEP):sqrt():maximum(1e-12)
    local cosine = (features * own):sum(2, KEEP) / length
    local value, along_own = falling_cosine(cosine, MARGINS[param.type])
    local along_x = (value - cosine * along_own) / length
    local direction = (along_own * own + along_x * features) / (along_own ^ 2 + along_x ^ 2):sqrt()
    local change =
      scoring.with_gradient((value - cosine) * length, (x * (direction - own)):sum(2, KEEP))
    local scores = ops.linear(x, weight)
    return scores + scoring.classes_of(scores):eq(labels):where(change / (1 + lambda), 0), lambda
  end,
})

types.MarginInnerProduct = {
  fields = {
    margin_inner_product_param = {
      num_output = message.count(),
      type = schema.enum("SINGLE", { "SINGLE", "DOUBLE", "TRIPLE", "QUADRUPLE" }),
      weight_filler = schema.FILLER,
      base = 1,
      gamma = 0,
      power = 1,
      iteration = message.integer(0),
      lambda_min = 0,
    },
  },
  bottoms = 2,
  build = function(layer, shape)
    local param = layer.margin_inner_product_param
    return MarginInnerProduct(param, shapes.count(shape, 2)),
      function(module, x, label)
        return module(
          x:to("f32"):reshape(#x, -1),
          labels_of(layer, label, #x, #module.weight),
          param
        )
      end
  end,
}

-- AM-Softmax's. It spares a score that the bias would leave at 0 or below.
local LabelSpecificAdd = nn.define("LabelSpecificAdd", {
  init = function(self, bias) self.margin = -bias end,
  forward = function(self, x, labels)
    if not self.training then return x end
    local scores = x:reshape(#x, -1)
    local is_held = scoring.classes_of(scores):eq(labels) & scores:gt(self.margin)
    return is_held:where(scores - self.margin, scores):reshape(x.shape)
  end,
})

types.LabelSpecificAdd = {
  -- The fork's transform_test has no effect.
  fields = { label_specific_add_param = { bias = 0, transform_test = false } },
  bottoms = 2,
  build = function(layer)
    return LabelSpecificAdd(layer.label_specific_add_param.bias),
      function(module, x, label)
        return module(x, labels_of(layer, label, #x, shapes.count(x.shape, 2)))
      end
  end,
}

-- ArcFace's adds the margin to the angle. Where that would pass a half turn, it lowers the cosine
-- by a fixed amount instead. This is the fork's code for a GPU, which spares a score of 1 or more.
local CosinAddm = nn.define("CosinAddm", {
  init = function(self, margin) self.margin = margin end,
  forward = function(self, x, labels)
    if not self.training then return x end
    local scores, cos, sin =
      x:to("f32"):reshape(#x, -1), math.cos(self.margin), math.sin(self.margin)
    local is_own = scoring.classes_of(scores):eq(labels)
    local own = is_own:where(scores, 0):sum(2, KEEP)
    local sine = (1 - own * own):maximum(1e-12):sqrt() -- a root's slope at 0 is infinite
    local held = own:gt(-cos):where(own * cos - sine * sin, own - self.margin * sin)
    return (is_own & own:lt(1)):where(held, scores):reshape(x.shape)
  end,
})

types.CosinAddm = {
  -- As above, transform_test has no effect.
  fields = { cosin_add_m_param = { m = 0.5, transform_test = false } },
  bottoms = 2,
  build = function(layer)
    return CosinAddm(layer.cosin_add_m_param.m),
      function(module, x, label)
        return module(x, labels_of(layer, label, #x, shapes.count(x.shape, 2)))
      end
  end,
}

return types
