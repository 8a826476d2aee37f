-- Layers that score a net, and that no gradient flows through.
local geometry = require "dnnlua.interop.caffe.layers.geometry"
local message = require "dnnlua.util.protobuf.message"
local rearrange = require "dnnlua.ops.rearrange"
local scoring = require "dnnlua.interop.caffe.layers.scoring"
local shapes = require "dnnlua.graph.shape"

local by_class, classes_of, counted = scoring.by_class, scoring.classes_of, scoring.counted

---@type table<string, dnn.caffe.LayerType>
local types = {}

local KEEP = { keep_dims = true }

types.Accuracy = {
  fields = {
    accuracy_param = {
      top_k = message.count(1),
      axis = message.integer(1),
      ignore_label = message.integer(),
    },
  },
  bottoms = 2,
  build = function(layer, shape)
    local param = layer.accuracy_param
    local dim = geometry.dim(param, shape)
    if param.top_k > shape[dim] then
      local problem = "top_k is %d, but there are %d classes"
      message.reject(param, "top_k", problem, param.top_k, shape[dim])
    end
    return function(x, label)
      local scores, labels = by_class(x:detach():to "f32", label, dim)
      local classes, counts = classes_of(scores), counted(labels, param.ignore_label)
      local is_label = classes:eq(labels):to "f32"
      local own = is_label:where(scores, -math.huge):max(2, KEEP)
      -- In a tie the higher class wins, and NaN beats everything. The label is not compared with
      -- itself, since a fused kernel may hold its score more exactly than `own` does.
      local is_behind = classes:gt(labels):where(scores:lt(own), scores:le(own))
      local ahead = is_behind:where(0, 1 - is_label):sum(2, KEEP)
      local right = ahead:lt(param.top_k):to "f32" * counts
      local accuracy = right:sum() / counts:sum():maximum(1)
      if not layer.top[2] then return accuracy end
      local others = { 1, table.unpack(shapes.dims(3, scores:dim())) }
      return accuracy, (is_label * right):sum(others) / (is_label * counts):sum(others):maximum(1)
    end
  end,
}

-- DeepLab's. It gives a batch's accuracy, mean recall and mean IoU, in which an absent class has 1.
types.SegAccuracy = {
  fields = {
    seg_accuracy_param = {
      ignore_label = message.list(message.integer()),
      reset = true,
      metric = message.choice(nil, { "PixelAccuracy", "ClassAccuracy", "PixelIOU" }),
    },
  },
  bottoms = 2,
  build = function(layer)
    local param = layer.seg_accuracy_param
    if not param.reset then message.reject(param, "reset", "only reset: true is supported") end
    return function(x, label)
      local scores, labels = by_class(x:detach():to "f32", label, 2)
      local classes, counts = classes_of(scores), counted(labels)
      for _, ignored in ipairs(param.ignore_label) do
        counts = counts * counted(labels, ignored)
      end
      local best = scores:eq(scores:max(2, KEEP)):where(classes, -1):max(2, KEEP)
      local is_label, is_best = classes:eq(labels) * counts, classes:eq(best) * counts
      local others = { 1, table.unpack(shapes.dims(3, scores:dim())) }
      local right, wanted = (is_label * is_best):sum(others), is_label:sum(others)
      local union = wanted + is_best:sum(others) - right
      local figures = {
        right:sum() / wanted:sum():maximum(1),
        (right / wanted:maximum(1)):sum() / wanted:gt(0):to("f32"):sum():maximum(1),
        union:eq(0):where(1, right / union:maximum(1)):mean(),
      }
      return rearrange.stack(figures, 1):reshape(1, 1, 1, 3)
    end
  end,
}

return types
