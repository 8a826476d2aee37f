-- How ops reach the primitives: in which dtype, and with what layout.
local Value = require "dnnlua.graph.value"
local devices = require "dnnlua.device"
local precision = require "dnnlua.device.precision"
local shapes = require "dnnlua.graph.shape"
local trace = require "dnnlua.graph.trace"

local primitive = {}

---The dtype in which a convolution or matrix product of `x` runs.
---@param x dnn.Value
---@return dnn.Dtype
function primitive.product_dtype(x)
  local half = trace.active and precision.HALF[trace.active.precision]
  return x.dtype ~= "f64" and half or x.dtype
end

---@return boolean
function primitive.allows_tf32() return trace.active ~= nil and trace.active.precision == "tf32" end

---Calls a primitive. The CPU's have no 16-bit forms, so there it rounds around the f32 one.
---@param step table
---@param inputs (dnn.Value|false)[]
---@param results dnn.ResultSpec[]
---@param arrange? fun(input: dnn.Value): dnn.Value lays an input out; the default is dense
---@return dnn.Value ...
function primitive.call(step, inputs, results, arrange)
  local device
  for _, input in ipairs(inputs) do
    device = device or input and input.device
  end
  local function is_emulated(dtype) return shapes.BYTES[dtype] == 2 and not devices.is_gpu(device) end
  local operands, dtypes = {}, {}
  for i, input in ipairs(inputs) do
    operands[i] = input
      and (arrange or Value.dense)(is_emulated(input.dtype) and input:pin():widened() or input)
  end
  for i, result in ipairs(results) do
    dtypes[i] = result.dtype
    if is_emulated(result.dtype) then result.dtype = "f32" end
  end
  local values = {}
  for i, value in ipairs(Value.call(step, operands, results)) do
    values[i] = value.dtype == dtypes[i] and value or value:cast(dtypes[i]):pin()
  end
  return table.unpack(values)
end

---A dense tensor's memory as [outer, size of `dim`, inner].
---@param shape dnn.Shape
---@param dim integer
---@return dnn.Shape
local function around(shape, dim)
  local inner = shapes.strides(shape)[dim]
  return { shapes.count(shape) // (shape[dim] * inner), shape[dim], inner }
end

---Calls a primitive that works along one dimension.
---@param step table
---@param x dnn.Value
---@param dim integer
---@param size integer of the result along `dim`
---@param dtype dnn.Dtype of the result
---@param ... dnn.Value its other inputs
---@return dnn.Value
function primitive.along(step, x, dim, size, dtype, ...)
  local from, shape = around(x.shape, dim), shapes.with(x.shape, dim, size)
  local source = x:dense():view(from, shapes.row_major(from), 0)
  local result = { shape = shape, dtype = dtype, seen_as = around(shape, dim) }
  return Value.call(step, { source, ... }, { result })[1]
end

---@param kind dnn.ConvKind
---@param a dnn.Value
---@param b dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape of the result
---@param seen_as? dnn.Shape what the primitive takes the result's shape to be
---@return dnn.Value
function primitive.convolution(kind, a, b, window, shape, seen_as)
  local step = { kind = kind, window = window, tf32 = primitive.allows_tf32() }
  local result = { shape = shape, dtype = a.dtype, seen_as = seen_as }
  return (primitive.call(step, { a, b }, { result }))
end

return primitive
