-- The values that sweeps compute: maps, which broadcast, and folds.
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"

---@class dnn.Value
local Value = require "dnnlua.graph.value.node"

local SCALAR = {}

---The float operand with the most elements decides, so that an f32 bias leaves a bf16 activation
---in bf16. Among equals the widest does. Numbers only decide between integer and float.
---@param inputs dnn.Value[]
---@param first integer
---@return dnn.Dtype? dtype nil if all are integers
local function promote(inputs, first)
  local dtype, most = nil, -1
  for i = first, #inputs do
    local input = inputs[i]
    if shapes.IS_FLOAT[input.dtype] then
      local count = input.kind == "constant" and 0 or shapes.count(input.shape)
      if count > most then
        dtype, most = input.dtype, count
      elseif count == most and dtype ~= input.dtype then
        dtype = (dtype == "f64" or input.dtype == "f64") and "f64" or "f32"
      end
    end
  end
  return dtype
end

local GIVES_MASK = options.set "lt le eq ne isfinite"
local KEEPS_INTEGERS = options.set "add sub mul neg abs max min select floor trunc"

---Gives a map the order of its first input that is as large and has one.
---@param value dnn.Value
---@return dnn.Value
local function in_order_of_inputs(value)
  local inputs, shape = value.inputs, value.shape
  for i = 1, #inputs do
    local input = inputs[i]
    local is_generated = input.kind == "index" or input.kind == "random" or input.takes_any_order
    if not is_generated and shapes.equal(input.shape, shape) then
      if input.order then value.order = input.order end
      return value
    end
  end
  value.takes_any_order = true
  return value
end

---@param fn string
---@param inputs dnn.Value[]
---@param shape dnn.Shape
---@param dtype dnn.Dtype
---@return dnn.Value
local function new_map(fn, inputs, shape, dtype)
  local value = Value.room()
  value.kind, value.fn, value.inputs, value.shape, value.dtype = "map", fn, inputs, shape, dtype
  if GIVES_MASK[fn] then value.is_mask = true end
  return Value.new(value)
end

---@param fn string a function of core/tensor/scalar.h
---@param ... dnn.Operand
---@return dnn.Value
local function map(fn, ...)
  local inputs, shape = { ... }, SCALAR
  for i = 1, #inputs do
    local input = Value.of(inputs[i])
    local wider = shapes.broadcast(shape, input.shape)
    if not wider then
      local a, b = shapes.format(shape), shapes.format(input.shape)
      errors.reject(fn, "cannot combine %s with %s: from the right, sizes must match or be 1", a, b)
    end
    inputs[i], shape = input, wider --[[@as dnn.Shape]]
  end
  local dtype = GIVES_MASK[fn] and "u8"
    or promote(inputs, fn == "select" and 2 or 1)
    or (KEEPS_INTEGERS[fn] and "i32" or "f32")
  return in_order_of_inputs(new_map(fn, inputs, shape, dtype))
end

Value.map = map

---@param fn string
---@return fun(a: dnn.Operand): dnn.Value
local function unary(fn)
  return function(a) return map(fn, a) end
end

---@param fn string
---@return fun(a: dnn.Operand, b: dnn.Operand): dnn.Value
local function binary(fn)
  return function(a, b) return map(fn, a, b) end
end

Value.__unm, Value.abs, Value.sqrt = unary "neg", unary "abs", unary "sqrt"
Value.exp, Value.expm1 = unary "exp", unary "expm1"
Value.log, Value.log1p = unary "log", unary "log1p"
Value.tanh, Value.erf, Value.sin, Value.cos = unary "tanh", unary "erf", unary "sin", unary "cos"
Value.sigmoid = unary "sigmoid"
Value.normal_cdf, Value.normal_pdf = unary "normal_cdf", unary "normal_pdf"
Value.floor, Value.trunc, Value.isfinite = unary "floor", unary "trunc", unary "isfinite"
Value.__add, Value.__sub = binary "add", binary "sub"
Value.__mul, Value.__div = binary "mul", binary "div"
Value.maximum, Value.minimum = binary "max", binary "min"
Value.lt, Value.le, Value.eq, Value.ne = binary "lt", binary "le", binary "eq", binary "ne"

---@param a dnn.Operand
---@param b dnn.Operand
---@return dnn.Value
function Value.gt(a, b) return map("lt", b, a) end

---@param a dnn.Operand
---@param b dnn.Operand
---@return dnn.Value
function Value.ge(a, b) return map("le", b, a) end

---@param a dnn.Operand
---@param b dnn.Operand
---@return dnn.Value
function Value.__pow(a, b)
  if b == 2 then return map("mul", a, a) end
  if b == 0.5 then return map("sqrt", a) end
  return b == 1 and Value.of(a) or map("pow", a, b)
