local dnn = require "dnnlua"
local nn = dnn.nn

require("tests.docs.stand_ins").class_folders("flowers", { "daisy", "rose" })

local net = nn.Sequential { nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3, 2) }
local solver = dnn.Solver {
  net = net,
  train = dnn.data.open "flowers",
  optimizer = dnn.optim.SGD(net, { lr = 0.1 }),
  out = "runs/flowers",
}
solver:run()

return {}
