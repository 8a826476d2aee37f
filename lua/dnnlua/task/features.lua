-- A net's features, which are what its head is given.
local errors = require "dnnlua.util.errors"
local module = require "dnnlua.nn.module"
local outputs = require "dnnlua.task.classify.outputs"

local features = {}

---Runs a net, and has `replace` see what its head is about to be given.
---@param net dnn.Model
---@param x dnn.Tensor
---@param replace fun(input: dnn.Tensor): dnn.Tensor gives the head's input
---@return any ... the net's results
function features.run_with(net, x, replace)
  local head = net:get(outputs.head(net))
  local _ <close> = module.intercept(function(layer, ...)
    if layer == head then return layer:forward(replace((...))) end
    return layer:forward(...)
  end)
  return net(x)
end

---@param net dnn.Model
---@param x dnn.Tensor
---@return dnn.Tensor features
---@return any ... the net's results
function features.of(net, x)
  local found
  local results = table.pack(features.run_with(net, x, function(input)
    found = input
    return input
  end))
  if not found then errors.raise "the model's last layer is not run, so it has no features" end
  return found, table.unpack(results, 1, results.n)
end

return features
