-- Tensor cores read 16 bytes of a pixel at a time, so a convolution with other channel counts gets
-- slower kernels, or is copied by the library before each of its three forms. Here its tensors get
-- zero channels instead: once each, and written by the sweep that computes them.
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
---@param elements number of a layer's activations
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

---As `resized`, in both dimensions. A matrix that lies column by column stays so.
---@param matrix dnn.Value
---@param rows integer
---@param columns integer
---@return dnn.Value
function padding.resized_matrix(matrix, rows, columns)
  if shapes.equal(matrix.shape, { rows, columns }) then return matrix end
  local _, strides = matrix:layout()
  if strides[1] == 1 and strides[2] > 1 then
    return padding.resized_matrix(matrix:transpose(1, 2), columns, rows):transpose(1, 2)
  end
  return padding.resized(padding.resized(matrix, 2, 1, columns), 1, 1, rows)
end

---As `resized`, but a trace makes each only once.
---@param value dnn.Value
---@param dim integer
---@param groups integer
---@param width integer
---@return dnn.Value
function padding.padded(value, dim, groups, width)
  local notes = trace.active.notes
  notes[padding] = notes[padding] or {}
  local known, key = notes[padding], table.concat({ value.id, dim, groups, width }, " ")
  known[key] = known[key] or padding.resized(value, dim, groups, width)
  return known[key]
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

---The widths at which rows are best multiplied by a matrix. Padding copies the matrix, which many
---rows repay. So does one long sum, since cuBLASLt's kernels for odd widths do not share it out.
---@param rows integer
---@param inputs integer
---@param outputs integer
---@param dtype dnn.Dtype
---@return integer inputs
---@return integer outputs
function padding.product_widths(rows, inputs, outputs, dtype)
  local MANY_ROWS, LONG_SUM = 512, 1024
  local longest = autograd.enabled and math.max(rows, inputs, outputs) or inputs
  local has_many = rows >= MANY_ROWS and padding.pays(dtype, rows * math.max(inputs, outputs))
  local has_long = longest >= LONG_SUM and padding.pays(dtype, math.huge)
  local has_vector = math.min(rows, inputs, outputs) == 1 -- Those have kernels of their own.
  if has_vector or not (has_many or has_long) then return inputs, outputs end
  return padding.fast_widths({ outputs, inputs }, 1, dtype)
end

return padding
