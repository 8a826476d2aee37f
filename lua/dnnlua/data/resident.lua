-- A source whose examples all stay in the device's memory. A raw batch is only their indices.
local core = require "dnnlua.core"
local state = require "dnnlua.tensor.state"

---@class dnn.Resident: dnn.Source
---@field package inputs dnn.Tensor on the CPU
---@field package labels dnn.Tensor
---@field package copies table<dnn.Device, { inputs: dnn.Tensor, labels: dnn.Tensor }>
local Resident = {}
Resident.__index = Resident

local INDEX_BYTES = 4
local UNCHECKED = { checked = false }

---Takes over two tensors on the CPU.
---@param inputs dnn.Tensor [N, ...]
---@param labels dnn.Tensor [N, ...]
---@return dnn.Resident
function Resident.new(inputs, labels)
  return setmetatable({
    count = #inputs,
    shape = { table.unpack(inputs.shape, 2) },
    dtype = inputs.dtype,
    inputs = inputs,
    labels = labels,
    copies = { [inputs.device] = { inputs = inputs, labels = labels } },
  }, Resident)
end

---@param order dnn.Tensor
---@param size integer
---@param device dnn.Device
---@return fun(): dnn.Tensor?
function Resident:feed(order, size, device)
  self.copies[device] = self.copies[device]
    or { inputs = self.inputs:to(device), labels = self.labels:to(device) }
  local left, offset = #order, 0
  -- Nothing writes to the order, so a bare view will do, at a fraction of the cost of `slice`.
  local view = { buffer = state.transfer(order, device), dtype = "i32", strides = { 1 } }
  return function()
    if left <= 0 then return nil end
    view.shape, view.offset = { math.min(size, left) }, offset
    left, offset = left - size, offset + size * INDEX_BYTES
    return core.view(view)
  end
end

---@param indices dnn.Tensor
---@return dnn.Tensor inputs
---@return dnn.Tensor labels
function Resident:unpack(indices)
  local kept = self.copies[indices.device]
  return kept.inputs:index_select(1, indices, UNCHECKED),
    kept.labels:index_select(1, indices, UNCHECKED)
end

return Resident
