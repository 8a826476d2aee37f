-- A first layer has too few channels for tensor cores. So the filter's whole width, and as many
-- rows as the stride skips, become channels; and neighbouring outputs are computed together, as
-- more filters.
local Value = require "dnnlua.graph.value"
local padding = require "dnnlua.ops.shortcuts.padding"
local primitive = require "dnnlua.ops.primitive"
local shapes = require "dnnlua.graph.shape"
local windows = require "dnnlua.ops.window"

local call = primitive.convolution

local packing = {}

-- A first layer that grows its input this much costs little more than writing its result.
local CHEAP_GROWTH = 3

---Memory seen in row-major order under another shape.
---@param x dnn.Value dense
---@param shape dnn.Shape
---@return dnn.Value
local function memory_as(x, shape) return x:view(shape, shapes.row_major(shape), 0) end

---The reverse: a row-major value's memory as a tensor's.
---@param x dnn.Value
---@param shape dnn.Shape
---@return dnn.Value
local function memory_of(x, shape) return x:view(shape, shapes.strides(shape), 0) end

---@param like dnn.Value
---@param shape dnn.Shape
---@return dnn.Value
local function zeros(like, shape) return Value.blank(shape, like.dtype, like.device):assign(0) end

---@param number integer
---@return integer
local function round_up(number) return (number + 7) // 8 * 8 end

---The image's rows, zero-padded, cut into overlapping runs that become the channels of a new image.
---@param x dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape of the new image
---@param step integer the pixels from one run to the next
---@return dnn.Value
local function cut_runs(x, window, shape, step)
  local channels, stack = x.shape[2], window.stride[1]
  local length, top, left = shape[2] // stack, window.pad_before[1], window.pad_before[2]
  local margin = round_up(left) -- keeps the rows aligned
  local reach = margin - left + (shape[4] - 1) * step + (length + channels - 1) // channels
  local height, width =
    math.max(shape[3] * stack, top + x.shape[3]), round_up(math.max(reach, margin + x.shape[4]))
  local padded = zeros(x, { x.shape[1], channels, height, width })
  padded = padded:narrow(3, top + 1, x.shape[3]):narrow(4, margin + 1, x.shape[4]):assign(x)
  local row = width * channels
  local runs = padded:view(
    { shape[1], shape[3], shape[4], stack, length },
    { height * row, stack * row, step * channels, row, 1 },
    (margin - left) * channels
  )
  return memory_of(runs:copy(), shape)
end

---The pixels that the filters of one run reach across.
---@param window dnn.Window
---@param step integer
---@return integer
local function reach_of_run(window, step) return windows.span(window, 2) + step - window.stride[2] end

---The steps that cover that reach.
---@param window dnn.Window
---@param step integer
---@return integer
local function count_pieces(window, step) return (reach_of_run(window, step) + step - 1) // step end

---Whether the image's gradient is better taken from that of the runs. Long runs take much memory,
---and small filters gain too little for their partial sums to be rounded to 16 bits.
---@param window dnn.Window
---@param step integer
---@param dtype dnn.Dtype
---@return boolean
local function is_worth_joining(window, step, dtype)
  local is_small = window.size[1] * window.size[2] <= 9 and (dtype == "bf16" or dtype == "f16")
  return not is_small and count_pieces(window, step) <= 48
end

---The gradient of `cut_runs`: each pixel gets the sum of its places in the runs that overlap it.
---@param runs dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape of the image
---@param step integer
---@return dnn.Value
local function join_runs(runs, window, shape, step)
  local images, channels, stack = shape[1], shape[2], window.stride[1]
  local length, top, left = runs.shape[2] // stack, window.pad_before[1], window.pad_before[2]
  local height = math.max(runs.shape[3], (top + shape[3] + stack - 1) // stack)
  local across = math.max(runs.shape[4], (left + shape[4] + step - 1) // step)

  -- A run is some pieces of one step each. Zeros stand for the runs that are missing at the edges.
  local piece, pieces = step * channels, count_pieces(window, step)
  local room = round_up(math.max(length, pieces * piece))
  local whole = zeros(runs, { images, height, pieces - 1 + across, stack, room })
  local known = { images, runs.shape[3], runs.shape[4], stack, length }
  local by = shapes.row_major(whole.shape)
  whole = whole:view(known, by, (pieces - 1) * by[3]):assign(memory_as(runs, known))

  -- A run's first piece covers the same pixels as the second piece of the run before, and so on.
  local function term(number)
    local offset = (pieces - number) * by[3] + (number - 1) * piece
    local sizes = { images, height, stack, across, piece }
    return whole:view(sizes, { by[1], by[2], by[4], by[3], 1 }, offset)
  end
  local sum = term(1):widened()
  for number = 2, pieces do
    sum = sum + term(number)
  end
  local padded = { images, channels, height * stack, across * step }
  local image = memory_of(sum:copy(nil, runs.dtype), padded)
  return image:narrow(3, top + 1, shape[3]):narrow(4, left + 1, shape[4])
end

---@param x dnn.Value
---@param w dnn.Value
---@param window dnn.Window
---@param shape dnn.Shape
---@return dnn.Value y
---@return fun(dy: dnn.Value): dnn.Value, dnn.Value? backward gives dw, and dx if that pays
function packing.convolve(x, w, window, shape)
  local filters, channels, rows, columns = table.unpack(w.shape)
  local stack, stride, together = window.stride[1], window.stride[2], 1
  while shape[4] % (2 * together) == 0 and 2 * together * filters <= 128 do
    together = 2 * together
  end
  local step = together * stride
  local length = round_up(reach_of_run(window, step) * channels)
  local height = (rows + stack - 1) // stack
  local down, across = table.unpack(window.dilation)
  local output = { shape[1], together * filters, shape[3], shape[4] // together }
  local runs = cut_runs(
    x,
    window,
    { shape[1], stack * length, shape[3] + (height - 1) * down, output[4] },
    step
  )

  -- Each filter stands in the new ones once for each of those outputs, shifted along its run.
  local copies, size = { together, filters, rows, columns, channels }, height * stack * length
  local strides = { filters * size + stride * channels, size, length, across * channels, 1 }
  local wide = zeros(w, { output[2], stack * length, height, 1 })
  wide = wide:view(copies, strides, 0):assign(memory_as(w, shapes.with(copies, 1, 1)))

  local column = windows.new({ height, 1 }, { stride = 1, pad = 0, dilation = { down, 1 } })
  local input_shape = x.shape
  local y = call("conv", runs, wide, column, shape, output)
  y.is_cheap = y:count() >= CHEAP_GROWTH * runs:count()
  return y,
    function(dy)
      local wide_dy = memory_of(dy, output)
      local dwide = call("conv_filter", runs, wide_dy, column, wide.shape)
      local dw = memory_of(dwide:view(copies, strides, 0):sum({ 1 }):dense(), w.shape)
      if not is_worth_joining(window, step, dy.dtype) then return dw end
      local druns = call("conv_data", wide_dy, wide, column, runs.shape)
      return dw, join_runs(druns, window, input_shape, step)
    end
end

---@param w dnn.Value
---@param window dnn.Window
---@return boolean
function packing.suits(w, window)
  -- A run holds the gaps of a dilated filter too, and stacked rows must be neighbours.
  local is_narrow = w.shape[2] * window.dilation[2] <= 4 and w.shape[4] > 1
  local can_stack = window.dilation[1] == 1 or window.stride[1] == 1
  return window.groups == 1 and is_narrow and can_stack and padding.is_for_tensor_cores(w.dtype)
end

return packing
