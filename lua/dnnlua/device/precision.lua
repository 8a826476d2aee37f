-- The precision in which a compiled function runs its convolutions and matrix products.
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"

local precision = {}

---@alias dnn.Precision "fp32"|"tf32"|"bf16"|"fp16"

precision.NAMES = { "fp32", "tf32", "bf16", "fp16" }

---The dtype of activations, where it is not f32.
---@type table<dnn.Precision, dnn.Dtype>
precision.HALF = { bf16 = "bf16", fp16 = "f16" }

---@type dnn.Precision?
local forced

---Overrides what scripts ask for, as --precision does.
---@param name? dnn.Precision
function precision.force(name)
  forced = name and options.check("dnnlua", "the precision", name, precision.NAMES)
end

---@return boolean
function precision.is_forced() return forced ~= nil end

---@param wanted? dnn.Precision
---@param device dnn.Device
---@return dnn.Precision
function precision.choose(wanted, device)
  local capability = device:capability()
  local default = "fp32"
  if capability >= 70 then default = "fp16" end
  if capability >= 80 then default = "bf16" end
  local name = forced or wanted or default
  if name == "bf16" and capability > 0 and capability < 80 then
    errors.raise("bf16 needs an Ampere or newer GPU, not %s; use fp16", device:description())
  end
  return name
end

return precision
