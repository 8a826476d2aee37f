-- Times the CPU step of the net in examples/train.lua. cpu_step.py does the same in PyTorch.
local dnn = require "dnnlua"
local nn = dnn.nn

local BATCH, GROUPS, GROUP_STEPS = 128, 7, 20

local device = dnn.use "cpu"

local net = nn.Sequential()
for _, channels in ipairs { { 1, 32 }, { 32, 64 }, { 64, 64 } } do
  net:add(nn.Conv2d(channels[1], channels[2], 3, { pad = 1, bias = false }))
  net:add(nn.BatchNorm(channels[2])):add(nn.ReLU()):add(nn.MaxPool2d(2))
end
net:add(nn.Flatten()):add(nn.Linear(64 * 3 * 3, 10))

local x, labels = dnn.randn(BATCH, 1, 28, 28), ((dnn.rand(BATCH) * 10):floor() + 1):to "i32"
local optimizer = dnn.optim.AdamW(net, { lr = 1e-3 })
local step = dnn.compile(function()
  optimizer:backward(nn.cross_entropy(net(x), labels))
  optimizer:step()
end)

---@return number milliseconds for each step
local function time_group()
  local start = dnn.clock()
  for _ = 1, GROUP_STEPS do
    step()
  end
  return (dnn.clock() - start) / GROUP_STEPS * 1e3
end

time_group() -- warms up
local times = {}
for i = 1, GROUPS do
  times[i] = time_group()
end
table.sort(times)
print(("dnnlua: %.2f ms (%s)"):format(times[(GROUPS + 1) // 2], device:description()))
