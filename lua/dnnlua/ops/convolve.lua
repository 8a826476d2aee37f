-- Chooses the primitives that compute a convolution.
local primitive = require "dnnlua.ops.primitive"

local convolve = {}

---@param kind "conv"|"conv_data"|"conv_filter"
---@param a dnn.Value
---@param b dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape of the result
---@return dnn.Value
function convolve.run(kind, a, b, window, shape)
  local step = { kind = kind, window = window, tf32 = primitive.allows_tf32() }
  return (primitive.call(step, { a, b }, { { shape = shape, dtype = a.dtype } }))
end

---@param x dnn.Value
---@param w dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape of the result
---@return dnn.Value y
---@return fun(dy: dnn.Value): dnn.Value, dnn.Value backward gives dx and dw
function convolve.forward(x, w, window, shape)
  x, w = x:dense(), w:dense()
  return convolve.run("conv", x, w, window, shape),
    function(dy)
      dy = dy:dense()
      -- The filter's gradient comes first, so that the next sweep finds dx in the cache.
      local dw = convolve.run("conv_filter", x, dy, window, w.shape)
      return convolve.run("conv_data", dy, w, window, x.shape), dw
    end
end

return convolve
