-- What losses and accuracies share. Labels count from 0, as the data's files have them.
local checks = require "dnnlua.tensor.checks"
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local ops = require "dnnlua.ops"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

local scoring = {}

-- Caffe keeps a probability above the smallest normal float.
scoring.LARGEST_LOSS = 126 * math.log(2)

---@param x dnn.Tensor
---@param shape dnn.Shape
---@return dnn.Tensor x in that shape, as f32
function scoring.shaped(x, shape)
  if x:numel() ~= shapes.count(shape) then
    local problem = "needs %d numbers in its second bottom and got %s"
    errors.reject("a loss", problem, shapes.count(shape), log.shape(x.shape))
  end
  return x:to("f32"):reshape(shape)
end

---Puts the classes in dimension 2, and gives the labels the same shape but for one class.
---Caffe cuts off their fractions.
---@param x dnn.Tensor
---@param labels dnn.Tensor
---@param dim integer of the classes
---@return dnn.Tensor scores, dnn.Tensor labels
function scoring.by_class(x, labels, dim)
  local shape = x.shape
  if dim ~= 2 then x = x:reshape(shapes.count(shape, 1, dim - 1), shape[dim], -1) end
  return x, scoring.shaped(labels, shapes.with(x.shape, 2, 1)):detach():trunc()
end

---Each score's class, shaped to broadcast.
---@param scores dnn.Tensor
---@return dnn.Tensor
function scoring.classes_of(scores)
  local shape = shapes.with(shapes.filled(scores:dim(), 1), 2, -1)
  return create.range(0, scores:size(2) - 1, 1, { device = scores.device }):reshape(shape)
end

---1 where a label counts, and 0 where it is ignored.
---@param labels dnn.Tensor
---@param ignored? integer
---@return dnn.Tensor
function scoring.counted(labels, ignored)
  if ignored then return labels:trunc():ne(ignored):to "f32" end
  return create.ones(labels.shape, { device = labels.device })
end

---@param sum dnn.Tensor
---@param labels dnn.Tensor
---@param param dnn.proto.Message
---@param default string
---@return dnn.Tensor
function scoring.normalized(sum, labels, param, default)
  local old = param.normalize ~= nil and (param.normalize and "VALID" or "BATCH_SIZE")
  local mode = param.normalization or old or default
  if mode == "VALID" and param.ignore_label then
    return sum / scoring.counted(labels, param.ignore_label):sum():maximum(1)
  end
  return sum / (mode == "NONE" and 1 or mode == "BATCH_SIZE" and #labels or labels:numel())
end

---The numbers of `value` with the gradient of `slope`.
---@param value dnn.Tensor
---@param slope dnn.Tensor
---@return dnn.Tensor
function scoring.with_gradient(value, slope) return value:detach() + (slope - slope:detach()) end

---Refuses a label that is no class, in the terms of the job's own files.
---@param layer dnn.proto.Message
---@param labels dnn.Tensor whole ones
---@param classes integer
---@param ignored? integer
---@return dnn.Tensor labels that are all classes
function scoring.checked(layer, labels, classes, ignored)
  local valid = labels:isnan():where(0, labels:clamp(0, classes - 1))
  local is_faulty = ignored and valid:ne(labels) & labels:ne(ignored) or valid:ne(labels)
  checks.reject(state.value(labels), state.value(is_faulty), function(label)
    local record = layer.find_record and layer.find_record(label)
    local problem = '%s: layer "%s": %slabel %d, but there are %d classes (labels 0 to %d)'
    local where = record and record .. ": " or ""
    return problem:format(message.place(layer), layer.name, where, label, classes, classes - 1)
  end)
  return valid
end

---Minus the log of each label's probability, or 0 if it is ignored.
---@param layer dnn.proto.Message
---@param scores dnn.Tensor
---@param labels dnn.Tensor
---@return dnn.Tensor losses in the labels' shape
function scoring.softmax_losses(layer, scores, labels)
  local ignored = layer.loss_param.ignore_label
  local valid = scoring.checked(layer, labels, scores:size(2), ignored)
  if ignored then valid = labels:eq(ignored):where(labels, valid) end
  local settings = { zero_based = true, ignore = ignored, reduction = "none" }
  return ops.cross_entropy(scores, valid:squeeze(2), settings):reshape(labels.shape)
end

return scoring
