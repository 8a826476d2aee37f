-- Slices: the only tensors that share memory. Negative indices count from the end.
local Value = require "dnnlua.graph.value"
local arguments = require "dnnlua.ops.arguments"
local autograd = require "dnnlua.tensor.autograd"
local bounded = require "dnnlua.util.bounded"
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local public = require "dnnlua.ops.public"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

local ops = {}

-- Each row of a set is a kind of call of its own, so the kinds start afresh after this many.
local MOST_KINDS = 4096

---@class dnn.SliceKind: dnn.SliceView
---@field backward? dnn.Backward from when a gradient is first needed, as is `call`
---@field call? dnn.OpCall

---@param part dnn.Value
---@return dnn.SliceKind
local function kind_of(part)
  local _, strides, offset = part:layout()
  return { shape = part.shape, strides = strides, offset = offset }
end

---@param own dnn.TensorState of the tensor that is sliced
---@param place dnn.SliceView of the slice in a new tensor of that shape
---@return dnn.Backward
local function backward_of(own, place)
  local shape, device = own.shape, own.device
  return function(dy)
    local zeros = Value.blank(shape, dy.dtype, device):assign(0)
    return zeros:view(place.shape, place.strides, place.offset):assign(dy)
  end
end

---Makes a slice of `x`. Eagerly, it remembers the kinds of slice that it has worked out.
---@param pick fun(whole: dnn.Value, ...: any): dnn.Value
---@return fun(x: dnn.Tensor, ...: any): dnn.Tensor
local function slicing(pick)
  local kinds = bounded(MOST_KINDS)
  return function(x, ...)
    if not state.is_tensor(x) then options.check("slice", "its first argument", x, "tensor") end
    local own = state.of(x)
    local key = not trace.active and core.signature(x, own.cell.buffer, ...) or nil
    local kind = kinds[key] or kind_of(pick(state.value(x), ...))
    if key then kinds[key] = kind end
    local slice = state.share(x, kind)
    if not (own.is_cut or autograd.node(x)) then return slice end
    if not kind.backward then
      kind.backward = backward_of(own, kind_of(pick(Value.blank(own.shape, own.dtype), ...)))
      kind.call = { name = "slice", key = key }
    end
    autograd.record(slice, table.pack(x), kind.backward, kind.call)
    return slice
  end
end

---@param x dnn.Value
---@param dim integer
---@param index any
---@return integer
local function position(x, dim, index)
  index = options.check("slice", "an index", index, "integer")
  if index == 0 or math.abs(index) > x.shape[dim] then
    local shape = shapes.format(x.shape)
    errors.raise("index %d is outside dimension %d of %s; indices count from 1", index, dim, shape)
  end
  return index < 0 and x.shape[dim] + 1 + index or index
end

---@param x dnn.Value
---@param dim integer
---@param range integer[] { first, last, step }, each optional
---@return dnn.Value
local function take_range(x, dim, range)
  local first, last = position(x, dim, range[1] or 1), position(x, dim, range[2] or -1)
  local step = options.check("slice", "the step", range[3] or 1, "count")
  if last < first then errors.raise("a slice from %d to %d would be empty", first, last) end
  return x:narrow(dim, first, (last - first) // step + 1, step)
end

---@param x dnn.Value
---@param dim integer
---@param index integer
---@return dnn.Value
local function take_one(x, dim, index)
  local _, strides, offset = x:narrow(dim, position(x, dim, index), 1):layout()
  local shape = shapes.copy(x.shape)
  strides = shapes.copy(strides)
  table.remove(shape, dim)
  table.remove(strides, dim)
  return x:view(shape, strides, offset)
end

local share_range = slicing(
  function(x, dim, ...) return take_range(x, arguments.dim("slice", dim, #x.shape), { ... }) end
)

local share_one = slicing(
  function(x, dim, index) return take_one(x, arguments.dim("select", dim, #x.shape), index) end
)

local share_entries = slicing(function(x, entries)
  if #entries > #x.shape then
    errors.raise("%d indices are too many for %s", #entries, shapes.format(x.shape))
  end
  for dim = #entries, 1, -1 do
    local entry = entries[dim]
    x = type(entry) == "table" and take_range(x, dim, entry) or take_one(x, dim, entry)
  end
  return x
end)

---The entries of `dim` from `first` to `last` (by default the end), `step` apart.
---@param x dnn.Tensor
---@param dim integer
---@param first integer
---@param last? integer
---@param step? integer
---@return dnn.Tensor
function ops.slice(x, dim, first, last, step) return share_range(x, dim, first, last, step) end

---One entry of `dim`, without that dimension.
---@param x dnn.Tensor
---@param dim integer
---@param index integer
---@return dnn.Tensor
function ops.select(x, dim, index) return share_one(x, dim, index) end

---`x[{ 2, { 1, 3 }, {} }]`: for each leading dimension, an index or a range.
---@param x dnn.Tensor
---@param given (integer|integer[])[]
---@return dnn.Tensor
function ops.index(x, given) return share_entries(x, given) end

return public.all(ops)
