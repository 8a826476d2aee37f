-- What a cfg trains for. Each loss has Darknet's gradient, and as its value the figure that Darknet
-- prints.
local detection_loss = require "dnnlua.task.detect.loss"
local effects = require "dnnlua.data.transform.effects"
local errors = require "dnnlua.util.errors"
local nn = require "dnnlua.nn"

---@param labels dnn.Tensor classes, or the probabilities of mixed images
---@param classes integer
---@param smoothing number the share that the wrong classes divide
---@return dnn.Tensor
local function targets_of(labels, classes, smoothing)
  local shares = labels
  if labels:dim() == 1 then
    local column = labels:unsqueeze(2):to "f32"
    shares = column:eq(effects.places(column, 2, classes) + 1):to "f32"
  end
  return shares * (1 - smoothing) + (1 - shares) * (smoothing / math.max(classes - 1, 1))
end

---A [cost] of `type=smooth` grows only linearly beyond a miss of 1. One of `type=masked` is the
---plain one, since a classifier's targets have no gaps.
---@param misses dnn.Tensor
---@param kind? string
---@return dnn.Tensor
local function squared(misses, kind)
  if kind ~= "smooth" then return misses * misses end
  local near = misses:detach():clamp(-1, 1)
  return near * (2 * misses - near)
end

---A [cost] after a [softmax] adds the same gradient again.
---@param net dnn.darknet.Net
---@return dnn.Loss
local function classification(net)
  local layers, smoothing = net.definition.layers, net.definition.settings.label_smooth_eps
  local cost = layers[#layers].name == "cost" and layers[#layers]
  local last = layers[cost and #layers - 1 or #layers]
  local softmax = last and last.name == "softmax" and last
  if not (softmax or cost) then
    local message = "%s cannot be trained, for it ends in no [softmax], [cost] or [yolo]"
    errors.raise(message, net.definition.path)
  end
  return function(output, labels)
    output = output:flatten(2):to "f32"
    local targets = targets_of(labels, net.class_count, smoothing)
    local misses = (softmax and output:softmax() or output) - targets
    local squares = squared(misses, cost and cost.keys.type or nil):sum() / #labels
    local entropy = softmax and nn.cross_entropy(output, targets)
    local weight = (softmax and 1 or 0) + (cost and cost.keys.scale or 0)
    local pull = weight * (softmax and softmax.keys.temperature * entropy or squares / 2)
    local shown = softmax and cost and (entropy + squares) / 2 or entropy or squares
    return shown:detach() + (pull - pull:detach())
  end
end

---@param net dnn.darknet.Net
---@param seen fun(): dnn.Tensor the images that it has had by the end of this iteration
---@return dnn.Loss
return function(net, seen)
  return net.definition.heads[1] and detection_loss.with_warm_up(net, seen) or classification(net)
end
