-- Draws detections into an image.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local font = require "dnnlua.view.font"
local options = require "dnnlua.util.options"
local palette = require "dnnlua.view.palette"
local shapes = require "dnnlua.graph.shape"

local NAME = "dnn.detection.draw"

local BLACK = { 0, 0, 0 }

-- An image's longer side, for each pixel of a line's width and of a letter's strokes.
local PIXELS_PER_LINE, PIXELS_PER_DOT = 320, 600

---@class dnn.Canvas
---@field rows string[] of the red plane, then the green and the blue
---@field height integer
---@field width integer

---@param canvas dnn.Canvas
---@param colour integer[]
---@param left integer from 0
---@param top integer
---@param width integer
---@param height integer
local function fill(canvas, colour, left, top, width, height)
  local first, last = math.max(left, 0), math.min(left + width, canvas.width)
  if first >= last then return end
  for plane, level in ipairs(colour) do
    local stroke, before = string.char(level):rep(last - first), (plane - 1) * canvas.height
    for y = math.max(top, 0) + 1, math.min(top + height, canvas.height) do
      local row = canvas.rows[before + y]
      canvas.rows[before + y] = row:sub(1, first) .. stroke .. row:sub(last + 1)
    end
  end
end

---@param centre number
---@param size number
---@param side integer of the image
---@return integer first, integer length in pixels, within the image
local function pixels_of(centre, size, side)
  local function pixel(share) return math.floor(math.min(math.max(share * side, 0), side - 1)) end
  local first = pixel(centre - size / 2)
  return first, pixel(centre + size / 2) - first + 1
end

---Writes above a corner, or as near to that as the image allows.
---@param canvas dnn.Canvas
---@param text string
---@param colour integer[] of the background
---@param left integer
---@param bottom integer
local function draw_caption(canvas, text, colour, left, bottom)
  local dot = math.max(canvas.height, canvas.width) // PIXELS_PER_DOT + 1
  local width, height = (font.length(text) * font.WIDTH + 1) * dot, (font.HEIGHT + 1) * dot
  local top = math.max(bottom - height, 0)
  left = math.max(math.min(left, canvas.width - width), 0)
  fill(canvas, colour, left, top, width, height)
  local function ink(x, y) fill(canvas, BLACK, left + (x + 1) * dot, top + (y + 1) * dot, dot, dot) end
  font.draw(text, ink)
end

---@param canvas dnn.Canvas
---@param box dnn.Detection
local function draw_box(canvas, box)
  local line = math.max(canvas.height, canvas.width) // PIXELS_PER_LINE + 1
  if box.name == "" then line = math.max(line, 2) end -- It has no caption to stand out by.
  local colour = palette.colour(box.class)
  local left, width = pixels_of(box.x, box.w, canvas.width)
  local top, height = pixels_of(box.y, box.h, canvas.height)
  fill(canvas, colour, left, top, width, line)
  fill(canvas, colour, left, top + height - line, width, line)
  fill(canvas, colour, left, top, line, height)
  fill(canvas, colour, left + width - line, top, line, height)
  if box.name == "" then return end
  local score = box.score and (" %.0f%%"):format(100 * box.score) or ""
  draw_caption(canvas, (box.name or box.class) .. score, colour, left, top)
end

---@param pixels dnn.Tensor u8 [1 or 3, H, W]
---@param detections (dnn.Detection|table)[] the first is on top; the name "" gives no caption
---@return dnn.Tensor copy u8 [3, H, W], on the CPU
return function(pixels, detections)
  local shape = options.check(NAME, "the image", pixels, "tensor").shape
  if pixels.dtype ~= "u8" or #shape ~= 3 or shape[1] ~= 1 and shape[1] ~= 3 then
    local message = "%s expects u8 [1 or 3, H, W] and got %s %s"
    errors.raise(message, NAME, pixels.dtype, shapes.format(shape))
  end
  local canvas, bytes =
    { rows = {}, height = shape[2], width = shape[3] }, pixels:tobytes():rep(3 // shape[1])
  for i = 1, 3 * canvas.height do
    canvas.rows[i] = bytes:sub((i - 1) * canvas.width + 1, i * canvas.width)
  end
  for i = #options.check(NAME, "the detections", detections, "table"), 1, -1 do
    draw_box(canvas, detections[i])
  end
  return create.from_bytes(
    table.concat(canvas.rows),
    shapes.with(shape, 1, 3),
    { dtype = "u8", device = "cpu" }
  )
end
