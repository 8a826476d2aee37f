-- SSD's boxes as tensors: how they overlap, and how predictions encode them against their priors.
local columns = require("dnnlua.data.transform.boxes").columns
local errors = require "dnnlua.util.errors"
local schema = require "dnnlua.interop.caffe.schema"
local shapes = require "dnnlua.graph.shape"

local boxes = {}

---Left, top, right and bottom, in shares of the image. The tensors broadcast.
---@alias dnn.ssd.Corners dnn.Tensor[]

---@class dnn.ssd.Priors Each tensor is [1, priors, 1].
---@field corners dnn.ssd.Corners
---@field variances dnn.Tensor[]
---@field scales (dnn.Tensor|number)[] what a prediction's four numbers are multiplied by

boxes.CODE_TYPE = schema.enum("CORNER", { "CORNER", "CENTER_SIZE", "CORNER_SIZE" }, 1)

---Checks the first three bottoms of a layer that reads predictions.
---@param classes integer
---@param locations dnn.Shape
---@param scores dnn.Shape
---@param priors dnn.Shape
function boxes.check_bottoms(classes, locations, scores, priors)
  if #priors < 3 or priors[2] ~= 2 or priors[3] % 4 ~= 0 then
    errors.raise(
      "its third bottom must come from PriorBox layers, and is %s",
      shapes.format(priors)
    )
  end
  local count, located, scored = priors[3] // 4, shapes.count(locations, 2), shapes.count(scores, 2)
  if located ~= 4 * count then
    local problem =
      "%d priors need %d numbers in the first bottom, which has %d; each loc layer needs 4 outputs for each prior of a cell"
    errors.raise(problem, count, 4 * count, located)
  elseif scored ~= classes * count then
    local problem =
      "%d priors and num_classes: %d need %d numbers in the second bottom, which has %d; each conf layer needs num_classes outputs for each prior of a cell"
    errors.raise(problem, count, classes, classes * count, scored)
  end
end

---@param blob dnn.Tensor the top of PriorBox layers
---@param ignores_variances boolean
---@return dnn.ssd.Priors
function boxes.priors(blob, ignores_variances)
  local function plane(i)
    return { columns(blob:detach():slice(1, 1, 1):select(2, i):reshape(1, -1, 4)) }
  end
  local variances = plane(2)
  return {
    corners = plane(1),
    variances = variances,
    scales = ignores_variances and { 1, 1, 1, 1 } or variances,
  }
end

---The IoU, in Caffe's order of operations, so that the same boxes tie.
---@param a dnn.ssd.Corners
---@param b dnn.ssd.Corners
---@return dnn.Tensor
function boxes.overlap(a, b)
  local function common(axis)
    return (a[axis + 2]:minimum(b[axis + 2]) - a[axis]:maximum(b[axis])):maximum(0)
  end
  local function area(box) return (box[3] - box[1]) * (box[4] - box[2]) end
  local shared = common(1) * common(2)
  return shared:gt(0):where(shared / (area(a) + area(b) - shared), 0)
end

---@param box dnn.ssd.Corners
---@param dim integer
---@param other integer
---@return dnn.ssd.Corners
function boxes.transposed(box, dim, other)
  local turned = {}
  for i, corner in ipairs(box) do
    turned[i] = corner:transpose(dim, other)
  end
  return turned
end

---@param code_type string
---@param priors dnn.ssd.Priors
---@param box dnn.ssd.Corners
---@return dnn.Tensor[] offsets that the priors would have to predict
function boxes.encode(code_type, priors, box)
  local prior, offsets = priors.corners, {}
  for low = 1, 2 do
    local high = low + 2
    local side = code_type == "CORNER" and 1 or prior[high] - prior[low]
    if code_type == "CENTER_SIZE" then
      offsets[low] = (box[low] + box[high] - prior[low] - prior[high]) / 2 / side
      offsets[high] = ((box[high] - box[low]) / side):log()
    else
      offsets[low], offsets[high] = (box[low] - prior[low]) / side, (box[high] - prior[high]) / side
    end
  end
  for i, offset in ipairs(offsets) do
    offsets[i] = offset / priors.scales[i]
  end
  return offsets
end

---@param code_type string
---@param priors dnn.ssd.Priors
---@param locations dnn.Tensor [N, priors, 4]
---@return dnn.ssd.Corners
function boxes.decode(code_type, priors, locations)
  local prior, offsets, box = priors.corners, { columns(locations) }, {}
  for low = 1, 2 do
    local high = low + 2
    local first, second = offsets[low] * priors.scales[low], offsets[high] * priors.scales[high]
    local side = code_type == "CORNER" and 1 or prior[high] - prior[low]
    if code_type == "CENTER_SIZE" then
      local centre, reach = first * side + (prior[low] + prior[high]) / 2, second:exp() * side / 2
      box[low], box[high] = centre - reach, centre + reach
    else
      box[low], box[high] = prior[low] + first * side, prior[high] + second * side
    end
  end
  return box
end

return boxes
