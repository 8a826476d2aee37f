-- Brings a tensor's numbers to Lua.
local checks = require "dnnlua.tensor.checks"
local core = require "dnnlua.core"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

local host = {}

---@param tensor dnn.Tensor
local function check_is_readable(tensor)
  if trace.active then
    errors.raise(
      "a tensor cannot be read inside dnn.compile, which runs the function only to trace it; "
        .. "return the tensor and read it outside, or choose between values with where()"
    )
  end
  if state.of(tensor).cell.trace then state.value(tensor) end -- raises, since that trace is over
  checks.verify()
end

---@param tensor dnn.Tensor
---@return dnn.Tensor
local function on_cpu(tensor)
  check_is_readable(tensor)
  if not devices.is_gpu(state.of(tensor).device) then return tensor end
  return state.transfer(tensor, devices.get "cpu")
end

---All elements as one list, in row-major order.
---@param tensor dnn.Tensor
---@return number[]
function host.numbers(tensor) return core.to_numbers(on_cpu(tensor)) end

---All elements as little-endian bytes, in row-major order.
---@param tensor dnn.Tensor
---@return string
function host.tobytes(tensor) return core.to_bytes(on_cpu(tensor)) end

---The number in a tensor of one element.
---@param tensor dnn.Tensor
---@return number
function host.item(tensor)
  local shape = state.of(tensor).shape
  if shapes.count(shape) ~= 1 then
    errors.raise("item needs a tensor of one element, not %s; use totable", shapes.format(shape))
  end
  check_is_readable(tensor)
  return core.first_number(tensor)
end

---Nested tables of numbers, or a number for a tensor without dimensions.
---@param tensor dnn.Tensor
---@return any
function host.totable(tensor)
  local list, shape = host.numbers(tensor), state.of(tensor).shape
  for dim = #shape, 1, -1 do
    local groups, size = {}, shape[dim]
    for first = 1, #list, size do
      groups[#groups + 1] = table.move(list, first, first + size - 1, 1, {})
    end
    list = groups
  end
  return list[1]
end

return host
