-- Caffe's own losses.
local blobs = require "dnnlua.interop.caffe.blobs"
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local geometry = require "dnnlua.interop.caffe.layers.geometry"
local message = require "dnnlua.util.protobuf.message"
local ops = require "dnnlua.ops"
local paths = require "dnnlua.interop.caffe.read.paths"
local schema = require "dnnlua.interop.caffe.schema"
local scoring = require "dnnlua.interop.caffe.layers.scoring"
local shapes = require "dnnlua.graph.shape"

local by_class, classes_of, counted = scoring.by_class, scoring.classes_of, scoring.counted
local normalized, shaped, with_gradient = scoring.normalized, scoring.shaped, scoring.with_gradient

---@type table<string, dnn.caffe.LayerType>
local types = {}

local LOSS = {
  ignore_label = message.integer(),
  normalization = schema.enum(nil, { "FULL", "VALID", "BATCH_SIZE", "NONE" }),
  normalize = message.flag(),
  label_smoothing = 0,
  weight_by_label_freqs = false, -- with the next, SegNet's
  class_weighting = message.list(message.number()),
}

---What NVCaffe's label smoothing adds to the gradient. It leaves the loss's value alone.
---@param scores dnn.Tensor
---@param labels dnn.Tensor
---@param param dnn.proto.Message
---@return dnn.Tensor
local function smoothing(scores, labels, param)
  local shares = classes_of(scores):eq(labels):to "f32" - 1 / (scores:size(2) - 1)
  return (scores * shares * counted(labels, param.ignore_label)):sum() * param.label_smoothing
end

---@param scores dnn.Tensor
---@param labels dnn.Tensor
---@param param dnn.proto.Message
---@return dnn.Tensor weights of the labels' classes
local function class_weights(scores, labels, param)
  local classes = classes_of(scores)
  if #param.class_weighting ~= scores:size(2) then
    message.reject(
      param,
      "class_weighting",
      "give one class_weighting for each of %d classes",
      scores:size(2)
    )
  end
  local weights =
    create.tensor(param.class_weighting, { device = scores.device }):reshape(classes.shape)
  return classes:eq(labels):where(weights, 0):sum(2, { keep_dims = true })
end

types.SoftmaxWithLoss = {
  fields = { loss_param = LOSS },
  bottoms = 2,
  is_loss = true,
  build = function(layer, shape)
    local param, dim = layer.loss_param, geometry.dim(layer.softmax_param, shape)
    return function(x, label)
      local scores, labels = by_class(x, label, dim)
      local losses = scoring.softmax_losses(layer, scores, labels)
      local capped = losses:clamp(nil, scoring.LARGEST_LOSS)
      if param.weight_by_label_freqs then
        local weights = class_weights(scores, labels, param)
        losses, capped = losses * weights, capped * weights
      end
      local slope = losses:sum()
      if param.label_smoothing > 0 then slope = slope + smoothing(scores, labels, param) end
      local sum = with_gradient(capped:sum(), slope)
      return normalized(sum, labels, param, "VALID"), layer.top[2] and x:softmax(dim):detach()
    end
  end,
}

