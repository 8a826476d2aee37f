-- Paints the outlines of things into a mask. They are polygons, or COCO's runs of pixels.
--
-- A pixel belongs to a polygon if its centre does. COCO's runs go down the columns, so a mask is
-- painted column by column, and is turned at the end.
local core = require "dnnlua.core"

local outlines = {}

local LONGEST_SIDE, LONGEST_CODE, FARTHEST = 1 << 16, 7, 1e9

---@class dnn.Outline
---@field shape any COCO's "segmentation": lists of x, y, x, y and so on, or `counts` and a `size`
---@field width number of the image, in the polygons' units
---@field height number
---@field label? integer

---Fills a column from one row to before another, all counted from 0.
---@alias dnn.Brush fun(column: integer, top: integer, bottom: integer)

---Each character holds five bits of a signed number, and a sixth if more follow. From the fourth
---on, a number is the difference from the last but one.
---@param code string
---@return integer[]? counts
local function decode_counts(code)
  local counts, number, length = {}, 0, 0
  for i = 1, #code do
    local bits = code:byte(i) - 48
    if bits < 0 or bits > 63 or length == LONGEST_CODE then return nil end
    number, length = number | (bits & 31) << 5 * length, length + 1
    if bits & 32 == 0 then
      if bits & 16 ~= 0 then number = number - (1 << 5 * length) end
      counts[#counts + 1] = number + (#counts > 2 and counts[#counts - 1] or 0)
      number, length = 0, 0
    end
  end
  return counts
end

---@param shape table
---@return integer[]? counts of pixels, outside and inside by turns, if they fill the shape's size
local function counts_of(shape)
  local counts, size, left = shape.counts, shape.size, 1
  if type(counts) == "string" then counts = decode_counts(counts) end
  if type(counts) ~= "table" or type(size) ~= "table" then return nil end
  for axis = 1, 2 do
    local side = type(size[axis]) == "number" and math.tointeger(size[axis])
    if not side or side < 1 or side > LONGEST_SIDE then return nil end
    left = left * side
  end
  for _, count in ipairs(counts) do
    if type(count) ~= "number" or count % 1 ~= 0 or count < 0 or count > left then return nil end
    left = left - count
  end
  return left == 0 and counts or nil
end

---@param points any
---@return boolean
local function is_polygon(points)
  if type(points) ~= "table" or #points % 2 == 1 then return false end
  for i = 1, #points do
    if type(points[i]) ~= "number" or math.abs(points[i]) > FARTHEST then return false end
  end
  return true
end

---@param outline? dnn.Outline
---@return string? fault
function outlines.fault(outline)
  local shape = outline and outline.shape
  local is_empty = type(shape) == "table"
    and type(shape[1]) == "table"
    and not (shape[1][1] or shape[2])
  if type(shape) ~= "table" or is_empty or not (shape.counts or shape[1]) then
    return "a thing has a box, but no outline"
  elseif shape.counts then
    return not counts_of(shape) and 'the "counts" of an outline do not fill its "size"' or nil
  end
  for _, points in ipairs(shape) do
    if not is_polygon(points) then return "an outline is not a list of lists of x, y, x, y, ..." end
  end
  return nil
end

---@param edge number
---@param count integer
---@return integer pixels how many of so many have their centres before the edge
local function before(edge, count) return math.ceil(math.min(math.max(edge - 0.5, 0), count)) end

---@param shape table
---@param size integer[]
---@param brush dnn.Brush
local function paint_runs(shape, size, brush)
  local height, width, at = shape.size[1], shape.size[2], 0
  local function row(y) return before(y * size[1] / height, size[1]) end
  local function column(x) return before(x * size[2] / width, size[2]) end
  for i, count in ipairs(assert(counts_of(shape))) do
    local finish = at + count
    while i % 2 == 0 and at < finish do
      local x, top = at // height, at % height
      local bottom = math.min(top + finish - at, height)
      for place = column(x), column(x + 1) - 1 do
        brush(place, row(top), row(bottom))
      end
      at = at + bottom - top
    end
    at = finish
  end
end

---@param points number[]
---@param outline dnn.Outline
---@param size integer[]
---@param brush dnn.Brush
local function paint_polygon(points, outline, size, brush)
  local crossings = {}
  local function corner(i)
    return points[i] * size[2] / outline.width, points[i + 1] * size[1] / outline.height
  end
  for i = 1, #points, 2 do
    local x0, y0 = corner(i)
    local x1, y1 = corner((i + 1) % #points + 1)
    for column = before(math.min(x0, x1), size[2]), before(math.max(x0, x1), size[2]) - 1 do
      local y = y0 + (column + 0.5 - x0) / (x1 - x0) * (y1 - y0)
      crossings[column] = crossings[column] or {}
      table.insert(crossings[column], before(y, size[1]))
    end
  end
  for column, rows in pairs(crossings) do
    table.sort(rows)
    for i = 2, #rows, 2 do
      brush(column, rows[i - 1], rows[i])
    end
  end
end

---@param list dnn.Outline[] without faults, and with labels; the last lies on top
---@param size integer[] { height, width }
---@return dnn.Tensor labels u8 [H, W], with 1 outside all of them
function outlines.paint(list, size)
  local columns, blank = {}, ("\1"):rep(size[1])
  for i = 1, size[2] do
    columns[i] = blank
  end
  for _, outline in ipairs(list) do
    local ink = string.char(outline.label)
    local function brush(column, top, bottom)
      local old = columns[column + 1]
      columns[column + 1] = old:sub(1, top) .. ink:rep(bottom - top) .. old:sub(bottom + 1)
    end
    if outline.shape.counts then
      paint_runs(outline.shape, size, brush)
    else
      for _, points in ipairs(outline.shape) do
        paint_polygon(points, outline, size, brush)
      end
    end
  end
  return core.from_bytes("u8", { size[2], size[1] }, table.concat(columns)):transpose()
end

return outlines