end

---@param yes dnn.Operand
---@param no dnn.Operand
---@return dnn.Value
function Value:where(yes, no) return map("select", self, yes, no) end

---@param low dnn.Operand
---@param high dnn.Operand
---@return dnn.Value
function Value:clamp(low, high) return self:maximum(low):minimum(high) end

---A new value with the same numbers, broadcast to `shape` and stored as `dtype`.
---@param shape? dnn.Shape
---@param dtype? dnn.Dtype
---@return dnn.Value
function Value:copy(shape, dtype)
  return new_map("copy", { self }, shape or self.shape, dtype or self.dtype)
end

---@param shape dnn.Shape
---@return dnn.Value
function Value:expand(shape)
  return shapes.equal(shape, self.shape) and self or in_order_of_inputs(self:copy(shape))
end

---A new value with the same numbers, in the same order.
---@param dtype? dnn.Dtype
---@return dnn.Value
function Value:alias(dtype) return in_order_of_inputs(self:copy(self.shape, dtype)) end

---Conversion to an integer dtype truncates and saturates.
---@param dtype dnn.Dtype
---@return dnn.Value
function Value:cast(dtype)
  if dtype == self.dtype then return self end
  local value = self
  if not shapes.IS_FLOAT[dtype] and self:is_float() then value = value:trunc() end
  if dtype == "u8" then value = value:clamp(0, 255) end
  return value:alias(dtype)
end

---As f32, or as f64 if it is that already.
---@return dnn.Value
function Value:widened() return self:cast(self.dtype == "f64" and "f64" or "f32") end

---Makes all readers see the same stored, rounded numbers, where they might have recomputed them.
---@return dnn.Value self
function Value:pin()
  self.pinned = true
  return self
end

-- The limit of core/tensor/sweep.h.
local MOST_FOLDED_LANES = 4096

---Whether a fold takes away just the innermost dimension in memory, and that is short.
---@param whole dnn.Value
---@param folded dnn.Shape
---@return boolean
local function folds_only_lanes(whole, folded)
  local lanes = whole:lanes() --[[@as integer]]
  return whole.shape[lanes] <= MOST_FOLDED_LANES
    and shapes.equal(folded, shapes.with(whole.shape, lanes, 1))
end

---@param value dnn.Value
---@param fn "sum"|"max"
---@param dims integer[]
---@return dnn.Value
local function fold(value, fn, dims)
  local shape = shapes.copy(value.shape)
  for _, dim in ipairs(dims) do
    shape[dim] = 1
  end
  local dtype = value:is_float() and "f32" or "i32"
  if value.dtype == "f64" then dtype = "f64" end
  if shapes.equal(shape, value.shape) then return value:cast(dtype) end
  return Value.new {
    kind = "fold",
    fn = fn,
    inputs = { value },
    shape = shape,
    dtype = dtype,
    is_lane_fold = folds_only_lanes(value, shape),
  }
end

---@param value dnn.Value
---@param dims integer[]
---@return dnn.Value?
local function sum_by_shortcut(value, dims)
  local a, b = value.inputs[1], value.inputs[2]
  if value:noted().find_sum then return value:noted().find_sum(dims) end
  if value.fn == "copy" and value:is_float() and shapes.equal(a.shape, value.shape) then
    return sum_by_shortcut(a, dims)
  end
  if value.fn ~= "mul" or not shapes.equal(a.shape, b.shape) then return nil end
  local of_a, of_b = a:noted().find_sum, b:noted().find_sum
  local sum = of_a and of_a(dims, b)
  if sum or not of_b then return sum end
  return of_b(dims, a)
end

---@param dims integer[]
---@return dnn.Value
function Value:sum(dims) return sum_by_shortcut(self, dims) or fold(self, "sum", dims) end

---@param dims integer[]
---@return dnn.Value
function Value:max(dims) return fold(self, "max", dims) end

---@param dims integer[]
---@return dnn.Value
function Value:mean(dims)
  local sum = self:sum(dims)
  return sum * (sum:count() / self:count())
end

---Sums over the dimensions along which `shape` was broadcast, as a gradient needs.
---@param shape dnn.Shape
---@return dnn.Value
function Value:sum_to(shape)
  if shapes.equal(shape, self.shape) then return self end
  local full = self:expand(shapes.broadcast(self.shape, shape) --[[@as dnn.Shape]])
  local dims = {}
  for dim, size in ipairs(full.shape) do
    if size ~= (shape[dim - #full.shape + #shape] or 1) then dims[#dims + 1] = dim end
  end
  return (#dims > 0 and full:sum(dims) or full):reshape(shape)
end
