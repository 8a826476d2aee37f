-- A detector without anchors, on any backbone. Each cell of a pyramid of grids predicts a box and
-- its classes' scores. Large boxes need the coarse grids: among the many cells that one covers on a
-- fine grid, the scores cannot tell which few have learnt it, and all stay low.
--
-- A true box is learnt by the few cells in it that predict it best already, and their scores learn
-- how well their boxes fit (task-aligned assignment: Feng and others, 2021).
local backbone_of = require "dnnlua.task.dense.backbone"
local boxes = require "dnnlua.data.transform.boxes"
local create = require "dnnlua.ops.create"
local decoder = require "dnnlua.task.dense.decoder"
local errors = require "dnnlua.util.errors"
local nn = require "dnnlua.nn"
local overlap = require "dnnlua.task.detect.iou"
local rearrange = require "dnnlua.ops.rearrange"

local anchor_free = {}

local KEEP = { keep_dims = true }
local WIDTHS = { 64, 64, 128, 128, 256 }
local SMALL_SIDE = 256 -- up to which the finest cells have 4 pixels, and not 8
local COARSEST = 5 -- the level whose cells have 32 pixels
local FIRST_SIZE, MOST_GROWTH = 4, 6 -- a new head's boxes in cells, and the log of their bounds
local FIRST_SCORE = 0.002
local LEARNERS, SCORE_POWER, IOU_POWER = 10, 0.5, 6
local BOX_WEIGHT = 2.5

---@param map dnn.Tensor [N, C, H, W]
---@return dnn.Tensor x [1, 1, 1, W]: the centres of its cells, in shares of the image
---@return dnn.Tensor y [1, 1, H, 1]
local function centres(map)
  local function along(count) return (create.range(1, count, { device = map.device }) - 0.5) / count end
  return along(map:size(4)):reshape(1, 1, 1, -1), along(map:size(3)):reshape(1, 1, -1, 1)
end

---Gives a new layer of scores the odds of a cell without an object, which nearly all are.
---@param net dnn.Model
local function expect_background(net)
  net.head.scores.bias:fill_(math.log(FIRST_SCORE / (1 - FIRST_SCORE)))
end

---@param net dnn.Model
---@param classes integer
function anchor_free.replace_classes(net, classes)
  if net.kind ~= "Detector" then
    errors.raise "this detector has no head that can be given other classes"
  end
  expect_background(net:replace_head(classes) --[[@as dnn.Model]])
end

-- Each grid has its own hidden layers, and all share the last ones.
local Head = {}

