-- Sums up the user's loss and other functions for a run's digest.
local core = require "dnnlua.core"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local json = require "dnnlua.util.json"
local map_nested = require "dnnlua.graph.nested"
local module = require "dnnlua.nn.module"
local record = require "dnnlua.model.record"
local source_digest = require("dnnlua.run.digest.source").digest
local state = require "dnnlua.tensor.state"
local summaries = require "dnnlua.run.digest.summaries"
local survey = require "dnnlua.data.source.survey"

local code = {}

local function inlines() return true end

---Calls a loss on outputs and a target without data, so that its ops can be recorded.
local LossCall = module.define("LossCall", {
  forward = function(self, target, ...)
    local outputs = { ... }
    return self.loss(outputs[2] and outputs or outputs[1], target:to(self.target_dtype))
  end,
})

---A loss is told by the ops that it calls, how they are wired, and the tensors that it holds.
---@param call dnn.RecordedCall
---@return table<string, dnn.Summary>
local function of_call(call)
  local names, count, constants, crc = {}, 0, {}, 0
  local function name(tensor)
    count = count + 1
    names[state.of(tensor)] = "$" .. count
  end
  local function spell(item)
    if not state.is_tensor(item) then return item end
    if not names[state.of(item)] then
      name(item)
      local has_data, summary = errors.try(summaries.of, item)
      table.insert(constants, has_data and summary or "")
    end
    return names[state.of(item)]
  end
  for _, argument in ipairs(call.arguments) do
    name(argument)
  end
  for _, step in ipairs(call.steps) do
    crc = core.crc32(json.encode { step.op, map_nested(step.arguments, spell) }, crc)
    name(step.gives[1])
  end
  return {
    ["the loss's formula"] = summaries.checksum(crc),
    ["the tensors in the loss"] = constants,
  }
end

---@param net dnn.Module
---@param loss dnn.Loss
---@param set dnn.Dataset
---@return table<string, dnn.Summary>
function code.of_loss(net, loss, set)
  local calls, problem = record.calls(net, { { 2, table.unpack(set.shape) } }, true, inlines)
  if problem then return {} end
  local target = set.source:labels_of(set:indices(survey.spread(#set, 1)))
  local shapes, caller = { { 2, table.unpack(target.shape, 2) } }, LossCall()
  for _, output in ipairs(state.tensors_in(calls[#calls].results)) do
    table.insert(shapes, output.shape)
  end
  caller.loss, caller.target_dtype = loss, target.dtype
  local _ <close> = devices.borrow(net:parameters()[1].device)
  return summaries.repeatable(function()
    local call = record.calls(caller, shapes, true, inlines)[1]
    return call and of_call(call) or {}
  end)
end

---@param name string
---@param f function
---@param weights dnn.Tensors which are compared apart
---@return table<string, dnn.Summary>
function code.of_function(name, f, weights)
  local is_weight, constants, crc, tensors = {}, {}, source_digest(f)
  for _, weight in pairs(weights) do
    is_weight[weight] = true
  end
  for _, tensor in ipairs(tensors) do
    if not is_weight[tensor] then table.insert(constants, summaries.of(tensor)) end
  end
  return {
    [("the code or the variables of %s"):format(name)] = summaries.checksum(crc),
    [("the tensors that %s uses"):format(name)] = constants,
  }
end

return code
