-- Tensor cores read 16 bytes of a pixel at a time, so a convolution or a matrix product with other
-- channel counts gets slower kernels, or is copied by the library before each of its three forms.
-- Here its tensors get zero channels instead: once each, and by the sweep that computes them.
local Value = require "dnnlua.graph.value"
local autograd = require "dnnlua.tensor.autograd"
local primitive = require "dnnlua.ops.primitive"
local shapes = require "dnnlua.graph.shape"
local switches = require "dnnlua.compile.switches"
local trace = require "dnnlua.graph.trace"

local padding = {}

---@param dtype dnn.Dtype
---@return boolean
function padding.is_for_tensor_cores(dtype)
  if dtype == "f64" then return switches.restates_f64 end
  return dtype ~= "f32" or primitive.allows_tf32()
end

---@param dtype dnn.Dtype
---@param elements integer of a layer's activations
---@return boolean
function padding.pays(dtype, elements)
  return trace.active ~= nil
    and padding.is_for_tensor_cores(dtype)
    and elements >= switches.large // 8
end

---Some entries of each of the groups along a dimension. With several, that dimension becomes two.
---@param value dnn.Value
---@param dim integer
---@param groups integer
---@param first integer
---@param length integer
---@return dnn.Value
local function of_each_group(value, dim, groups, first, length)
  if groups == 1 then return value:narrow(dim, first, length) end
  local _, strides, offset = value:layout()
  local width, own = value.shape[dim] // groups, strides[dim]
  local order = { 1, 3, 4, 2 }
  local shape, steps = {}, {}
  for _, each in ipairs(order) do
    table.insert(shape, each == dim and groups or value.shape[each])
    table.insert(steps, each == dim and own * width or strides[each])
    if each == dim then
      shape[#shape + 1], steps[#steps + 1] = length, own
    end
  end
  return value:view(shape, steps, offset + (first - 1) * own)
end

---Gives each group along a dimension that many entries, by dropping its last ones or adding zeros.
---@param value dnn.Value
---@param dim integer
---@param groups integer
---@param width integer
---@return dnn.Value
function padding.resized(value, dim, groups, width)
  local own = value.shape[dim] // groups
  if own == width then return value end
  local kept = math.min(own, width)
  local source = of_each_group(value, dim, groups, 1, kept)
  if groups == 1 and width < own then return source end
  local result =
    Value.blank(shapes.with(value.shape, dim, groups * width), value.dtype, value.device)
  if width > own then
    result = of_each_group(result, dim, groups, own + 1, width - own):assign(0)
  end
  return of_each_group(result, dim, groups, 1, kept):assign(source)
end

---@param key any[]
---@param make fun(): dnn.Value
---@return dnn.Value value which a trace makes only once
local function once(key, make)
  local notes, name = trace.active.notes, table.concat(key, " ")
  local known = notes[padding] or {}
  notes[padding], known[name] = known, known[name] or make()
  return known[name]
end

---As `resized`, but a trace makes each only once.
---@param value dnn.Value
---@param dim integer
---@param groups integer
---@param width integer
---@return dnn.Value
function padding.padded(value, dim, groups, width)
  return once(
    { value.id, dim, groups, width },
    function() return padding.resized(value, dim, groups, width) end
  )
end

---@param matrix dnn.Value
---@return boolean
function padding.lies_by_columns(matrix)
  local _, strides = matrix:layout()
  return strides[1] == 1 and strides[2] > 1
end

---Adds zeros below a matrix and to its right, once for all its uses. It lies as it did.
---@param matrix dnn.Value
---@param rows integer
---@param columns integer
---@return dnn.Value
function padding.padded_matrix(matrix, rows, columns)
  local height, width = matrix.shape[1], matrix.shape[2]
  if height == rows and width == columns then return matrix end
  if padding.lies_by_columns(matrix) then
    return padding.padded_matrix(matrix:transpose(1, 2), columns, rows):transpose(1, 2)
  end
  local root, strides, offset = matrix:layout()
  return once({ root.id, offset, strides[1], strides[2], height, width, rows, columns }, function()
    local result = Value.blank({ rows, columns }, matrix.dtype, matrix.device)
    if rows > height then result = result:narrow(1, height + 1, rows - height):assign(0) end
    if columns > width then result = result:narrow(2, width + 1, columns - width):assign(0) end
    return result:narrow(1, 1, height):narrow(2, 1, width):assign(matrix)
  end)
end

---The widths of a group's input and output at which a convolution is fast.
---@param filters dnn.Shape
---@param groups integer
---@param dtype dnn.Dtype
---@return integer inputs
---@return integer outputs
function padding.fast_widths(filters, groups, dtype)
  local inputs, outputs = filters[2], filters[1] // groups
  local quantum = dtype == "f32" and 4 or 8
  local function round_up(width) return (width + quantum - 1) // quantum * quantum end
  if groups > 1 and inputs <= 4 then return inputs, outputs end -- Tensor cores are of no use.
  if groups == 1 or math.max(inputs, outputs) > 32 then
    return round_up(inputs), round_up(outputs)
  end
  -- The kernels for narrow groups take only equal widths that are powers of two.
  local width = 8
  while width < math.max(inputs, outputs) do
    width = 2 * width
  end
  return width, width
end

---Whether a product is faster as it is, because its matrix is so thin that multiplying by it takes
---less time than copying the activations of its odd sides. Only timing finds the kernels for that.
---@param x dnn.Value the activations that it reads, of either side
---@param inputs integer
---@param outputs integer
---@return boolean
function padding.is_thin(x, inputs, outputs)
  -- These widths are where the two ways took equally long on an H100.
  local TINY, NARROW, THIN, THIN_IF_BOTH_ODD, WIDEST = 16, 32, 128, 160, 512
  -- A product that follows a sweep usually leads to another, and sweeps can read and write padded
  -- tensors. They need a copy only if something else wants those tensors dense.
  if x:original():root().kind == "map" or not trace.active.is_tuned then return false end
  local wide_inputs, wide_outputs = padding.fast_widths({ outputs, inputs }, 1, x.dtype)
  local lesser, greater = math.min(inputs, outputs), math.max(inputs, outputs)
  if greater > WIDEST then return false end
  if wide_inputs > inputs and wide_outputs > outputs then
    return greater > TINY and lesser <= THIN_IF_BOTH_ODD
  end
  local function outweighs(odd, other)
    return odd > NARROW and other <= THIN or odd > TINY and other <= NARROW
  end
  return wide_inputs > inputs and outweighs(inputs, outputs)
    or wide_outputs > outputs and outweighs(outputs, inputs)
end

---The least number of multiplications at which padding pays. Inference has only one product to
---repay it, not three.
---@param is_costly boolean
---@return integer
local function least_work(is_costly)
  local work = is_costly and 32 * switches.large or switches.large // 2
  return autograd.enabled and work or 6 * work
end

---The widths at which rows are best multiplied by a matrix. A vector has kernels of its own.
---@param x dnn.Value [..., inputs]
---@param outputs integer
---@return integer inputs
---@return integer outputs
function padding.product_widths(x, outputs)
  local FEW_ROWS, TILE_ROWS = 32, 64
  local dtype, inputs = x.dtype, x.shape[#x.shape]
  local rows = x:count() // inputs
  local may_pad = trace.active and padding.is_for_tensor_cores(dtype)
  if not may_pad or math.min(rows, inputs, outputs) == 1 then return inputs, outputs end
  if padding.is_thin(x, inputs, outputs) then return inputs, outputs end
  local wide_inputs, wide_outputs = padding.fast_widths({ outputs, inputs }, 1, dtype)
  -- Odd inputs take more launches to pad than odd outputs do. But only timing finds good kernels
  -- for their gradients: cuBLASLt's first choice can be many times slower.
  local is_costly = wide_inputs > inputs and (trace.active.is_tuned or not autograd.enabled)
  -- With few rows, copying the matrix takes as long as the product. Only a gradient that sums over
  -- odd outputs is slower still.
  if rows < FEW_ROWS and (is_costly or not autograd.enabled) then return inputs, outputs end
  local work = math.max(rows, TILE_ROWS) * inputs * outputs
  if work < least_work(is_costly) then return inputs, outputs end
  return wide_inputs, wide_outputs
end

return padding
