-- Boxes as targets, and how they follow their images through augmentation. It is all tensor ops, so
-- it is part of the step.
local rearrange = require "dnnlua.ops.rearrange"

local boxes = {}

---f32 [N, most, 5]: the class, from 1, then the centre's x and y, the width and the height as
---shares of the image. Rows of zeros, which may come anywhere, are no boxes. A crowd, which
---is neither learnt nor scored, has its class negated.
---@alias dnn.Boxes dnn.Tensor

---The entries of the last dimension, each of which keeps that dimension.
---@param x dnn.Tensor
---@return dnn.Tensor ...
function boxes.columns(x)
  local columns = {}
  for i = 1, x:size(-1) do
    columns[i] = x:slice(-1, i, i)
  end
  return table.unpack(columns)
end

---@param centre dnn.Tensor
---@param size dnn.Tensor
---@param low dnn.Tensor|number
---@param high dnn.Tensor|number
---@return dnn.Tensor centre, dnn.Tensor size 0 if nothing is left
local function clip(centre, size, low, high)
  local first, last = (centre - size / 2):maximum(low), (centre + size / 2):minimum(high)
  return (first + last) / 2, (last - first):maximum(0)
end

---What the image shows of boxes that may reach beyond it, unless that is under a pixel.
---@param class dnn.Tensor
---@param x dnn.Tensor
---@param y dnn.Tensor
---@param w dnn.Tensor
---@param h dnn.Tensor
---@param shape? dnn.Shape of the batch of images; without it, boxes of any size are kept
---@return dnn.Boxes
function boxes.visible(class, x, y, w, h, shape)
  x, w = clip(x, w, 0, 1)
  y, h = clip(y, h, 0, 1)
  local is_kept = shape and w:ge(1 / shape[4]) * h:ge(1 / shape[3]) or (w * h):gt(0)
  return is_kept:where(rearrange.cat({ class, x, y, w, h }, 3), 0)
end

---Each box becomes the least upright one around what is left of it.
---@param stored dnn.Boxes
---@param framings dnn.Tensor
---@param shape? dnn.Shape as `visible` takes it
---@return dnn.Boxes
function boxes.follow(stored, framings, shape)
  local class, x, y, w, h = boxes.columns(stored)
  local xx, xy, x0, yx, yy, y0, left, top, right, bottom = boxes.columns(framings:unsqueeze(2))
  x, w = clip(x, w, left, right)
  y, h = clip(y, h, top, bottom)
  local new_x, new_w = xx * x + xy * y + x0, xx:abs() * w + xy:abs() * h
  local new_y, new_h = yx * x + yy * y + y0, yx:abs() * w + yy:abs() * h
  return (w * h):gt(0):where(boxes.visible(class, new_x, new_y, new_w, new_h, shape), 0)
end

return boxes
