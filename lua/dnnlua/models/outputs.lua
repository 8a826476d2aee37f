-- What a classifier's output is, and where it comes from.
local errors = require "dnnlua.util.errors"
local inputs = require "dnnlua.formats.model.inputs"
local record = require "dnnlua.formats.model.record"

local outputs = {}

local KEEPS_NUMBERS = { clone = true, flatten = true, reshape = true, squeeze = true, to = true }

---Whether the model ends in a softmax, as Caffe's deploy files do. Nothing is computed.
---@param model dnn.Model
---@return boolean
function outputs.are_probabilities(model)
  local call = record.inference(model, inputs.of(model, {}), function() return true end)
  local is_probability = {}
  for _, step in ipairs(call.steps) do
    local passes_on = KEEPS_NUMBERS[step.op] and is_probability[step.arguments[1]]
    if step.op == "softmax" or passes_on then is_probability[step.gives[1]] = true end
  end
  return is_probability[call.results[1]] == true
end

---@param model dnn.Model
---@return string path of its last Linear or Conv2d
function outputs.head(model)
  local layers, paths = model:modules()
  for i = #layers, 1, -1 do
    if layers[i].kind == "Linear" or layers[i].kind == "Conv2d" then return paths[i] end
  end
  return errors.raise "the model has no Linear or Conv2d to be its head" --[[@as string]]
end

return outputs
