local dnn = require "dnnlua"
local nn = dnn.nn

require("tests.docs.stand_ins").class_folders("flowers", { "daisy", "rose" })
require("tests.caffe.support").write_images("train_lmdb", 4)

local net = nn.Sequential { nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3, 2) }

return {
  net = net,
  optimizer = dnn.optim.SGD(net, { lr = 0.1 }),
  step = function(x, labels) return nn.cross_entropy(net(x), labels) end,
  epoch = 1,
  source = "train_lmdb",
  crop_size = 4,
  mean_image_or_values = { 104, 117, 123 },
  scale = 1,
  batch_size = 2,
  taken = 0,
  x = dnn.ones(2),
  w = dnn.ones(2, 2),
}
