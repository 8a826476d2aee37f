-- A detector's score in a test: COCO's figures, what a user would see at the usual threshold, and
-- the images in which it does worst.
local coco = require "dnnlua.task.detect.coco_score"
local core = require "dnnlua.core"
local detect = require "dnnlua.task.detect.detect"
local draw = require "dnnlua.task.detect.draw"
local examples = require "dnnlua.task.examples"
local numbers = require "dnnlua.util.numbers"
local options = require "dnnlua.util.options"

local score = {}

local THRESHOLD = detect.OPTIONS.threshold[2]
local CLASSES_SHOWN = 8

---@param image dnn.MatchedImage
---@return { truths: integer, right: integer, wrong: integer } counts at an overlap of 0.5
local function count(image)
  local counts = { truths = 0, right = 0, wrong = 0 }
  for _, truth in ipairs(image.truths) do
    if truth.class > 0 then counts.truths = counts.truths + 1 end
  end
  for _, box in ipairs(image.found) do
    if box.score <= THRESHOLD then break end
    local verdict = box.hits & 1 == 1 and "right" or "wrong"
    if box.spared & 1 == 0 then counts[verdict] = counts[verdict] + 1 end
  end
  return counts
end

---@param classes dnn.BoxClassScore[]
---@return integer[] labels of the few with the lowest precision
local function hardest(classes)
  local hardness, labels = {}, {}
  for i, class in ipairs(classes) do
    hardness[i] = -(class.ap50 or math.huge)
  end
  for rank, label in ipairs(numbers.ranking(hardness)) do
    if rank <= CLASSES_SHOWN and classes[label].ap50 then labels[rank] = label end
  end
  return labels
end

---@param classes dnn.BoxClassScore[]
---@param curves table<integer, number[]>
---@return table
local function precision_chart(classes, curves)
  local lines = {}
  for i, label in ipairs(hardest(classes)) do
    lines[i] = { name = classes[label].name, x = {}, y = curves[label] }
    for step in ipairs(curves[label]) do
      lines[i].x[step] = (step - 1) / (#curves[label] - 1)
    end
  end
  return {
    name = "Precision and recall at an IoU of 0.5",
    x_label = "recall",
    y_label = "precision",
    lines = lines,
  }
end

---@param image dnn.MatchedImage
---@return fun(pixels: dnn.Tensor): dnn.Tensor, dnn.Tensor
local function illustrator(image)
  local function frames(boxes)
    local shown = {}
    for _, box in ipairs(boxes) do
      local is_shown = box.class > 0 and (box.score or 1) > THRESHOLD
      if is_shown then table.insert(shown, options.merge(box, { name = "" })) end
    end
    return shown
  end
  return function(pixels)
    return draw(pixels, frames(image.truths)), draw(pixels, frames(image.found))
  end
end

---@param images dnn.MatchedImage[]
---@param context dnn.TaskContext
---@return table
function score.of(images, context)
  local figures, curves = coco.score(images, assert(context.classes))
  local each, badness, truths, right, wrong = {}, {}, 0, 0, 0
  for i, image in ipairs(images) do
    local counts = count(image)
    truths, right, wrong = truths + counts.truths, right + counts.right, wrong + counts.wrong
    each[i], badness[i] = counts, counts.truths - counts.right + counts.wrong
  end
  figures.precision, figures.recall =
    right / math.max(right + wrong, 1), right / math.max(truths, 1)
  if context.mistakes == 0 then return figures end
  figures.curves = { precision_chart(figures.classes, curves) }
  figures.worst = examples.worst(
    core.from_numbers("f32", { #badness }, badness),
    context,
    function(index)
      local counts = each[index]
      return ("%d of %d missed, %d false"):format(
        counts.truths - counts.right,
        counts.truths,
        counts.wrong
      )
    end
  )
  for _, example in ipairs(figures.worst) do
    examples.illustrate(example, illustrator(images[example.index]))
  end
  return figures
end

---@param image dnn.MatchedImage
---@return table[] cells
function score.tabulate(image)
  local counts = count(image)
  return {
    { "boxes", counts.truths },
    { "found", counts.right },
    { "missed", counts.truths - counts.right },
    { "false", counts.wrong },
  }
end

---@param figures table
---@return string
function score.summarise(figures)
  local lines = {
    ("mAP@0.5 %.4f and mAP@0.5:0.95 %.4f, on %s held-out images"):format(
      figures.map50,
      figures.map,
      numbers.commas(figures.samples)
    ),
    ("from a score of %g, precision is %.3f and recall %.3f; from the hardest class on:"):format(
      THRESHOLD,
      figures.precision,
      figures.recall
    ),
  }
  for _, label in ipairs(hardest(figures.classes)) do
    local class = figures.classes[label]
    table.insert(
      lines,
      ("  %s: AP@0.5 %.3f with %d boxes"):format(class.name, class.ap50, class.truths)
    )
  end
  return table.concat(lines, "\n")
end

return score