types.InfogainLoss = {
  fields = { infogain_loss_param = { source = message.text(), axis = message.integer(1) } },
  bottoms = { 2, 3 },
  is_loss = true,
  build = function(layer, shape, _, given)
    local own, param = layer.infogain_loss_param, layer.loss_param
    local dim = geometry.dim(own, shape)
    local classes, numbers = shape[dim], {} -- a tensor would be tied to one device
    if not given then
      local path = paths.find(own, "source")
      numbers = blobs.decode(blobs.read_file(path), path):flatten():totable() --[[@as number[] ]]
    end
    if (given and shapes.count(given) or #numbers) ~= classes * classes then
      errors.raise("its matrix must be %dx%d, as there are so many classes", classes, classes)
    end
    return function(x, label, matrix)
      local scores, labels = by_class(x:to "f32", label, dim)
      local rows = scoring.checked(layer, labels, classes, param.ignore_label):flatten() + 1
      matrix = matrix or create.tensor(numbers, { device = x.device })
      matrix = matrix:detach():to("f32"):reshape(classes, classes)
      local gains = matrix:index_select(1, rows, { checked = false }):reshape(#scores, -1, classes)
      gains = gains:transpose(2, 3):reshape(scores.shape) * counted(labels, param.ignore_label)
      local logs = scores:log_softmax(2)
      local sum = with_gradient(logs:maximum(math.log(1e-20)), logs):mul(gains):sum():neg()
      return normalized(sum, labels, param, "VALID"), layer.top[2] and x:softmax(dim):detach()
    end
  end,
}

types.MultinomialLogisticLoss = {
  bottoms = 2,
  is_loss = true,
  build = function(layer)
    return function(x, label)
      local chances, labels = by_class(x:flatten(2), label, 2)
      labels = scoring.checked(layer, labels, chances:size(2))
      local chance = classes_of(chances):eq(labels):where(chances, 0):sum(2)
      return -with_gradient(chance:maximum(1e-20), chance):log():mean()
    end
  end,
}

---HED's weights: in each image, the edges count by the share of the rest, and the rest by theirs.
---@param target dnn.Tensor
---@return dnn.Tensor
local function balance(target)
  local edges, rest =
    target:eq(1):to("f32"):reshape(#target, -1), target:eq(0):to("f32"):reshape(#target, -1)
  local edge_count, rest_count =
    edges:sum(2, { keep_dims = true }), rest:sum(2, { keep_dims = true })
  local weights = (edges * rest_count + rest * edge_count) / (edge_count + rest_count):maximum(1)
  return weights:reshape(target.shape)
end

types.SigmoidCrossEntropyLoss = {
  bottoms = 2,
  is_loss = true,
  build = function(layer)
    local param = layer.loss_param
    return function(x, target)
      target = shaped(target, x.shape):detach()
      local losses = ops.binary_cross_entropy(x, target, { reduction = "none" })
      if layer.balances_classes then losses = losses * balance(target) end
      local sum = (losses * counted(target, param.ignore_label)):sum()
      return normalized(sum, target, param, "BATCH_SIZE")
    end
  end,
}

types.EuclideanLoss = {
  bottoms = 2,
  is_loss = true,
  build = function()
    return function(a, b) return ops.mse(a, shaped(b, a.shape), { reduction = "sum" }) / (2 * #a) end
  end,
}

types.HingeLoss = {
  fields = { hinge_loss_param = { norm = schema.enum("L1", { "L1", "L2" }, 1) } },
  bottoms = 2,
  is_loss = true,
  build = function(layer)
    return function(x, label)
      local scores, labels = by_class(x:to("f32"):reshape(#x, -1), label, 2)
      local misses = (1 + classes_of(scores):eq(labels):where(-scores, scores)):relu()
      return (layer.hinge_loss_param.norm == "L2" and misses * misses or misses):sum() / #x
    end
  end,
}

types.ContrastiveLoss = {
  fields = { contrastive_loss_param = { margin = 1, legacy_version = false } },
  bottoms = 3,
  is_loss = true,
  build = function(layer)
    local param = layer.contrastive_loss_param
    return function(a, b, similar)
      local gap = (a - shaped(b, a.shape)):reshape(#a, -1)
      local squared = (gap * gap):sum(2)
      local apart = (param.margin - squared):relu()
      if not param.legacy_version then
        -- Caffe's gradient divides by the distance plus 1e-4, so it is finite for equal pairs.
        local distance = squared:detach():sqrt()
        local short = (param.margin - distance):relu()
        apart = with_gradient(short * short, -squared * short / (distance + 1e-4))
      end
      return shaped(similar, { #a }):abs():ge(1):where(squared, apart):sum() / (2 * #a)
    end
  end,
}

return types
