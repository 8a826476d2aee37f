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
  local steps = record.inference(model, inputs.of(model, {}), function() return true end).steps
  local last = #steps
  while last > 0 and KEEPS_NUMBERS[steps[last].op] do
    last = last - 1
  end
  return last > 0 and steps[last].op == "softmax"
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
