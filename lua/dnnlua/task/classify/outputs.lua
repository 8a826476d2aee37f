-- What a classifier's output is, and where it comes from.
local errors = require "dnnlua.util.errors"
local inputs = require "dnnlua.model.inputs"
local nn = require "dnnlua.nn"
local record = require "dnnlua.model.record"

local outputs = {}

local KEEPS_NUMBERS = { clone = true, flatten = true, reshape = true, squeeze = true, to = true }
local SOFTMAX, SQUASHING = { softmax = true }, { softmax = true, sigmoid = true }

---Nothing is computed.
---@param model dnn.Model
---@param ops table<string, true>
---@return dnn.Module? layer the one from whose call of such an op the model returns in eval mode
local function closing(model, ops)
  local call = record.inference(model, inputs.of(model, {}), function() return true end)
  local makers = {}
  for _, step in ipairs(call.steps) do
    local passed_on = KEEPS_NUMBERS[step.op] and makers[step.arguments[1]]
    if ops[step.op] or passed_on then makers[step.gives[1]] = passed_on or step.layer end
  end
  return makers[call.results[1]]
end

---Whether the model ends in a softmax, as Caffe's deploy files do.
---@param model dnn.Model
---@return boolean
function outputs.has_softmax(model) return closing(model, SOFTMAX) ~= nil end

---Whether the model ends in a softmax, or in the sigmoid of a net for several labels.
---@param model dnn.Model
---@return boolean
function outputs.are_probabilities(model) return closing(model, SQUASHING) ~= nil end

---Makes the model give scores, as a loss expects them, if it ends in a Softmax layer.
---@param model dnn.Model
function outputs.remove_softmax(model)
  local softmax = closing(model, SOFTMAX)
  if not softmax then return end
  if softmax.kind ~= "Softmax" then
    errors.raise("the model ends in a softmax that is part of %s; take that out", softmax.kind)
  end
  for _, module in ipairs(model:modules()) do
    module:each_member(function(_, member, holder, key)
      if member == softmax then holder[key] = nn.Flatten() end
    end)
  end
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
