-- How well predicted masks fit the true ones. Pixels are counted over the whole set, class by
-- class, as scikit-learn's jaccard_score and f1_score would count them.
local core = require "dnnlua.core"
local create = require "dnnlua.ops.create"
local draw = require "dnnlua.task.segment.draw"
local examples = require "dnnlua.task.examples"
local host = require "dnnlua.tensor.host"
local numbers = require "dnnlua.util.numbers"
local rearrange = require "dnnlua.ops.rearrange"

local score = {}

---One image's pixels, by class.
---@class dnn.MaskCounts
---@field shared integer[] those that have the class, and got it
---@field predicted integer[]
---@field truths integer[]
---@field preview dnn.Tensor u8 [2, h, w]: small copies of the true mask and the predicted one

---A class that neither the masks nor the predictions have gets only its name and its pixels.
---@class dnn.MaskClassScore
---@field name string
---@field pixels integer that have it
---@field iou? number
---@field dice? number
---@field precision? number
---@field recall? number

local PREVIEW_SIDE, CLASSES_SHOWN, CURVE_POINTS = 128, 12, 100

---A row has the previews' size, the three counts for each class, and the previews.
---@param scores dnn.Tensor [N, classes, H, W]
---@param target dnn.Tensor [N, H, W], with 0 for void
---@return dnn.Tensor
function score.measure(scores, target)
  local truth, device = target:to "f32", { device = scores.device }
  local found = truth:gt(0):where(scores:argmax(2):to "f32", 0)
  local classes = create.range(1, scores:size(2), device):reshape(-1, 1, 1)
  local has, got = truth:unsqueeze(2):eq(classes), found:unsqueeze(2):eq(classes)
  local function count(is_counted) return is_counted:to("f32"):sum { 3, 4 } end
  local step = -(-math.max(truth:size(2), truth:size(3)) // PREVIEW_SIDE)
  local function small(mask) return mask:slice(2, 1, -1, step):slice(3, 1, -1, step) end
  local size = create.tensor({ { small(truth):size(2), small(truth):size(3) } }, device)
  return rearrange.cat({
    size:expand(#truth, 2),
    count(has * got),
    count(got),
    count(has),
    small(truth):flatten(2),
    small(found):flatten(2),
  }, 2)
end

---@param row dnn.Tensor
---@return dnn.MaskCounts
function score.condense(row)
  local size = host.numbers(row:slice(1, 1, 2):to "i32")
  local classes = (#row - 2 - 2 * size[1] * size[2]) // 3
  local counts = host.numbers(row:slice(1, 3, 2 + 3 * classes):to "i32")
  local function part(i) return table.move(counts, (i - 1) * classes + 1, i * classes, 1, {}) end
  local preview = row:slice(1, 3 + 3 * classes):to("u8"):reshape(2, size[1], size[2])
  return { shared = part(1), predicted = part(2), truths = part(3), preview = preview }
end

---@param images dnn.MaskCounts[]
---@param names? string[]
---@return table figures
local function figures_of(images, names)
  local classes, iou, dice, scored, right, all = {}, 0, 0, 0, 0, 0
  for i in ipairs(images[1].truths) do
    local shared, predicted, truths = 0, 0, 0
    for _, image in ipairs(images) do
      shared, predicted, truths =
        shared + image.shared[i], predicted + image.predicted[i], truths + image.truths[i]
    end
    local class = { name = names and names[i] or tostring(i), pixels = truths }
    if predicted + truths > 0 then
      class.iou, class.dice =
        shared / (predicted + truths - shared), 2 * shared / (predicted + truths)
      class.precision, class.recall = shared / math.max(predicted, 1), shared / math.max(truths, 1)
      iou, dice, scored = iou + class.iou, dice + class.dice, scored + 1
    end
    classes[i], right, all = class, right + shared, all + truths
  end
  scored = math.max(scored, 1)
  return {
    mean_iou = iou / scored,
    dice = dice / scored,
    pixel_accuracy = right / math.max(all, 1),
    classes = classes,
  }
end

---@param figures table of one image
---@return string
local function describe(figures)
  local worst = { iou = math.huge }
  for _, class in ipairs(figures.classes) do
    if class.iou and class.iou < worst.iou then worst = class end
  end
  return ('mean IoU %.2f, and %.2f for "%s"'):format(figures.mean_iou, worst.iou, worst.name)
end

---@param ious number[] each image's
---@return table
local function spread_curve(ious)
  local order, line = numbers.ranking(ious), { name = "images", x = {}, y = {} }
  local points = math.min(#order, CURVE_POINTS)
  for i = 1, points do
    local rank = i * #order // points
    line.x[i], line.y[i] = rank / #order, ious[order[rank]]
  end
  return {
    name = "Each image's mean IoU",
    x_label = "share of the images, the best first",
    y_label = "mean IoU",
    lines = { line },
  }
end

---@param images dnn.MaskCounts[]
---@param context dnn.TaskContext
---@return table
function score.of(images, context)
  local figures, each, ious, badness = figures_of(images, context.classes), {}, {}, {}
  if context.mistakes == 0 then return figures end
  for i, image in ipairs(images) do
    each[i] = figures_of({ image }, context.classes)
    ious[i] = each[i].mean_iou
    local is_void = math.max(table.unpack(image.truths)) == 0
    badness[i] = is_void and 0 or 1 - ious[i]
  end
  figures.curves = { spread_curve(ious) }
  figures.worst = examples.worst(
    core.from_numbers("f32", { #badness }, badness),
    context,
    function(index) return describe(each[index]) end
  )
  for _, example in ipairs(figures.worst) do
    local masks = images[example.index].preview
    examples.illustrate(
      example,
      function(pixels)
        return draw.overlay(pixels, masks[1], context.classes),
          draw.overlay(pixels, masks[2], context.classes)
      end
    )
  end
  return figures
end

---@param image dnn.MaskCounts
---@param context dnn.TaskContext
---@return table[] cells
function score.tabulate(image, context)
  local figures = figures_of({ image }, context.classes)
  local cells = { { "mean_iou", figures.mean_iou }, { "dice", figures.dice } }
  for _, class in ipairs(figures.classes) do
    table.insert(cells, { "iou " .. class.name, class.iou or "" })
  end
  return cells
end

---@param figures table
---@return string
function score.summarise(figures)
  local first = "mean IoU %.4f and Dice %.4f, on %s held-out images; from the hardest class on:"
  local lines = { first:format(figures.mean_iou, figures.dice, numbers.commas(figures.samples)) }
  local hardness = {}
  for i, class in ipairs(figures.classes) do
    hardness[i] = -(class.iou or math.huge)
  end
  for rank, i in ipairs(numbers.ranking(hardness)) do
    local class = figures.classes[i]
    if rank > CLASSES_SHOWN or not class.iou then break end
    lines[rank + 1] = ("  %s: IoU %.3f, Dice %.3f"):format(class.name, class.iou, class.dice)
  end
  return table.concat(lines, "\n")
end

return score
