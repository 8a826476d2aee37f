-- The methods of values that concern memory: views of it, stores into it, and primitives on it.
local errors = require "dnnlua.util.errors"
local shapes = require "dnnlua.compile.shape"

---@class dnn.Value
local Value = require "dnnlua.compile.value"

---The value that owns the memory, and how this one lies in it.
---@return dnn.Value root
---@return integer[] strides
---@return integer offset
function Value:layout()
  if self.kind == "view" then return self.inputs[1], self.strides, self.offset end
  return self, shapes.strides(self.shape), 0
end

---@return dnn.Value
function Value:root() return self.kind == "view" and self.inputs[1] or self end

---@param shape dnn.Shape
---@param strides integer[]
---@param offset integer from the start of the root
---@return dnn.Value
function Value:view(shape, strides, offset)
  if #shape > shapes.MAX_RANK then
    errors.raise("a tensor has at most %d dimensions, not %d", shapes.MAX_RANK, #shape)
  end
  local root = self:root()
  local is_whole = offset == 0
    and shapes.equal(shape, root.shape)
    and shapes.same_strides(shape, strides, shapes.strides(shape))
  return is_whole and root
    or Value.new {
      kind = "view",
      inputs = { root },
      dtype = root.dtype,
      shape = shape,
      strides = strides,
      offset = offset,
    }
end

---@param order integer[]
---@return dnn.Value
function Value:permute(order)
  local _, strides, offset = self:layout()
  return self:view(shapes.permute(self.shape, order), shapes.permute(strides, order), offset)
end

---@param a integer
---@param b integer
---@return dnn.Value
function Value:transpose(a, b)
  local order = shapes.dims(1, #self.shape)
  order[a], order[b] = b, a
  return self:permute(order)
end

---`length` entries of `dim`, from `first` on and `step` apart.
---@param dim integer
---@param first integer
---@param length integer
---@param step? integer
---@return dnn.Value
function Value:narrow(dim, first, length, step)
  local _, strides, offset = self:layout()
  local spaced = shapes.with(strides, dim, strides[dim] * (step or 1))
  return self:view(
    shapes.with(self.shape, dim, length),
    spaced,
    offset + (first - 1) * strides[dim]
  )
end

---Writes `source` to the memory that this value shows, and returns its root as it is afterwards.
---@param source dnn.Operand
---@return dnn.Value
function Value:assign(source)
  local root = self:root()
  root.superseded = "pending"
  return Value.new {
    kind = "store",
    inputs = { Value.of(source):cast(self.dtype):copy(self.shape), root },
    shape = root.shape,
    dtype = root.dtype,
    base = root,
    target = self,
  }
end

---The same elements, in row-major order, in another shape.
---@param shape dnn.Shape
---@return dnn.Value
function Value:reshape(shape)
  if shapes.equal(shape, self.shape) then return self end
  -- A view would force an expression into memory, where broadcasting does as well.
  if self.kind == "map" and shapes.differ_by_leading_ones(shape, self.shape) then
    return self:copy(shape)
  end
  local _, strides, offset = self:layout()
  local reshaped = shapes.reshaped_strides(self.shape, strides, shape)
  if reshaped then return self:view(shape, reshaped, offset) end
  local flat = Value.blank({ self:count() }, self.dtype, self.device)
  return flat:reshape(self.shape):assign(self):reshape(shape)
end

---Looks through copies that change neither the shape nor the numbers.
---@param widening? boolean also through those from 16 bits to f32
---@return dnn.Value
function Value:original(widening)
  local source = self.fn == "copy" and not self.is_clone and self.inputs[1]
  if not source or source:root().superseded or not shapes.equal(source.shape, self.shape) then
    return self
  end
  local widens = self.dtype == "f32" and shapes.BYTES[source.dtype] == 2
  if source.dtype ~= self.dtype and not (widening and widens) then return self end
  return source:original(widening)
end

---The same numbers, laid out like a new tensor. A slice that starts within its root is copied,
---since primitives count on aligned memory.
---@return dnn.Value
function Value:dense()
  local source = self:original()
  local _, strides, offset = source:layout()
  local is_dense = offset == 0
    and source.kind ~= "constant"
    and shapes.same_strides(self.shape, strides, shapes.strides(self.shape))
  if is_dense then return source end
  return source ~= self and self or self:copy()
end

---Sums over the dimensions along which `shape` was broadcast, as a gradient needs.
---@param shape dnn.Shape
---@return dnn.Value
function Value:sum_to(shape)
  local full = self:expand(shapes.broadcast(self.shape, shape) --[[@as dnn.Shape]])
  local dims = {}
  for dim, size in ipairs(full.shape) do
    if size ~= (shape[dim - #full.shape + #shape] or 1) then dims[#dims + 1] = dim end
  end
  return (#dims > 0 and full:sum(dims) or full):reshape(shape)
end

---@class dnn.ResultSpec
---@field shape dnn.Shape
---@field dtype dnn.Dtype
---@field seen_as? dnn.Shape
---@field base? dnn.Value an operand that the primitive changes in place

---Calls a primitive of core/tensor/op.h.
---@param step table its kind and attributes
---@param operands (dnn.Value|false)[] its inputs
---@param specs dnn.ResultSpec[]
---@return dnn.Value[] results
function Value.call(step, operands, specs)
  local inputs, results = {}, {}
  for _, operand in ipairs(operands) do
    inputs[#inputs + 1] = operand or nil
  end
  local call = Value.new {
    kind = "call",
    shape = {},
    step = step,
    inputs = inputs,
    operands = table.move(operands, 1, #operands, 1, {}),
    results = results,
  }
  for i, spec in ipairs(specs) do
    results[i] = Value.new {
      kind = "result",
      inputs = { call },
      shape = spec.shape,
      dtype = spec.dtype,
      seen_as = spec.seen_as,
      base = spec.base,
    }
    if spec.base then
      spec.base.superseded = "pending"
    else
      table.insert(call.operands, results[i])
    end
  end
  return results
end

return Value
