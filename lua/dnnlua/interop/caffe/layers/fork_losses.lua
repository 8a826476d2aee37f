-- The losses that many of Caffe's forks have added.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local fill = require "dnnlua.interop.caffe.fill"
local geometry = require "dnnlua.interop.caffe.layers.geometry"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local schema = require "dnnlua.interop.caffe.schema"
local scoring = require "dnnlua.interop.caffe.layers.scoring"
local shapes = require "dnnlua.graph.shape"

local shaped, with_gradient = scoring.shaped, scoring.with_gradient

---@type table<string, dnn.caffe.LayerType>
local types = {}

-- Fast R-CNN's and SSD's. A third bottom weighs the differences, and a fourth the losses.
types.SmoothL1Loss = {
  fields = { smooth_l1_loss_param = { sigma = 1 } },
  bottoms = { 2, 4 },
  is_loss = true,
  build = function(layer)
    local steepness = layer.smooth_l1_loss_param.sigma ^ 2
    return function(x, target, inside, outside)
      local gap = x:to "f32" - shaped(target, x.shape)
      if inside then gap = gap * shaped(inside, x.shape):detach() end
      local size = gap:abs()
      local losses =
        size:lt(1 / steepness):where(gap * gap * (steepness / 2), size - 0.5 / steepness)
      if outside then losses = losses * shaped(outside, x.shape):detach() end
      return losses:sum() / #x
    end
  end,
}

-- NVCaffe's.
types.L1Loss = {
  bottoms = 2,
  is_loss = true,
  build = function()
    return function(x, target) return (x:to "f32" - shaped(target, x.shape)):abs():sum() / #x end
  end,
}

-- A third bottom weighs each squared difference. Forks differ on weights of any other size.
types.WeightedEuclideanLoss = {
  bottoms = 3,
  is_loss = true,
  build = function(_, shape, _, weights_shape)
    if shapes.count(weights_shape) ~= shapes.count(shape) then
      local problem = "its third bottom needs a weight for each number of %s, and is %s"
      errors.raise(problem, log.shape(shape), log.shape(weights_shape))
    end
    return function(x, target, weights)
      local gap = x:to "f32" - shaped(target, x.shape)
      return (gap * gap * shaped(weights, x.shape):detach()):sum() / (2 * #x)
    end
  end,
}

-- DRML's. A target above 0 means yes, one below 0 means no, and 0 is left out. As in the fork, the
-- gradient takes no notice of a loss_weight, unless that is 0.
types.MultiSigmoidCrossEntropyLoss = {
  bottoms = 2,
  is_loss = true,
  build = function(layer)
    local weight = layer.loss_weight[1] or 1
    return function(x, target)
      target = shaped(target, x.shape):detach()
      local losses = ops.binary_cross_entropy(x, target:gt(0):to "f32", { reduction = "none" })
      local loss = target:ne(0):where(losses, 0):sum() / #x
      return weight == 0 and loss or with_gradient(loss, loss / weight)
    end
  end,
}

-- The softmax form, in which all classes share one alpha.
types.FocalLoss = {
  fields = {
    focal_loss_param = {
      alpha = 0.25,
      gamma = 2,
      axis = message.integer(),
      type = schema.enum("ORIGIN", { "ORIGIN" }),
      beta = 1, -- only another type would use it
    },
  },
  bottoms = 2,
  is_loss = true,
  build = function(layer, shape)
    local param = layer.focal_loss_param
    local dim = geometry.dim(param.axis and param or layer.softmax_param, shape)
    return function(x, label)
      local scores, labels = scoring.by_class(x:to "f32", label, dim)
      local losses = scoring.softmax_losses(layer, scores, labels)
      losses = with_gradient(losses:clamp(nil, scoring.LARGEST_LOSS), losses)
      local doubt = (-(-losses):expm1()):maximum(1e-10) -- a root's slope at 0 is infinite
      local sum = (doubt ^ param.gamma * losses):sum() * param.alpha
      return scoring.normalized(sum, labels, layer.loss_param, "VALID"),
        layer.top[2] and x:softmax(dim):detach()
    end
  end,
}

-- A centre does not follow the loss's gradient. It moves towards the mean of its class's samples,
-- of which it counts as one itself, whatever the loss_weight.
local CenterLoss = nn.define("CenterLoss", {
  init = function(self, layer, features)
    local param = layer.center_loss_param
    local centres = create.zeros(message.need(param, "num_output"), features)
    self.weight = fill.blob(create.parameter(centres), param.center_filler)
  end,
  forward = function(self, x, labels, loss_weight)
    local centres = self.weight:index_select(1, labels + 1, { checked = false })
    local gap, pull = x - centres:detach(), centres - x:detach()
    local loss = (gap * gap):sum() / (2 * #x)
    if loss_weight == 0 then return loss end
    local peers = labels:unsqueeze(2):eq(labels):to("f32"):sum(2, { keep_dims = true })
    return with_gradient(loss, loss + (pull * pull / (peers + 1)):sum() / (2 * loss_weight))
  end,
})

types.CenterLoss = {
  fields = {
    center_loss_param = {
      num_output = message.count(),
      center_filler = schema.FILLER,
      axis = message.integer(1),
    },
  },
  bottoms = 2,
  is_loss = true,
  build = function(layer, shape)
    local features = shapes.count(shape, geometry.dim(layer.center_loss_param, shape))
    return CenterLoss(layer, features),
      function(module, x, label)
        local labels =
          scoring.checked(layer, shaped(label, { #x }):detach():trunc(), #module.weight)
        return module(x:to("f32"):reshape(#x, features), labels, layer.loss_weight[1] or 1)
      end
  end,
}

-- FaceNet's, of anchors, positives and negatives. Forks differ on other bottoms, so none is taken.
types.TripletLoss = {
  fields = { triplet_loss_param = { margin = 1 } },
  bottoms = 3,
  is_loss = true,
  build = function(layer)
    return function(anchor, positive, negative)
      local function distance(other)
        local gap = (anchor:to "f32" - shaped(other, anchor.shape)):reshape(#anchor, -1)
        return (gap * gap):sum(2)
      end
      local excess = layer.triplet_loss_param.margin + distance(positive) - distance(negative)
      return excess:relu():sum() / (2 * #anchor)
    end
  end,
}

return types
