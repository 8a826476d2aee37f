-- The script whose run is beside it, stopped by SIGTERM after step 7. That run is never made again:
-- it stands for those that users have.
local dnn = require "dnnlua"
local nn = dnn.nn

local Swish = nn.define("Swish", {
  init = function(self) self.beta = dnn.parameter(dnn.ones(1)) end,
  forward = function(self, x) return x * (self.beta * x):sigmoid() end,
})

local function ripples(count, from)
  return (dnn.range(from, from + count * 16 - 1) * 37 % 101):reshape(count, 1, 4, 4):to "u8"
end

local function set_of(count, from)
  local labels = {}
  for i = 1, count do
    labels[i] = i % 2 + 1
  end
  return dnn.data.tensors(ripples(count, from), labels, { classes = { "even", "odd" } })
end

return function(out, callbacks)
  local net = nn.Sequential {
    nn.Conv2d(1, 2, 3, { bias = false }),
    nn.BatchNorm(2),
    Swish(),
    nn.Dropout(0.1),
    nn.Flatten(),
    nn.Linear(8, 2),
  }
  local solver = dnn.Solver {
    net = net,
    train = set_of(20, 0):augment({ dnn.data.augment.flip() }):normalize { mean = 50, std = 30 },
    test = set_of(6, 500):normalize { mean = 50, std = 30 },
    optimizer = dnn.optim.Adam(net, { lr = dnn.schedule.cosine(0.05) }),
    batch_size = 4,
    epochs = 3,
    average = 0.9,
    checkpoints = 1,
    out = out,
    callbacks = callbacks,
    quiet = true,
  }
  return solver:run(), net
end
