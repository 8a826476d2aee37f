-- Ops that pick elements by their indices, and the sorting and counting that find such indices.
local Value = require "dnnlua.graph.value"
local arguments = require "dnnlua.ops.arguments"
local define = require "dnnlua.ops.define"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local indexing = require "dnnlua.ops.indices"
local options = require "dnnlua.util.options"
local primitive = require "dnnlua.ops.primitive"
local public = require "dnnlua.ops.public"
local shapes = require "dnnlua.graph.shape"
local trace = require "dnnlua.graph.trace"

local ops = {}

local check_indices, move_slices = indexing.check, indexing.move

---0, 1, 2, ... along a dimension, exact at any size.
---@param shape dnn.Shape
---@param dim integer
---@return dnn.Value
local function places(shape, dim) return Value.index(shape, dim):cast "f64" end

---The dtype in which a primitive reads `x` and writes its gradient. What is yet to be computed
---stays in f32, as it does for a sum, since 16 bits would round it.
---@param x dnn.Value
---@return dnn.Dtype
local function exact_dtype(x) return x:root().kind == "map" and x:widened().dtype or x.dtype end

---The entries of `dim` that a vector of indices names, in its order. With the option
---`checked = false`, indices out of range are clamped, and fractions are dropped.
---@type fun(x: dnn.Tensor, dim: integer, indices: dnn.Tensor, options?: table): dnn.Tensor
ops.index_select = define("index_select", { "tensor" }, function(x, dim, indices, settings)
  settings = options.read("index_select", settings, { checked = { "boolean", true } })
  dim = arguments.dim("index_select", dim, #x.shape)
  if getmetatable(indices) ~= Value or #indices.shape ~= 1 then
    errors.reject("index_select", "expects its indices as a tensor with one dimension")
  end
  local size = x.shape[dim]
  if settings.checked then check_indices("index_select", indices, size) end
  indices = indices:cast "i32"
  return move_slices("gather", x, dim, indices, indices.shape[1]),
    function(dy) return move_slices("scatter", dy:widened(), dim, indices, size) end
end)

---For each index, the element at the same place but for `dim`, where the index says. Along the
---other dimensions the sizes must match.
---@type fun(x: dnn.Tensor, dim: integer, indices: dnn.Tensor): dnn.Tensor
ops.gather = define("gather", { "tensor" }, function(x, dim, indices)
  local shape, count = x.shape, x:count()
  dim = arguments.dim("gather", dim, #shape)
  local wanted = getmetatable(indices) == Value and indices.shape or {}
  if not shapes.equal(wanted, shapes.with(shape, dim, wanted[dim] or 0)) then
    local like = shapes.format(shape)
    errors.reject("gather", "expects indices like %s but for dimension %d", like, dim)
  end
  local sorted = indices:noted().sorted
  local is_from_sort = sorted ~= nil and sorted.dim == dim and sorted.among <= shape[dim]
  if not is_from_sort then check_indices("gather", indices, shape[dim]) end
  local flat = Value.of(1)
  for d, stride in ipairs(shapes.row_major(shape)) do
    flat = flat + (d == dim and indices:cast "f64" - 1 or places(wanted, d)) * stride
  end
  flat = flat:cast("i32"):reshape { indices:count() }
  -- A sort's gradient sums nothing, so it may stay in 16 bits, for which only a GPU has a scatter.
  local dtype = is_from_sort and devices.is_gpu(x.device) and exact_dtype(x) or x:widened().dtype
  return move_slices("gather", x:reshape { count }, 1, flat, flat:count()):reshape(wanted),
    function(dy)
      local shares = dy:cast(dtype):expand(wanted):original():reshape(flat.shape)
      return move_slices("scatter", shares, 1, flat, count, is_from_sort):reshape(shape)
    end
end)

---Reverses the order along a dimension.
---@type fun(x: dnn.Tensor, dim: integer): dnn.Tensor
ops.flip = define("flip", { "tensor" }, function(x, dim)
  dim = arguments.dim("flip", dim, #x.shape)
  local size = x.shape[dim]
  local indices = (size - places({ size }, 1)):cast "i32"
  local function reverse(value) return move_slices("gather", value, dim, indices, size) end
  return reverse(x), reverse
end)

---@class dnn.SortOptions
---@field descending? boolean
---@field count? integer how many of the first to give; all by default

local SORT_OPTIONS = { descending = { "boolean" }, count = { "count" } }

---The indices that sort along a dimension, by default the last. Equal elements keep their order,
---and NaN counts as the largest.
---@type fun(x: dnn.Tensor, dim?: integer, options?: dnn.SortOptions): dnn.Tensor
ops.argsort = define("argsort", { "tensor" }, function(x, dim, settings)
  settings = options.read("sort", settings, SORT_OPTIONS)
  dim = arguments.dim("sort", dim or -1, #x.shape)
  local count = settings.count or x.shape[dim]
  if count > x.shape[dim] then
    local shape = shapes.format(x.shape)
    errors.reject("sort", "cannot take %d along dimension %d of %s", count, dim, shape)
  end
  local indices =
    primitive.along({ kind = "sort", is_reversed = settings.descending }, x, dim, count, "i32")
  if trace.active then indices:note { sorted = { dim = dim, among = x.shape[dim] } } end
  return indices
end)

---The running sums along a dimension, in the dtype that `sum` gives.
---@type fun(x: dnn.Tensor, dim: integer): dnn.Tensor
ops.cumsum = define("cumsum", { "tensor" }, function(x, dim)
  dim = arguments.dim("cumsum", dim, #x.shape)
  local shape, terms = x.shape, x:cast(x:is_float() and exact_dtype(x) or "i32")
  local own, dtype = terms.dtype, x:is_float() and x:widened().dtype or "i32"
  return primitive.along({ kind = "scan" }, terms, dim, shape[dim], dtype),
    function(dy)
      local step = { kind = "scan", is_reversed = true }
      return primitive.along(step, dy:cast(dtype):expand(shape), dim, shape[dim], own)
    end
end)

---For exports: each round adds the sums from twice as far back.
---@param x dnn.Tensor
---@param dim integer
---@return dnn.Tensor
function public.formulas.cumsum(x, dim)
  dim = arguments.dim("cumsum", dim, #x.shape)
  local sums, size, gap = x * 1.0, x.shape[dim], 1
  while gap < size do
    sums, gap = sums + sums:slice(dim, 1, size - gap):pad(dim, gap, 0), 2 * gap
  end
  return sums
end

return public.all(ops)
