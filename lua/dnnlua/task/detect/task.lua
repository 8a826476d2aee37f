-- The task of finding boxes, with YOLO heads.
local create = require "dnnlua.ops.create"
local detect = require "dnnlua.task.detect.detect"
local in_files = require "dnnlua.task.detect.predict"
local loss = require "dnnlua.task.detect.loss"
local precision = require "dnnlua.task.detect.average_precision"
local rearrange = require "dnnlua.ops.rearrange"
local registry = require "dnnlua.task.registry"
local state = require "dnnlua.tensor.state"
local yolo = require "dnnlua.task.detect.yolo"

local SCORING = { iou = 0.5, points = 0, threshold = detect.OPTIONS.threshold[2] }

-- An untrained net finds something everywhere, and a test keeps every image's finds until it ends.
local MOST_DETECTIONS = 1000

---@param output any
---@param context dnn.TaskContext
---@return dnn.Tensor scored [N, boxes, 4 + classes]
local function predict(output, context)
  return detect.score_boxes(context.net, state.is_tensor(output) and { output } or output)
end

---An image's row holds the number of places for its true boxes, those boxes, and its scored ones.
---@param output any
---@param truths dnn.Tensor
---@param context dnn.TaskContext
---@return dnn.Tensor?
local function measure(output, truths, context)
  if not yolo.has_heads(context.net) then return nil end -- the user's loss is for another kind
  local scored = predict(output, context):to "f32"
  local width = scored:size(3)
  local places = create.full({ #truths, 1, width }, truths:size(2), { device = scored.device })
  return rearrange.cat({ places, truths:pad(3, 0, width - truths:size(3)), scored }, 2)
end

---@param row dnn.Tensor
---@param context dnn.TaskContext
---@return { found: dnn.Detection[], truths: dnn.Box[] }
local function condense(row, context)
  local last = math.floor(row[{ 1, 1 }]:item()) + 1
  local settings = { threshold = precision.LEAST_SCORE, nms = detect.OPTIONS.nms[2] }
  local found = detect.read(context.net, row:slice(1, last + 1), settings)
  return {
    found = table.move(found, 1, math.min(#found, MOST_DETECTIONS), 1, {}),
    truths = precision.truths_of(row:slice(1, 2, last):slice(2, 1, 5):totable()),
  }
end

---@param images { found: dnn.Detection[], truths: dnn.Box[] }[]
---@param context dnn.TaskContext
---@return dnn.DetectionScore
local function score(images, context)
  local tally = precision.tally(assert(context.classes), SCORING)
  for _, image in ipairs(images) do
    tally:add(image.found, image.truths)
  end
  return tally:score()
end

---@param figures table
---@return string
local function summarise(figures)
  local text = "mAP@0.5 %.4f; from a score of %g, precision %.3f and recall %.3f"
  return text:format(figures.map, SCORING.threshold, figures.precision, figures.recall)
end

return registry.build_in("detect", {
  targets = "boxes",
  loss = function(output, truths, context)
    return loss.of(context.net, context.classes)(output, truths)
  end,
  measure = measure,
  condense = condense,
  score = score,
  metric = "map",
  summary = summarise,
  predict = predict,
  predict_file = in_files.file,
  predict_options = "threshold",
  pictures = { ".jpg" },
  draw = in_files.draw,
})
