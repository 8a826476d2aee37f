-- Arithmetic on shapes and strides. Shapes are never changed once made, so they may be shared.
local shapes = {}

shapes.MAX_RANK = 8

---@type table<string, number>
shapes.BYTES = { f64 = 8, f32 = 4, f16 = 2, bf16 = 2, i32 = 4, u8 = 1, bit = 1 / 8 }

---@type table<string, true>
shapes.IS_FLOAT = { f64 = true, f32 = true, f16 = true, bf16 = true }

---@param shape dnn.Shape
---@param first? integer
---@param last? integer
---@return integer
function shapes.count(shape, first, last)
  local count = 1
  for i = first or 1, last or #shape do
    count = count * shape[i]
  end
  return count
end

---@param a integer[]
---@param b integer[]
---@return boolean
function shapes.equal(a, b)
  if a == b then return true end
  if #a ~= #b then return false end
  for i = 1, #a do
    if a[i] ~= b[i] then return false end
  end
  return true
end

---@param shape dnn.Shape
---@return string
function shapes.format(shape) return "[" .. table.concat(shape, ", ") .. "]" end

local PRINTABLE = { __tostring = shapes.format, __metatable = false }

---A copy for users. It prints as its sizes, and is a plain list to all who ask for its metatable.
---@param shape dnn.Shape
---@return dnn.Shape
function shapes.printable(shape) return setmetatable(shapes.copy(shape), PRINTABLE) end

---@param shape integer[]
---@return integer[]
function shapes.copy(shape) return { table.unpack(shape) } end

---@param shape integer[]
---@param dim integer
---@param size integer
---@return integer[]
function shapes.with(shape, dim, size)
  local copy = shapes.copy(shape)
  copy[dim] = size
  return copy
end

---@param rank integer
---@param size integer
---@return integer[]
function shapes.filled(rank, size)
  local shape = {}
  for i = 1, rank do
    shape[i] = size
  end
  return shape
end

---@param list integer[]
---@param order integer[]
---@return integer[]
function shapes.permute(list, order)
  local result = {}
  for i, dim in ipairs(order) do
    result[i] = list[dim]
  end
  return result
end

