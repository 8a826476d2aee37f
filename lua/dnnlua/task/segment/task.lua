-- The task of giving each pixel a class. A target of 0 marks a void pixel, which does not count.
local UNet = require "dnnlua.task.segment.unet"
local create = require "dnnlua.ops.create"
local decoder = require "dnnlua.task.dense.decoder"
local errors = require "dnnlua.util.errors"
local in_files = require "dnnlua.task.segment.predict"
local mask_sets = require "dnnlua.data.read.mask_sets"
local outputs = require "dnnlua.task.classify.outputs"
local recipe = require "dnnlua.task.dense.recipe"
local registry = require "dnnlua.task.registry"
local score = require "dnnlua.task.segment.score"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

local LARGEST_SIDE = 512

---@param output any
---@param target dnn.Tensor
---@param context dnn.TaskContext
---@return dnn.Tensor scores f32, at the target's size
local function scores_for(output, target, context)
  local scores, classes = state.is_tensor(output) and output or output[1], context.classes
  if scores:dim() ~= 4 or target:dim() ~= 3 or classes and scores:size(2) ~= #classes then
    local message = "segment expects scores [N, %s, H, W] and labels [N, H, W], and got %s and %s"
    errors.raise(
      message,
      classes and #classes or "classes",
      shapes.format(scores.shape),
      shapes.format(target.shape)
    )
  end
  local fits = scores:size(3) == target:size(2) and scores:size(4) == target:size(3)
  return (fits and scores or decoder.resized(scores, target)):to "f32"
end

---Cross-entropy, plus one less the soft Dice score, which makes a small class matter as much as a
---large one. Both are means over the images, so a test's loss does not depend on its batches.
---@param output any
---@param target dnn.Tensor
---@param context dnn.TaskContext
---@return dnn.Tensor
local function loss(output, target, context)
  local log_p, labels =
    scores_for(output, target, context):log_softmax(2), target:unsqueeze(2):to "f32"
  local classes = create.range(1, log_p:size(2), { device = log_p.device }):reshape(-1, 1, 1)
  local wanted, p = labels:eq(classes):to "f32", labels:gt(0):where(log_p:exp(), 0)
  local truths = wanted:sum { 3, 4 }
  local entropy = -(wanted * log_p):sum({ 3, 4 }):sum(2) / truths:sum(2):maximum(1)
  local misses = 1 - 2 * (p * wanted):sum { 3, 4 } / (p:sum { 3, 4 } + truths):maximum(1)
  local is_present = truths:gt(0):to "f32"
  return (entropy + (misses * is_present):sum(2) / is_present:sum(2):maximum(1)):mean()
end

---@param net dnn.Model
---@param set dnn.Dataset
---@param train dnn.Dataset
---@return dnn.Model
---@return string[] new the paths of the layers that are new
local function build(net, set, train)
  local classes, new = assert(set.classes), { "decoder", "head" }
  if net.task ~= "segment" then
    net = UNet(net, set.shape, #classes)
  else
    if table.concat(net.classes or {}, "\0") ~= table.concat(classes, "\0") then
      net:replace_head(#classes)
    end
    new = { outputs.head(net) }
  end
  net.mask_values = mask_sets.values_of(assert(train.classes))
  return net, new
end

return registry.build_in("segment", {
  targets = "mask",
  loss = loss,
  measure = function(output, target, context)
    return score.measure(scores_for(output, target, context), target)
  end,
  condense = score.condense,
  score = score.of,
  tabulate = score.tabulate,
  metric = "mean_iou",
  metrics = { dice = "higher", pixel_accuracy = "higher" },
  shares = { "mean_iou", "dice", "pixel_accuracy" },
  summary = score.summarise,
  build = build,
  default_model = "timm/resnet18.a1_in1k",
  recipe = function(train, net) return recipe.defaults(train, LARGEST_SIDE, net.task == "segment") end,
  augment = recipe.augment,
  predict = function(output) return output:to("f32"):softmax(2) end,
  exports_prediction = true,
  predict_file = in_files.file,
  predict_options = "tta window",
  pictures = { ".png", "-overlay.jpg" },
  draw = in_files.draw,
})
