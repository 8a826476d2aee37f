local dnn = require "dnnlua"
local nn = dnn.nn

require("tests.docs.stand_ins").class_folders("flowers", { "daisy", "rose" })

local net = nn.Sequential { nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3, 2) }

return {
  net = net,
  optimizer = dnn.optim.SGD(net, { lr = 0.1 }),
  step = function(x, labels) return nn.cross_entropy(net(x), labels) end,
  epoch = 1,
  x = dnn.ones(2),
  w = dnn.ones(2, 2),
}
