-- Methods that are made of other ops, and so need no gradient and no name in a model's file.
local arguments = require "dnnlua.ops.arguments"
local errors = require "dnnlua.util.errors"
local memo = require "dnnlua.ops.memo"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"

local ops = {}

---@param x dnn.Tensor
---@return boolean
local function is_whole(x) return x.dtype == "i32" or x.dtype == "u8" end

---Rounds towards 0.
---@param x dnn.Tensor
---@return dnn.Tensor
function ops.trunc(x) return x:lt(0):where(x:ceil(), x:floor()) end

---Rounds to the nearest whole number, and halves to the even one.
---@param x dnn.Tensor
---@return dnn.Tensor
function ops.round(x)
  if is_whole(x) then return x:clone() end
  local below = x:floor()
  local rest, is_odd = x:detach() - below, (below * 0.5):floor():ne(below * 0.5)
  return below + rest:eq(0.5):where(is_odd, rest:gt(0.5))
end

---1 where any element is not 0.
---@param x dnn.Tensor
---@param dims? integer|integer[]
---@param settings? dnn.ReduceOptions
---@return dnn.Tensor
function ops.any(x, dims, settings) return x:ne(0):max(dims, settings) end

---1 where no element is 0.
---@param x dnn.Tensor
---@param dims? integer|integer[]
---@param settings? dnn.ReduceOptions
---@return dnn.Tensor
function ops.all(x, dims, settings) return x:ne(0):min(dims, settings) end

---The logarithm of the sum of the exponentials, without overflow.
---@param x dnn.Tensor
---@param dims? integer|integer[]
---@param settings? dnn.ReduceOptions
---@return dnn.Tensor
function ops.logsumexp(x, dims, settings)
  local largest = x:detach():max(dims, { keep_dims = true })
  local shift = largest:isfinite():where(largest, 0)
  return (x - shift):exp():sum(dims, settings):log() + shift:max(dims, settings)
end

---Cuts a dimension, by default the first, into slices of one size. The last may be smaller.
---@param x dnn.Tensor
---@param size integer
---@param dim? integer
---@return dnn.Tensor[]
function ops.split(x, size, dim)
  size, dim =
    options.check("split", "the size", size, "count"), arguments.dim("split", dim or 1, x:dim())
  local parts, length = {}, x:size(dim)
  for first = 1, length, size do
    parts[#parts + 1] = x:slice(dim, first, math.min(first + size - 1, length))
  end
  return parts
end

---Sorts along a dimension, by default the last, as `argsort` does.
---@param x dnn.Tensor
---@param dim? integer
---@param settings? dnn.SortOptions
---@return dnn.Tensor values
---@return dnn.Tensor indices where they were
function ops.sort(x, dim, settings)
  local indices = x:argsort(dim, settings)
  return x:gather(dim or -1, indices), indices
end

---The `k` largest along a dimension, by default the last, with the largest first. Ties and NaN
---are ordered as by `argsort`.
---@param x dnn.Tensor
---@param k integer
---@param dim? integer
---@param settings? { smallest: boolean? }
---@return dnn.Tensor values
---@return dnn.Tensor indices where they were
function ops.topk(x, k, dim, settings)
  settings = options.read("topk", settings, { smallest = { "boolean" } })
  dim = arguments.dim("topk", dim or -1, x:dim())
  if options.check("topk", "k", k, "count") > x:size(dim) then
    errors.reject("topk", "cannot take %d along dimension %d of %s", k, dim, shapes.format(x.shape))
  end
  local indices = x:argsort(dim, { descending = not settings.smallest, count = k })
  return x:gather(dim, indices), indices
end

memo.composites(ops, "all any logsumexp round trunc")

return ops
