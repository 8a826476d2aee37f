local defer = require "dnnlua.util.defer"

---Puts a net in eval mode until the result is closed. Each layer then gets its own mode back, since
---a user may be training with batch norm frozen.
---@param net dnn.Module
---@return table
return function(net)
  local layers, modes = net:modules(), {}
  for i, layer in ipairs(layers) do
    modes[i], layer.training = layer.training, false
  end
  return defer(function()
    for i, layer in ipairs(layers) do
      layer.training = modes[i]
    end
  end)
end
