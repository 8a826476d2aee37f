-- The deltas of YOLOv2's head, which Darknet calls [region]. They are minus the gradient of squared
-- errors, and of a cross-entropy for the classes. Of truths that share a prediction, the last wins.
local boxes = require "dnnlua.data.transform.boxes"
local claims = require "dnnlua.task.detect.claims"
local iou = require "dnnlua.task.detect.iou"
local rearrange = require "dnnlua.ops.rearrange"
local yolo = require "dnnlua.task.detect.yolo"

local KEEP = { keep_dims = true }

-- Until the net has seen so many images, unclaimed boxes are drawn gently to their anchors.
local WARM_UP_IMAGES, WARM_UP_WEIGHT = 12800, 0.01

---@param sigmoid dnn.Tensor
---@return dnn.Tensor
local function slope(sigmoid) return sigmoid * (1 - sigmoid) end

---Each truth claims the prediction of its cell whose size, or whose anchor, fits it best.
---@param head dnn.YoloOptions
---@param grid dnn.YoloGrid
---@param box dnn.TensorBox the predictions
---@param truths dnn.Boxes
---@return dnn.Tensor places
local function claim(head, grid, box, truths)
  local truth, sizes, fits = claims.box_of(truths), rearrange.cat({ box.w, box.h }, 3), {}
  local before = claims.before_cell(head, grid, truth)
  for slot = 1, #head.mask do
    local size = head.region.bias_match and grid.cells[slot]:slice(1, 3, 4)
      or claims.pick(sizes, before + slot)
    fits[slot] = claims.fit(truth, boxes.columns(size))
  end
  local best = rearrange.cat(fits, 3):argmax(3, KEEP)
  return truths:slice(3, 1, 1):gt(0):where(before + best, 0)
end

---@param head dnn.YoloOptions
---@param output dnn.Tensor of the Yolo layer
---@param truths dnn.Boxes
---@param seen? dnn.Tensor the images that the net has been trained on; without it, no warm-up
---@return dnn.Tensor deltas in the form of `yolo.predictions`
---@return dnn.Tensor cost
return function(head, output, truths, seen)
  local region = head.region --[[@as dnn.YoloRegion]]
  local grid, rows = yolo.grid(head, output), yolo.rows(head, output:detach())
  local box = yolo.decode(head, grid, rows, grid.cells)
  local matches = claims.matches(rows, claim(head, grid, box, truths))
  local is_claimed, claimant = matches:max(3, KEEP), claims.last(truths, matches)
  local truth = claims.box_of(claimant)

  local parts = claims.misses(head, grid, truth, rows, grid.cells)
  local warm_up = seen and seen:lt(WARM_UP_IMAGES):to "f32" * WARM_UP_WEIGHT or 0
  for i, miss in ipairs(parts) do
    local own, is_centre = rows:slice(3, i, i), i <= 2
    local delta =
      is_claimed:where(region.coord_scale * miss, warm_up * (is_centre and 0.5 - own or -own))
    parts[i] = is_centre and delta * slope(own) or delta
  end

  local objectness = rows:slice(3, yolo.FIELDS, yolo.FIELDS)
  local is_ignored = claims.best_overlap(head, grid, rows, truths):gt(head.ignore_thresh)
  local present = region.object_scale * ((region.rescore and iou.iou(box, truth) or 1) - objectness)
  local absent = is_ignored:where(0, -region.noobject_scale * objectness)
  parts[5] = is_claimed:where(present, absent) * slope(objectness)

  local scores = rows:slice(3, yolo.FIELDS + 1)
  local is_right = claimant:slice(3, 1, 1):eq(claims.counting(head.classes, rows.device))
  local classes = region.class_scale * (is_right:to "f32" - scores)
  if head.focal_loss then classes = classes * claims.focus(scores, is_right) end
  parts[6] = is_claimed:where(classes, 0)

  local deltas = rearrange.cat(parts, 3)
  return deltas, (deltas * deltas):sum()
end