---@param widths integer[] of the decoder's maps
---@param more integer the grids to add beyond the coarsest map
---@param classes integer
function Head:init(widths, more, classes)
  local width, last = widths[1], widths[#widths]
  self.halvings, self.box_towers, self.score_towers = {}, {}, {}
  for i = 1, more do
    self.halvings[i] = decoder.unit(last, last, 3, 2)
  end
  for i = 1, #widths + more do
    self.box_towers[i] = decoder.unit(widths[i] or last, width, 3)
    self.score_towers[i] = decoder.unit(widths[i] or last, width, 3)
  end
  self.boxes = nn.Conv2d(width, 4, 1)
  self.scores = nn.Conv2d(width, classes, 1)
  self.boxes.weight:mul_(0.1)
  self.boxes.bias:zero_()
end

---@param ... dnn.Tensor the decoder's maps
---@return dnn.Tensor ... the grids
function Head:forward(...)
  local maps, grids = { ... }, {}
  for _, halve in ipairs(self.halvings) do
    table.insert(maps, halve(maps[#maps]))
  end
  for i, map in ipairs(maps) do
    local raw = self.boxes(self.box_towers[i](map)):to "f32"
    local sizes = raw:slice(2, 3, 4):clamp(-MOST_GROWTH, MOST_GROWTH):exp() * FIRST_SIZE
    local w, h = sizes:slice(2, 1, 1) / raw:size(4), sizes:slice(2, 2, 2) / raw:size(3)
    local x, y = centres(raw)
    x, y = raw:slice(2, 1, 1) * w + x, raw:slice(2, 2, 2) * h + y
    grids[i] = rearrange.cat({ x, y, w, h, self.scores(self.score_towers[i](map)):to "f32" }, 2)
  end
  return table.unpack(grids)
end

local new_head = nn.define("AnchorFreeHead", Head)

---It returns grids [N, 4 + classes, H, W], the finest first. Each cell has a box, in shares of the
---image, and its logits.
---@type fun(net: dnn.Model, shape: dnn.Shape, classes: integer): dnn.Model
anchor_free.Detector = nn.define("Detector", {
  init = function(self, net, shape, classes)
    local finest = shape[2] * shape[3] <= SMALL_SIDE ^ 2 and 2 or 3
    local backbone, taps = backbone_of(net, shape, finest)
    self.backbone = backbone
    self.decoder = decoder.new(taps, shape[1], finest, WIDTHS)
    self.head = new_head(self.decoder.widths, COARSEST - taps[#taps].level, classes)
    self.input_shape, self.class_count, self.task = shape, classes, "detect"
    expect_background(self)
  end,
  forward = function(self, x) return self.head(self.decoder(x, self.backbone(x))) end,
})

---@param grids dnn.Tensor[]
---@return dnn.Tensor rows [N, cells, 4 + classes]
local function rows_of(grids)
  local parts = {}
  for i, grid in ipairs(grids) do
    parts[i] = grid:permute(1, 3, 4, 2):reshape(#grid, -1, grid:size(2))
  end
  return rearrange.cat(parts, 2)
end

---@param grids dnn.Tensor[]
---@return dnn.Tensor scored [N, cells, 4 + classes]: boxes within the image, and probabilities
function anchor_free.score_boxes(grids)
  local rows = rows_of(grids)
  local centre, half = rows:slice(3, 1, 2), rows:slice(3, 3, 4) / 2
  local low, high = (centre - half):clamp(0, 1), (centre + half):clamp(0, 1)
  return rearrange.cat({ (low + high) / 2, high - low, rows:slice(3, 5):sigmoid() }, 3)
end

---@param rows dnn.Tensor whose last dimension has x, y, w and h
---@return dnn.TensorBox
local function box_of(rows)
  local x, y, w, h = boxes.columns(rows)
  return { x = x, y = y, w = w, h = h }
end

---A box that is smaller than the finest cells counts as that large, so that one of them is in it.
---@param grids dnn.Tensor[]
---@param truth dnn.TensorBox each [N, truths, 1]
---@return dnn.Tensor is_inside [N, truths, cells]
local function cells_inside(grids, truth)
  local function within(places, centre, size, count)
    return (places - centre:unsqueeze(4)):abs():le(size:unsqueeze(4):maximum(1.01 / count) / 2)
  end
  local parts, rows, columns = {}, grids[1]:size(3), grids[1]:size(4)
  for i, grid in ipairs(grids) do
    local x, y = centres(grid)
    parts[i] = (within(x, truth.x, truth.w, columns) * within(y, truth.y, truth.h, rows)):flatten(3)
  end
  return rearrange.cat(parts, 3)
end

---@param grids dnn.Tensor[]
---@param rows dnn.Tensor their cells, without a gradient
---@param truths dnn.Boxes
---@return dnn.Tensor assigned [N, cells, 5]: the true box that each cell learns
---@return dnn.Tensor quality [N, cells, 1]: the score that it learns for that box, or 0
local function assign(grids, rows, truths)
  local count, cells = #rows, rows:size(2)
  local planes, class = rows:transpose(2, 3), truths:slice(3, 1, 1)
  local truth = box_of(truths:slice(3, 2, 5))
  local found = {
    x = planes:slice(2, 1, 1),
    y = planes:slice(2, 2, 2),
    w = planes:slice(2, 3, 3),
    h = planes:slice(2, 4, 4),
  }
  local own_scores =
    planes:gather(2, (class:maximum(1) + 4):to("i32"):expand(count, truths:size(2), cells))
  local is_candidate = cells_inside(grids, truth) * class:gt(0)
  local iou = is_candidate:where(overlap.iou(found, truth):maximum(1e-3), 0)
  local alignment = own_scores:sigmoid():maximum(1e-6) ^ SCORE_POWER * iou ^ IOU_POWER
  local least = alignment:topk(math.min(LEARNERS, cells), 3):min(3, KEEP)
  local claims = alignment:ge(least):where(iou, 0)
  local winners = claims:argmax(2, KEEP) -- Of several boxes, a cell learns the one it fits best.
  local places = create.range(1, truths:size(2), { device = rows.device }):reshape(1, -1, 1)
  local won = (claims:gt(0) * winners:eq(places)):where(alignment, 0)
  local quality = won / won:max(3, KEEP):maximum(1e-30) * claims:max(3, KEEP)
  return truths:gather(2, winners:transpose(2, 3):expand(count, cells, 5)),
    quality:max(2):unsqueeze(3)
end

---Each image counts by its boxes in training. A test's loss is a plain mean, to suit any batches.
---@param grids dnn.Tensor[]
---@param truths dnn.Boxes
---@param context dnn.TaskContext
---@return dnn.Tensor loss
---@return table terms
function anchor_free.loss(grids, truths, context)
  if grids[1]:dim() ~= 4 then
    errors.raise "this detector gives finished boxes, so it needs a loss of its own"
  end
  local count = grids[1]:size(2) - 4
  if context.classes and #context.classes ~= count then
    errors.raise("the data has %d classes, but the net detects %d", #context.classes, count)
  end
  local rows = rows_of(grids)
  local assigned, quality = assign(grids, rows:detach(), truths)
  local classes = create.range(1, count, { device = rows.device })
  local wanted = assigned:slice(3, 1, 1):eq(classes):where(quality, 0)
  local scores = nn.binary_cross_entropy(rows:slice(3, 5), wanted, { reduction = "none" })
  local misfits = 1
    - overlap.iou(box_of(rows:slice(3, 1, 4)), box_of(assigned:slice(3, 2, 5)), true)
  local weights = quality:sum { 2, 3 }
  weights = (context.net.training and weights:mean() or weights):maximum(1)
  local terms = {
    class_loss = (scores:sum { 2, 3 } / weights):mean(),
    box_loss = ((misfits * quality):sum { 2, 3 } / weights):mean(),
  }
  return terms.class_loss + BOX_WEIGHT * terms.box_loss, terms
end

return anchor_free
