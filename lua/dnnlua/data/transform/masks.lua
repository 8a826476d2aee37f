-- Targets for each pixel, and how they follow their images through augmentation. Each new pixel
-- takes its nearest old one, so no label is made up. It is all tensor ops, and part of the step.
local boxes = require "dnnlua.data.transform.boxes"
local effects = require "dnnlua.data.transform.effects"
local errors = require "dnnlua.util.errors"
local shapes = require "dnnlua.graph.shape"

local masks = {}

-- Smaller targets in the image's proportions are more likely lists of numbers, such as keypoints.
local LEAST_SIDE = 4

-- Halving an image puts every new centre on an old border, where rounding must not pick the side.
local NUDGE = 2 ^ -8

---Whether a source's targets are [H, W] or [C, H, W], at its images' size or in their proportions.
---@param source dnn.Source
---@return boolean
function masks.are_targets_of(source)
  local image, target = source.shape, source.target_shape or {}
  if source.targets then return source.targets == "mask" end
  if #image ~= 3 or #target ~= 2 and #target ~= 3 then return false end
  local height, width = table.unpack(target, #target - 1)
  if height == image[2] and width == image[3] then return true end
  return height * image[3] == width * image[2] and math.min(height, width) >= LEAST_SIDE
end

---Where the centre of each new pixel lies in the stored image, in shares of its sides.
---@param framings dnn.Tensor
---@param height integer
---@param width integer
---@return dnn.Tensor x [N, height, width]
---@return dnn.Tensor y
---@return dnn.Tensor is_shown 0 for what padding, shifts and turns have brought in
local function origins(framings, height, width)
  local rows = framings:unsqueeze(2)
  local xx, xy, x0, yx, yy, y0, left, top, right, bottom = boxes.columns(rows)
  local u = (effects.places(rows, 3, width) + 0.5) / width - x0
  local v = (effects.places(rows, 2, height) + 0.5) / height - y0
  local determinant = xx * yy - xy * yx
  local x, y = (yy * u - xy * v) / determinant, (xx * v - yx * u) / determinant
  return x, y, x:ge(left) * x:lt(right) * y:ge(top) * y:lt(bottom)
end

---@param source dnn.Source whose targets are masks
---@param pipeline dnn.Pipeline
---@return fun(stored: dnn.Tensor, raw: dnn.RawImages, shape: dnn.Shape): dnn.Tensor
function masks.follower(source, pipeline)
  -- Masks from files have a size of their own, take their images' new one, and have 0 for void.
  local are_files = source.targets == "mask"
  local target = are_files and { table.unpack(source.stream.labels.shape, 2) }
    or assert(source.target_shape)
  local old_height, old_width = table.unpack(target, #target - 1)
  local function scaled(side)
    if are_files then return side end
    local result = side * old_height // source.shape[2]
    local message = "augment: masks of %s for images of %s cannot follow them to a side of %d"
    if result * source.shape[2] ~= side * old_height then
      errors.raise(message, shapes.format(target), shapes.format(source.shape), side)
    end
    return result
  end
  local function nearest(share, side)
    return (share * side + NUDGE):floor():clamp(0, side - 1):to "i32"
  end
  local fill = pipeline.mask_fill or (pipeline.classes and not are_files and 1 or 0)
  return function(stored, raw, shape)
    local count, height, width = #stored, scaled(shape[3]), scaled(shape[4])
    local x, y, is_shown = origins(raw.framings, height, width)
    local planes = stored:reshape(count, -1, old_height * old_width)
    local places = nearest(y, old_height) * old_width + nearest(x, old_width) + 1
    places = places:reshape(count, 1, -1):expand(count, planes:size(2), height * width)
    local moved = planes:gather(3, places)
    if not pipeline.repeats_edges then moved = is_shown:reshape(count, 1, -1):where(moved, fill) end
    if #target == 2 then return moved:reshape(count, height, width) end
    return moved:reshape(count, target[1], height, width)
  end
end

return masks
