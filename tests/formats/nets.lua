-- Small nets for the specs of model files and exports.
local dnn = require "dnnlua"

local nets, nn = {}, dnn.nn

-- Gives every tensor numbers that show if it is lost or misplaced. Variances stay positive.
function nets.scrambled(net)
  local tensors, paths = net:tensors()
  for i, tensor in ipairs(tensors) do
    if paths[i]:find "running_var$" or paths[i]:find "weight$" and tensor:dim() == 1 then
      tensor:uniform_(0.5, 1)
    elseif paths[i]:find "running_mean$" or paths[i]:find "bias$" then
      tensor:uniform_(-0.3, 0.3)
    end
  end
  return net
end

nets.Swish = nn.define("Swish", {
  init = function(self) self.beta = dnn.parameter(dnn.full({ 1 }, 1.25)) end,
  forward = function(self, x) return x * (self.beta * x):sigmoid() end,
  describe = function() return "learned" end,
})

nets.Shuffle = nn.define("Shuffle", {
  forward = function(_, x)
    local n, c, h, w = table.unpack(x.shape)
    return x:reshape(n, 2, c // 2, h, w):transpose(2, 3):reshape(x.shape)
  end,
})

-- A classifier of [3, 8, 8] with layers of every sort: built in, a user's, and a function.
function nets.classifier()
  local net = nn.Sequential()
    :add({ nn.Conv2d(3, 4, 3, { pad = 1, bias = false }), nn.BatchNorm(4), nets.Swish() }, "stem")
    :add(nn.Residual { nn.Conv2d(4, 4, 3, { pad = 1, groups = 2 }), nets.Shuffle() }, "block")
    :add(nn.SqueezeExcite(4), "se")
    :add(function(x) return x:sum { 3, 4 } / (x:size(3) * x:size(4)) end, "pool")
    :add(nn.Dropout(0.25), "drop")
    :add(nn.Linear(4, 3), "fc")
  net.input_shape, net.class_count, net.classes = { 3, 8, 8 }, 3, { "cat", "dog", "émeu" }
  return nets.scrambled(net)
end

-- A net of one function, for inputs of that shape.
function nets.of(input_shape, forward, init)
  local net = nn.define("Net", { init = init, forward = forward })()
  net.input_shape = input_shape
  return net
end

return nets
