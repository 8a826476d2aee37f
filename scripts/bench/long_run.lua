-- The process's own memory over a run ten times as long as examples/train.lua's, with tests,
-- checkpoints and records. The net is a quarter as wide.
local arguments = require "dnnlua.cli.arguments"
local dnn = require "dnnlua"
local nn, aug = dnn.nn, dnn.data.augment

local USUAL_EPOCHS = 3

local parser = arguments.parser("scripts/bench/long_run.lua", "Prints a long run's RssAnon.")
parser:argument("out", "the run's folder")
local flags = parser:parse()

---@return number mebibytes
local function own_memory()
  local status <close> = assert(io.open "/proc/self/status")
  return tonumber(status:read("a"):match "RssAnon:%s*(%d+)") / 1024
end

local net = nn.Sequential {}
for _, widths in ipairs { { 1, 8 }, { 8, 16 }, { 16, 16 } } do
  local convolution = nn.Conv2d(widths[1], widths[2], 3, { pad = 1, bias = false })
  net:add { convolution, nn.BatchNorm(widths[2]), nn.ReLU(), nn.MaxPool2d(2) }
end
net:add { nn.Flatten(), nn.Linear(16 * 3 * 3, 10) }

-- Memory rises and falls with Lua's collector, so each line gives the most since the last.
local most = 0
local function step(solver)
  most = math.max(most, own_memory())
  if solver.step % (solver.steps // 10) ~= 0 then return end
  print(("epoch %2d: %.1f MiB"):format(solver.epoch, most))
  most = 0
end

local train, test = dnn.data.fashion_mnist()
local solver = dnn.Solver {
  net = net,
  train = train:augment { aug.flip() },
  test = test,
  optimizer = dnn.optim.AdamW(net, { lr = dnn.schedule.one_cycle(0.005) }),
  batch_size = 128,
  epochs = 10 * USUAL_EPOCHS,
  average = 0.99,
  out = flags.out,
  restart = true,
  quiet = true,
  callbacks = { step = step },
}
solver:run()
