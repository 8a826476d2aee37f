-- Measures what a Solver adds to a step: all its own work for ResNet-50, and the check of Lua's
-- variables for a small net.
local Variant = require "dnnlua.jit.variant"
local dnn = require "dnnlua"
local scope = require "dnnlua.util.scope"
local aug = dnn.data.augment

local WARM_UP_STEPS = 10

---@param model string
---@param set dnn.Dataset
---@param settings table more of the Solver's
---@return number seconds for each step
local function time_steps(model, set, settings)
  local net, started, seconds = dnn.models.load(model, { classes = #set.classes }), 0, 0
  local function step(solver)
    if solver.step ~= WARM_UP_STEPS and solver.step ~= settings.steps then return end
    dnn.synchronize()
    started, seconds = dnn.clock(), dnn.clock() - started
  end
  settings.net, settings.train, settings.callbacks, settings.quiet = net, set, { step = step }, true
  settings.optimizer = dnn.optim.SGD(net, { lr = 1e-3, momentum = 0.9, weight_decay = 1e-4 })
  dnn.Solver(settings):run()
  return seconds / (settings.steps - WARM_UP_STEPS)
end

---@param count integer
---@param side integer
---@param classes integer
---@return dnn.Dataset
local function random_images(count, side, classes)
  local images = dnn.zeros({ count, 3, side, side }, { dtype = "u8" }):uniform_(0, 256)
  local set = dnn.data.tensors(images, dnn.randint(1, classes, { count }), { classes = classes })
  return set:normalize { mean = { 128, 128, 128 }, std = { 64, 64, 64 } }
end

local measure = {}

---Compare it with `dnnlua time --model resnet50 --batch 256`.
---@param batch integer
---@param steps integer
function measure.whole(batch, steps)
  local places = dnn.randint(1, 2 * batch, { (WARM_UP_STEPS + steps) * batch }) -- for one epoch
  local set = random_images(2 * batch, 256, 1000):subset(places)
  set:augment { aug.random_resized_crop { size = 224 }, aug.flip() }
  local settings = { batch_size = batch, steps = WARM_UP_STEPS + steps, average = 0.999 }
  print(("the Solver's step: %.3f ms"):format(1e3 * time_steps("resnet50", set, settings)))
end

---It takes turns between steps that check their guards and steps that trust them.
---@param batch integer
---@param steps integer
function measure.guards(batch, steps)
  local set, is_valid = random_images(500 * batch, 32, 10), Variant.is_valid
  local function time(check)
    local _ <close> = scope.set(Variant, "is_valid", check)
    return time_steps("cifar10_convnet", set, { batch_size = batch, steps = WARM_UP_STEPS + steps })
  end
  local guarded, trusting = math.huge, math.huge
  for _ = 1, 2 do
    guarded = math.min(guarded, time(is_valid))
    trusting = math.min(trusting, time(function() return true end))
  end
  local report = "cifar10_convnet's step: %.1f us with its guards, and %.1f us without"
  print(report:format(1e6 * guarded, 1e6 * trusting))
end

local chosen = assert(measure[arg[1]], "usage: dnnlua solver.lua whole|guards BATCH STEPS")
chosen(math.tointeger(tonumber(arg[2])), math.tointeger(tonumber(arg[3])))
