-- States a convolution as calls of the primitives. Tensor cores want many channels, in multiples of
-- 16 bytes, so some convolutions are restated as others that give the same numbers faster.
local Value = require "dnnlua.graph.value"
local attach = require "dnnlua.compile.attach"
local centre = require "dnnlua.ops.shortcuts.centre"
local packing = require "dnnlua.ops.shortcuts.packing"
local padding = require "dnnlua.ops.shortcuts.padding"
local primitive = require "dnnlua.ops.primitive"
local shapes = require "dnnlua.graph.shape"
local switches = require "dnnlua.compile.switches"
local trace = require "dnnlua.graph.trace"
local windows = require "dnnlua.ops.window"

local call = primitive.convolution

local convolve = {}

---@alias dnn.ConvBackward fun(dy: dnn.Value): dnn.Value, dnn.Value gives dx and dw
---@alias dnn.ConvKind "conv"|"conv_data"|"conv_filter"

---One of the three forms, with zero channels added where they make it faster.
---@param kind dnn.ConvKind
---@param a dnn.Value
---@param b dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape of the result
---@return dnn.Value
function convolve.run(kind, a, b, window, shape)
  local groups, filters = window.groups, kind == "conv_filter" and shape or b.shape
  local images = a:count() + (kind == "conv_filter" and b:count() or shapes.count(shape))
  local is_product = groups * filters[3] * filters[4] * window.stride[1] * window.stride[2] == 1
  local pads = padding.pays(a.dtype, images)
    and not (is_product and padding.is_thin(a, filters[2], filters[1]))
  if not pads then return call(kind, a, b, window, shape) end
  local inputs, outputs = padding.fast_widths(filters, groups, a.dtype)
  local padded = padding.padded
  if kind == "conv_filter" then
    local x, dy = padded(a, 2, groups, inputs), padded(b, 2, groups, outputs)
    local dw = call(kind, x, dy, window, { groups * outputs, inputs, shape[3], shape[4] })
    return padding.resized(padding.resized(dw, 2, 1, shape[2]), 1, groups, shape[1] // groups)
  end
  local from, to = inputs, outputs
  if kind == "conv_data" then
    from, to = outputs, inputs
  end
  local w = padded(padded(b, 2, 1, inputs), 1, groups, outputs)
  local result =
    call(kind, padded(a, 2, groups, from), w, window, shapes.with(shape, 2, groups * to))
  return padding.resized(result, 2, groups, shape[2] // groups)
end

---@param x dnn.Value
---@param w dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape
---@return dnn.Value y
---@return fun(dy: dnn.Value): dnn.Value backward gives dw
local function direct(x, w, window, shape)
  local dense = x:dense()
  return convolve.run("conv", dense, w, window, shape),
    function(dy)
      -- If x is a copy whose source has changed since, the copy has to be made after all.
      local kept = dense:root().superseded and x:dense() or dense
      return convolve.run("conv_filter", kept, dy, window, w.shape)
    end
end

---Images or 1x1 filters as a matrix, with a column for each channel.
---@param x dnn.Value
---@return dnn.Value
function convolve.matrix(x)
  local channels = x.shape[2]
  return x:dense():view({ x:count() // channels, channels }, { channels, 1 }, 0)
end

---@param matrix dnn.Value
---@return dnn.Value
local function as_batch(matrix)
  local _, strides, offset = matrix:layout()
  return matrix:view({ 1, matrix.shape[1], matrix.shape[2] }, { 0, strides[1], strides[2] }, offset)
end

---The product of two matrices, as a new value of any shape that has the same memory.
---@param a dnn.Value
---@param b dnn.Value
---@param shape? dnn.Shape
---@param dtype? dnn.Dtype
---@return dnn.Value
function convolve.product(a, b, shape, dtype)
  local seen_as = { 1, a.shape[1], b.shape[2] }
  local result =
    { shape = shape or { a.shape[1], b.shape[2] }, dtype = dtype or a.dtype, seen_as = seen_as }
  return (
    primitive.call(
      { kind = "matmul", tf32 = primitive.allows_tf32() },
      { a, b },
      { result },
      as_batch
    )
  )
end

---a b * factor + c d, in one kernel if the backend has one.
---@param matrices dnn.Value[] a, b, c and d
---@param factor? dnn.Value one f32
---@param shape dnn.Shape of the result
---@return dnn.Value
function convolve.sum_of_products(matrices, factor, shape)
  local a, b, c, d = table.unpack(matrices)
  local inputs = { as_batch(a), as_batch(b), as_batch(c), as_batch(d) }
  inputs[5] = factor ~= nil and factor:dense():view({ 1 }, { 1 }, 0)
  local seen_as = { 1, a.shape[1], b.shape[2] }
  local result = { shape = shape, dtype = a.dtype, seen_as = seen_as, position = 3 }
  local sum = Value.call({ kind = "matmul_sum" }, inputs, { result })[1]
  if attach.has_kernel(a.device, (attach.with_prologues(sum.inputs[1], {})), {}) then return sum end
  local first = convolve.product(a, b, shape)
  if factor then first = first * factor end
  return first + convolve.product(c, d, shape)
end

---@param window dnn.Window
---@return boolean
function convolve.is_pointwise(window)
  local reach = math.max(window.size[1], window.size[2], window.stride[1], window.stride[2])
  return window.groups == 1 and reach == 1 and math.max(table.unpack(window.pad_before)) == 0
end

---Kernels can take batch norm's sums as they go, given a centre. One that ignores the padding is
---only near the mean if the filter fits within the image.
---@param y dnn.Value
---@param x dnn.Value
---@param w dnn.Value
---@param window dnn.Window
local function offer_centre(y, x, w, window)
  if not (trace.active and math.max(x:count(), y:count()) >= switches.large) then return end
  -- A depthwise kernel sums in one level, which 0 as a centre would not suit.
  local is_depthwise = window.groups == w.shape[1] and w.shape[2] == 1
  if not is_depthwise then
    if centre.can_be_zero(y) then y:note { find_centre = centre.zero } end
    return
  end
  for axis = 1, 2 do
    if x.shape[axis + 2] < windows.span(window, axis) + window.stride[axis] - 1 then return end
  end
  local function find_centre()
    if x:root().superseded or w:root().superseded then return nil end
    return centre.of_depthwise(x, w)
  end
  y:note { find_centre = find_centre }
end

---@param x dnn.Value
---@param w dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape of the result
---@return dnn.Value y
---@return dnn.ConvBackward backward
function convolve.forward(x, w, window, shape)
  w = w:dense()
  local y, backward = (packing.suits(w, window) and packing.convolve or direct)(x, w, window, shape)
  offer_centre(y, x, w, window)
  local input_shape = x.shape
  return y,
    function(dy)
      dy = dy:dense()
      -- dw comes first, so that the next sweep finds dx in the cache.
      local dw, dx = backward(dy)
      return dx or convolve.run("conv_data", dy, w, window, input_shape), dw
    end
end

return convolve
