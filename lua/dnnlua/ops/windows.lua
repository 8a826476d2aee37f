-- Attention within windows, as in the Swin Transformer (Liu et al., 2021). How the windows lie
-- depends on the image's size. These are ops, so that a saved model works that out for each size.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local public = require "dnnlua.ops.public"
local shapes = require "dnnlua.graph.shape"

local ops = {}

-- What is added to the score of a key that a shift has brought round from the other edge.
local FAR = -100.0

---The tokens of a grid in windows, which may start some tokens in.
---@class dnn.WindowLayout Each is { rows, columns }.
---@field grid integer[]
---@field size integer[]
---@field shift integer[]
---@field count integer[]
---@field pads_first? boolean and then shifts, as all but timm do where the windows overhang

---@param x dnn.Tensor [N, rows, 1, columns, features]
---@param dim 2|4
---@param count integer of entries that go from the start to the end
---@return dnn.Tensor
local function rolled(x, dim, count)
  if count == 0 then return x end
  local length = x.shape[dim]
  local places = create.range(count, count + length - 1, { dtype = "i32", device = x.device })
  return x:index_select(dim, places % length + 1, { checked = false })
end

---Adds zeros as `pad` does, but with no block of them that would fix the batch size of an export.
---@param x dnn.Tensor [N, rows, 1, columns, features]
---@param dim 2|4
---@param count integer
---@return dnn.Tensor
local function lengthened(x, dim, count)
  local length = x.shape[dim]
  local places = create.range(1, length + count, { dtype = "i32", device = x.device })
  local is_real =
    places:le(length):to(x.dtype):reshape(shapes.with({ 1, 1, 1, 1, 1 }, dim, #places))
  return x:index_select(dim, places:minimum(length), { checked = false }) * is_real
end

---@param x dnn.Tensor [N, tokens, features]
---@param windows dnn.WindowLayout
---@return dnn.Tensor windows [N * windows, tokens of one, features]
local function partition(x, windows)
  local grid, size, count, features = windows.grid, windows.size, windows.count, x.shape[3]
  x = x:reshape(-1, grid[1], 1, grid[2], features) -- five dimensions are not laid out as an image
  for axis = 1, 2 do
    local lack = count[axis] * size[axis] - grid[axis]
    if not windows.pads_first then x = rolled(x, 2 * axis, windows.shift[axis]) end
    if lack > 0 then x = lengthened(x, 2 * axis, lack) end
    if windows.pads_first then x = rolled(x, 2 * axis, windows.shift[axis]) end
  end
  x = x:reshape(-1, size[1], count[2], size[2], features):transpose(2, 3)
  return x:reshape(-1, size[1] * size[2], features)
end

---Undoes `partition`.
---@param x dnn.Tensor
---@param windows dnn.WindowLayout
---@return dnn.Tensor
local function unite(x, windows)
  local grid, size, count, features = windows.grid, windows.size, windows.count, x.shape[3]
  x = x:reshape(-1, count[2], size[1], size[2], features):transpose(2, 3)
  x = x:reshape(-1, count[1] * size[1], 1, count[2] * size[2], features)
  for axis = 1, 2 do
    local padded, shift = count[axis] * size[axis], windows.shift[axis]
    if windows.pads_first then x = rolled(x, 2 * axis, -shift % padded) end
    if padded > grid[axis] then x = x:slice(2 * axis, 1, grid[axis]) end
    if not windows.pads_first then x = rolled(x, 2 * axis, -shift % grid[axis]) end
  end
  return x:reshape(-1, grid[1] * grid[2], features)
end

---A shift takes several passes over the tokens. So where no window overhangs, their numbers are
---moved instead, and the tokens are then picked in that order in one pass.
---@param move fun(x: dnn.Tensor, windows: dnn.WindowLayout): dnn.Tensor `partition` or `unite`
---@param x dnn.Tensor
---@param windows dnn.WindowLayout
---@return dnn.Tensor
local function moved(move, x, windows)
  local tokens, size, count = windows.grid[1] * windows.grid[2], windows.size, windows.count
  local overhangs = count[1] * size[1] * count[2] * size[2] > tokens
  if overhangs or windows.shift[1] + windows.shift[2] == 0 then return move(x, windows) end
  local numbers = create.range(1, tokens, { dtype = "i32", device = x.device })
  local order, features = move(numbers:reshape(-1, x.shape[2], 1), windows), x.shape[3]
  local picked = x:reshape(-1, tokens, features)
    :index_select(2, order:flatten(), { checked = false })
  return picked:reshape(-1, order:size(2), features)
end

---@param rows dnn.Tensor a number for each row
---@param columns dnn.Tensor and for each column
---@return dnn.Tensor sums for each token
local function on_grid(rows, columns) return (rows:unsqueeze(2) + columns):flatten() end

---@param windows dnn.WindowLayout
---@param device dnn.Device
---@return dnn.Tensor bias [windows, 1, tokens, tokens] that keeps the edges of a shifted grid apart
local function edge_bias(windows, device)
  local sides, whole = {}, options.merge(windows, { grid = {}, shift = { 0, 0 } })
  for axis = 1, 2 do
    whole.grid[axis] = windows.count[axis] * windows.size[axis]
    local places = create.range(1, whole.grid[axis], { device = device })
    sides[axis] = places:gt(whole.grid[axis] - windows.shift[axis]):where(1.0 * axis, 0.0)
  end
  local regions = partition(on_grid(sides[1], sides[2]):reshape(1, -1, 1), whole)
  return regions:eq(regions:transpose()):where(0.0, FAR):unsqueeze(2)
end

---@class dnn.WindowOptions
---@field grid dnn.Pair the rows and columns of the tokens
---@field size dnn.Pair of a window; on a smaller grid, a window is the whole grid
---@field shift? boolean the windows start half a window in, and wrap round the edges
---@field pads_first? boolean where windows overhang, pad before shifting; timm shifts first

local OPTIONS = {
  grid = { "counts", required = true },
  size = { "counts", required = true },
  shift = { "boolean", false },
  pads_first = { "boolean", false },
}

---@param name string of the op
---@param given dnn.WindowOptions
---@return dnn.WindowLayout
---@return integer[] size that was asked for
local function lay_out(name, given)
  local settings = options.read(name, given, OPTIONS)
  local windows = { grid = options.pair(settings.grid), size = {}, shift = {}, count = {} }
  local wanted = options.pair(settings.size)
  windows.pads_first = settings.pads_first
  for axis, length in ipairs(windows.grid) do
    local size = math.min(length, wanted[axis])
    windows.size[axis], windows.count[axis] = size, (length + size - 1) // size
    windows.shift[axis] = settings.shift and length > size and size // 2 or 0
  end
  return windows, wanted
end

---@param name string of the op
---@param x dnn.Tensor
---@param size integer[] the rows and columns that its tokens must make
local function expect_tokens(name, x, size)
  local shape, count = options.check(name, "its input", x, "tensor").shape, size[1] * size[2]
  if #shape ~= 3 or shape[2] ~= count then
    errors.reject(name, "expects [N, %d, features] and got %s", count, shapes.format(shape))
  end
end

---Cuts tokens [N, rows * columns, features] into windows [N * windows, tokens, features].
---@param x dnn.Tensor
---@param settings dnn.WindowOptions
---@return dnn.Tensor
function ops.to_windows(x, settings)
  local windows = lay_out("to_windows", settings)
  expect_tokens("to_windows", x, windows.grid)
  return moved(partition, x, windows)
end

---Undoes `to_windows`.
---@param x dnn.Tensor
---@param settings dnn.WindowOptions
---@return dnn.Tensor
function ops.from_windows(x, settings)
  local windows = lay_out("from_windows", settings)
  expect_tokens("from_windows", x, windows.size)
  return moved(unite, x, windows)
end

---The `bias` of attention within windows. It has a learned number for where each key lies from each
---query, and it keeps apart the tokens that a shift has brought together.
---@param learned dnn.Tensor [(2 * rows - 1) * (2 * columns - 1), heads] for a window's size
---@param settings dnn.WindowOptions
---@return dnn.Tensor
function ops.window_bias(learned, settings)
  local windows, full = lay_out("window_bias", settings)
  local size, span = windows.size, 2 * full[2] - 1
  local shape = options.check("window_bias", "its input", learned, "tensor").shape
  if #shape ~= 2 or shape[1] ~= (2 * full[1] - 1) * span then
    local message = "expects [%d, heads] and got %s"
    errors.reject("window_bias", message, (2 * full[1] - 1) * span, shapes.format(shape))
  end
  local whole, tokens = { dtype = "i32", device = learned.device }, size[1] * size[2]
  local places = on_grid(create.range(1, size[1], whole) * span, create.range(1, size[2], whole))
  local offsets = places:unsqueeze(2) - places + ((full[1] - 1) * span + full[2])
  local picked = learned:index_select(1, offsets:flatten(), { checked = false })
  local bias = picked:transpose():reshape(-1, tokens, tokens)
  if windows.shift[1] + windows.shift[2] == 0 then return bias end
  return bias + edge_bias(windows, learned.device)
end

function public.formulas.to_windows(x, settings)
  return moved(partition, x, (lay_out("to_windows", settings)))
end

function public.formulas.from_windows(x, settings)
  return moved(unite, x, (lay_out("from_windows", settings)))
end

return public.all(ops)