---The dimensions from `first` to `last`.
---@param first integer
---@param last integer
---@return integer[]
function shapes.dims(first, last)
  local dims = {}
  for dim = first, last do
    dims[#dims + 1] = dim
  end
  return dims
end

local MEMORY_ORDERS = {}
for rank = 0, shapes.MAX_RANK do
  MEMORY_ORDERS[rank] = rank == 4 and { 1, 3, 4, 2 } or shapes.dims(1, rank)
end

---The dimensions from outermost to innermost in memory: as they read, except that NCHW is NHWC.
---@param rank integer
---@return integer[] dims which are not to be changed
function shapes.memory_order(rank) return MEMORY_ORDERS[rank] or shapes.dims(1, rank) end

---The strides of dense memory in that order, by default the order of a new tensor.
---@param shape dnn.Shape
---@param order? integer[]
---@return integer[]
function shapes.strides(shape, order)
  order = order or shapes.memory_order(#shape)
  local strides, step = shapes.copy(shape), 1
  for i = #order, 1, -1 do
    strides[order[i]] = step
    step = step * shape[order[i]]
  end
  return strides
end

---@param shape dnn.Shape
---@return integer[]
function shapes.row_major(shape) return shapes.strides(shape, shapes.dims(1, #shape)) end

---The order in which strides lay a shape out, or nil if that is a new tensor's. Dimensions that are
---broadcast or of size 1 stay where that has them.
---@param shape dnn.Shape
---@param strides integer[]
---@return integer[]?
function shapes.order_of(shape, strides)
  local usual, least, is_usual = shapes.memory_order(#shape), math.huge, true
  for _, dim in ipairs(usual) do
    if shape[dim] > 1 and strides[dim] ~= 0 then
      is_usual, least = is_usual and strides[dim] <= least, strides[dim]
    end
  end
  if is_usual then return nil end
  local slots, dims = {}, {}
  for slot, dim in ipairs(usual) do
    if shape[dim] > 1 and strides[dim] ~= 0 then
      slots[#slots + 1], dims[#dims + 1] = slot, dim
    end
  end
  table.sort(
    dims,
    function(a, b) return strides[a] > strides[b] or strides[a] == strides[b] and a < b end
  )
  local order = shapes.copy(usual)
  for i, slot in ipairs(slots) do
    order[slot] = dims[i]
  end
  return order
end

---Whether two sets of strides reach the same elements of `shape`.
---@param shape dnn.Shape
---@param a integer[]
---@param b integer[]
---@return boolean
function shapes.same_strides(shape, a, b)
  for i = 1, #shape do
    if shape[i] > 1 and a[i] ~= b[i] then return false end
  end
  return true
end

---The shape to which both broadcast, aligned at their last dimensions, or nil.
---@param a dnn.Shape
---@param b dnn.Shape
---@return dnn.Shape?
function shapes.broadcast(a, b)
  if a == b then return a end
  if #a < #b then
    a, b = b, a
  end
  local result = a
  for i = 1, #b do
    local dim, size = #a - #b + i, b[i]
    if a[dim] == 1 and size > 1 then
      result = shapes.with(result, dim, size)
    elseif size > 1 and size ~= a[dim] then
      return nil
    end
  end
  return result
end

---Whether shapes with the same number of elements differ only by 1s at the start.
---@param a dnn.Shape
---@param b dnn.Shape
---@return boolean
function shapes.differ_by_leading_ones(a, b)
  for i = 0, math.min(#a, #b) - 1 do
    if a[#a - i] ~= b[#b - i] then return false end
  end
  return true
end

---The strides with which a tensor is read when it is broadcast to `rank` dimensions.
---@param shape dnn.Shape
---@param strides integer[]
---@param rank integer
---@return integer[]
function shapes.broadcast_strides(shape, strides, rank)
  local result = {}
  for dim = 1, rank do
    local own = dim - rank + #shape
    result[dim] = own >= 1 and shape[own] > 1 and strides[own] or 0
  end
  return result
end

---The strides that show the same memory in the shape `wanted`, or nil if that takes a copy.
---@param shape dnn.Shape
---@param strides integer[]
---@param wanted dnn.Shape
---@return integer[]?
function shapes.reshaped_strides(shape, strides, wanted)
  local result = shapes.filled(#wanted, 1)
  local dim, step, left = #shape, 1, 1 -- `left` elements lie `step` apart, and are not yet placed
  for i = #wanted, 1, -1 do
    while left % wanted[i] ~= 0 do
      if left == 1 then
        step = strides[dim]
      elseif shape[dim] > 1 and strides[dim] ~= step * left then
        return nil
      end
      left, dim = left * shape[dim], dim - 1
    end
    result[i], step, left = step, step * wanted[i], left // wanted[i]
  end
  return result
end

---Dense strides, as near to the given ones as can be, under which `shape` can be seen as `wanted`.
---The dimensions that the reshape joins or splits come together, and such runs keep their order.
---@param shape dnn.Shape
---@param strides integer[]
---@param wanted dnn.Shape
---@return integer[]
function shapes.strides_to_reshape(shape, strides, wanted)
  local is_boundary, runs, run = {}, {}, nil
  for dim = 1, #wanted do
    is_boundary[shapes.count(wanted, 1, dim)] = true
  end
  for dim, size in ipairs(shape) do
    if not run then
      run = { dims = {}, stride = math.huge }
      table.insert(runs, run)
    end
    table.insert(run.dims, dim)
    if size > 1 then run.stride = strides[dim] end
    if is_boundary[shapes.count(shape, 1, dim)] then run = nil end
  end
  table.sort(
    runs,
    function(a, b) return a.stride > b.stride or a.stride == b.stride and a.dims[1] < b.dims[1] end
  )
  local order = {}
  for _, each in ipairs(runs) do
    table.move(each.dims, 1, #each.dims, #order + 1, order)
  end
  return shapes.strides(shape, order)
end

---The shape that has one number for each channel of `shape`.
---@param shape dnn.Shape
---@param dim? integer that of the channels, if it is not the second
---@return dnn.Shape
function shapes.per_channel(shape, dim)
  return shapes.with(shapes.filled(#shape, 1), dim or 2, shape[dim or 2])
end

---Whether `shape` broadcasts to that of `whole`'s channels.
---@param shape dnn.Shape
---@param whole dnn.Shape
---@param dim? integer
---@return boolean
function shapes.is_per_channel(shape, whole, dim)
  local channels = shapes.per_channel(whole, dim)
  return #whole >= 2 and shapes.equal(shapes.broadcast(shape, channels) or {}, channels)
end

return shapes
