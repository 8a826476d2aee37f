-- The last step from a stored input to a net's: (x - mean) / std, in f32.
local create = require "dnnlua.tensor.create"
local errors = require "dnnlua.util.errors"
local host = require "dnnlua.tensor.host"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.compile.shape"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.compile.trace"

---One number, one for each channel, or a tensor with the shape of an input.
---@alias dnn.Levels number|number[]|dnn.Tensor

---@class dnn.NormalizeOptions
---@field mean? dnn.Levels 0 by default
---@field std? dnn.Levels 1 by default

---@class dnn.Normalization
---@field mean number|dnn.Tensor a tensor is on the CPU, and broadcasts over a batch
---@field std number|dnn.Tensor
---@field package copies table<dnn.Device, { mean: number|dnn.Tensor, std: number|dnn.Tensor }>
local Normalization = {}
Normalization.__index = Normalization

local OPTIONS = { mean = { "number|table|tensor", 0 }, std = { "number|table|tensor", 1 } }

---@param name "mean"|"std"
---@param numbers any[]
local function check_numbers(name, numbers)
  for _, number in ipairs(numbers) do
    options.check("normalize", name, number, name == "std" and "positive" or "number")
    if math.abs(number) == math.huge then errors.raise("normalize: %s must be finite", name) end
  end
end

---@param name "mean"|"std"
---@param given any
---@param shape dnn.Shape of one input
---@return number|dnn.Tensor
local function read_levels(name, given, shape)
  if type(given) == "number" then
    check_numbers(name, { given })
    return given
  end
  local is_tensor, channels = state.is_tensor(given), shape[1] or 1
  local numbers = is_tensor and host.numbers(given) or given
  local found = is_tensor and given.shape or { #given }
  check_numbers(name, numbers)
  local batched = { 1, table.unpack(shape) }
  if shapes.equal(found, { channels }) then
    batched = shapes.with(shapes.filled(#batched, 1), math.min(2, #batched), channels)
  elseif not shapes.equal(found, shape) then
    errors.raise(
      "normalize: %s has shape %s; give one number, %d (one a channel), or a tensor of shape %s",
      name,
      shapes.format(found),
      channels,
      shapes.format(shape)
    )
  end
  return create.tensor(numbers, { device = "cpu" }):reshape(batched)
end

---@param shape dnn.Shape of one input
---@param settings dnn.NormalizeOptions
---@return dnn.Normalization
function Normalization.new(shape, settings)
  settings = options.read("normalize", settings, OPTIONS)
  return setmetatable({
    mean = read_levels("mean", settings.mean, shape),
    std = read_levels("std", settings.std, shape),
    copies = {},
  }, Normalization)
end

---The mean and the deviation on a device, where the first call puts them.
---@param device dnn.Device
---@return { mean: number|dnn.Tensor, std: number|dnn.Tensor }
function Normalization:on(device)
  local function place(levels)
    return type(levels) == "number" and levels or trace.outside(state.transfer, levels, device)
  end
  self.copies[device] = self.copies[device] or { mean = place(self.mean), std = place(self.std) }
  return self.copies[device]
end

---@param inputs dnn.Tensor
---@return dnn.Tensor
function Normalization:apply(inputs)
  local levels, x = self:on(inputs.device), inputs:to "f32"
  if levels.mean ~= 0 then x = x - levels.mean end
  return levels.std ~= 1 and x / levels.std or x
end

return Normalization
