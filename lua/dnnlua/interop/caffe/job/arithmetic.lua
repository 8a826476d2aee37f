-- From NVCaffe's types to a precision.
local devices = require "dnnlua.device"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local precision = require "dnnlua.device.precision"

local arithmetic = {}

local FIELDS = { "forward_type", "backward_type", "forward_math", "backward_math" }

---Refuses what cannot run, and notes what runs more exactly or less than it asks.
---@param of dnn.proto.Message a net or a layer
---@param prefix string
---@param stored string the type of its activations
local function check_types(of, prefix, stored)
  for _, field in ipairs(FIELDS) do
    local name = prefix .. field
    local is_math = field:find "math"
    if of[name] == "DOUBLE" then
      message.reject(of, name, "%s cannot be DOUBLE; use FLOAT, with --precision fp32", name)
    elseif of[name] and of[name] ~= (is_math and "FLOAT" or stored) then
      local reason = is_math and "sums are always FLOAT" or "backward uses the forward type"
      log.info("%s: %s has no effect, since %s", message.place(of, name), name, reason)
    end
  end
end

---Chooses the precision. In an fp16 net, marks the layers that are to stay in f32.
---@param definition dnn.caffe.Definition
---@param net dnn.caffe.Net
---@return dnn.Precision
function arithmetic.apply(definition, net)
  local default, device = definition.net.default_forward_type or "FLOAT", devices.default()
  local has_half = false
  check_types(definition.net, "default_", default)
  for _, layer in ipairs(definition.layers) do
    check_types(layer, "", layer.forward_type or default)
    has_half = has_half or (layer.forward_type or default) == "FLOAT16"
  end
  if has_half and not precision.is_forced() then
    for _, step in ipairs(net.graph.steps) do
      step.is_wide = (step.layer.forward_type or default) == "FLOAT"
    end
  end
  if has_half then return precision.choose("fp16", device) end
  return precision.choose(devices.is_gpu(device) and "tf32" or "fp32", device)
end

---The fixed scale that a net asks for. Without one, fp16 gets the engine's dynamic scale.
---@param net dnn.proto.Message
---@param chosen dnn.Precision
---@return number?
function arithmetic.loss_scale(net, chosen)
  local is_fixed = net.global_grad_scale > 1 and not net.global_grad_scale_adaptive
  return chosen == "fp16" and is_fixed and net.global_grad_scale or nil
end

return arithmetic
