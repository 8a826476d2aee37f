-- Trains a large net on CIFAR-10 enlarged to 128 pixels, so that its fused kernels all take part.
-- Runs in different precisions should end within a point of each other.
local arguments = require "dnnlua.cli.arguments"
local dnn = require "dnnlua"

---@param flags { data: string, model: string, epochs: integer, size: integer, seed: integer }
local function run(flags)
  dnn.seed(flags.seed)
  local aug, levels = dnn.data.augment, { mean = { 125, 123, 114 }, std = { 63, 62, 67 } }
  local train, test = dnn.data.open(flags.data .. "/train"), dnn.data.open(flags.data .. "/test")
  train:augment { aug.resize { size = flags.size }, aug.flip() }:normalize(levels)
  test:augment { aug.resize { size = flags.size } }:normalize(levels)
  local net = dnn.models.load(flags.model, { classes = #train.classes })
  local rate = dnn.schedule.warmup(dnn.schedule.cosine(1e-3), { steps = 100 })
  local solver = dnn.Solver {
    net = net,
    train = train,
    test = test,
    optimizer = dnn.optim.AdamW(net, { lr = rate }),
    batch_size = 256,
    epochs = flags.epochs,
    quiet = true,
  }
  print(("%s: accuracy %.4f"):format(flags.model, solver:run().accuracy))
end

return arguments.main({
  name = "from_scratch",
  description = "Trains a net on CIFAR-10 from scratch, and prints its test accuracy.",
  options = {
    { "data", "string", required = true, help = "holds train/ and test/, with class folders" },
    { "model", "string", "resnet50", help = "a name in the zoo" },
    { "epochs", "count", 4, help = "of AdamW, under a cosine schedule" },
    { "size", "count", 128, help = "the side of the enlarged images" },
    { "seed", "count", 1, help = "of the weights and the order" },
  },
  run = run,
}, ...)
