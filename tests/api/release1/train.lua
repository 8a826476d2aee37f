-- The script of the run beside it, with every kind of layer and of augmentation.
local dnn = require "dnnlua"
local aug, nn = dnn.data.augment, dnn.nn

local Gate = nn.define("Gate", {
  init = function(self) self.gain = dnn.parameter(dnn.ones(1)) end,
  forward = function(self, x) return x * (self.gain * x:mean(2, { keep_dims = true })):tanh() end,
})

local function new_net()
  local activations = { nn.PReLU(2), nn.LeakyReLU(0.2), nn.ELU(), nn.Softmax(), nn.LogSoftmax() }
  local bare = "Identity ReLU ReLU6 GELU SiLU Mish Sigmoid Tanh Softplus Hardsigmoid Hardswish"
  for kind in bare:gmatch "%S+" do
    table.insert(activations, nn[kind]())
  end
  return nn.Sequential {
    nn.Conv2d(3, 2, 3, { pad = 1, bias = false }),
    nn.BatchNorm(2),
    nn.Concat(activations),
    nn.Conv2d(32, 4, 1, { groups = 2 }),
    nn.Residual { nn.GroupNorm(2, 4), nn.LRN(3), Gate(), nn.SqueezeExcite(4) },
    nn.MaxPool2d(3, { stride = 2, ceil = true }),
    nn.ConvTranspose2d(4, 2, 2, { stride = 2 }),
    nn.Upsample(2, { mode = "bilinear" }),
    nn.AvgPool2d(2),
    nn.Concat { nn.GlobalAvgPool(), nn.GlobalMaxPool() },
    nn.Flatten(),
    nn.LayerNorm(4),
    nn.Dropout(0.1),
    nn.Linear(4, 2),
  }
end

local function loss(y, target) return nn.cross_entropy(y, target, { label_smoothing = 0.1 }) end

local function run(folder, epochs, callbacks)
  local net, train, test =
    new_net(), dnn.data.open(folder .. "/lmdb"), dnn.data.open(folder .. "/lmdb")
  train:augment {
    aug.pad { pixels = 1 },
    aug.shift { pixels = 1 },
    aug.rotate { degrees = 5 },
    aug.random_crop { size = 7 },
    aug.center_crop { size = 6 },
    aug.jitter { share = 0.1 },
    aug.resize { size = 8 },
    aug.letterbox { size = 7 },
    aug.random_resized_crop { size = 6 },
    aug.flip(),
    aug.color_jitter { brightness = 0.1 },
    aug.hsv { hue = 0.1 },
    aug.erase(),
    aug.mixup(),
    aug.cutmix(),
  }
  local solver = dnn.Solver {
    net = net,
    train = train,
    test = test,
    loss = loss,
    optimizer = dnn.optim.Nesterov(net, { lr = dnn.schedule.one_cycle(0.01), clip = 1 }),
    batch_size = 2,
    epochs = epochs,
    checkpoints = 1,
    out = folder .. "/run",
    callbacks = callbacks,
    quiet = true,
  }
  return solver:run()
end

return { run = run, loss = loss }
