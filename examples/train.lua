-- Trains a small convolutional net to tell ten kinds of clothing apart.
local dnn = require "dnnlua"
local nn = dnn.nn

local function block(inputs, outputs)
  return nn.Sequential {
    nn.Conv2d(inputs, outputs, 3, { pad = 1, bias = false }),
    nn.BatchNorm(outputs),
    nn.ReLU(),
    nn.MaxPool2d(2),
  }
end

local net = nn.Sequential {
  block(1, 32), -- 28x28 to 14x14
  block(32, 64), -- to 7x7
  block(64, 64), -- to 3x3
  nn.Flatten(),
  nn.Linear(64 * 3 * 3, 10),
}

local train, test = dnn.data.fashion_mnist()

local solver = dnn.Solver {
  net = net,
  train = train,
  test = test,
  optimizer = dnn.optim.AdamW(net, { lr = dnn.schedule.one_cycle(0.005) }),
  batch_size = 128,
  epochs = 3,
}

local result = solver:run()
print(("accuracy %.4f on %d test images"):format(result.accuracy, result.samples))
