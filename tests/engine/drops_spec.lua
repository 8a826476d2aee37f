-- Whatever the search chooses to drop must be safe, so these choose at random.
local Recomputer = require "dnnlua.compile.recompute"
local build = require "dnnlua.compile.build"
local dnn = require "dnnlua"
local drops = require "dnnlua.compile.drops"
local gpu = require "tests.support.gpu"
local options = require "dnnlua.util.options"
local plan = require "dnnlua.compile.plan"
local scope = require "dnnlua.util.scope"
local switches = require "dnnlua.compile.switches"

local nn = dnn.nn
local on_cpu, everywhere = gpu.declare(it)

-- Set the variable for a longer search.
local CHOICES = tonumber(os.getenv "DNNLUA_RANDOM_PROGRAMS") or 6
local WIDTH = 16

local function unit(size, groups)
  local settings = { pad = size // 2, bias = false, groups = groups }
  return { nn.Conv2d(WIDTH, WIDTH, size, settings), nn.BatchNorm(WIDTH) }
end

local function make_net()
  local net = nn.Sequential { unit(1), nn.ReLU(), nn.Dropout(0.1) }
  for _, groups in ipairs { 2, WIDTH, 1 } do
    net:add(nn.Residual { unit(1), nn.ReLU(), unit(3, groups), nn.ReLU(), unit(1) })
    net:add(nn.ReLU())
  end
  return net:add(nn.SqueezeExcite(WIDTH))
end

-- The gradients and statistics of a step as one vector, and the step's build.
local function step_with(choose, side)
  local _ <close> = scope.set(build, "poisons", true)
  local _ <close> = scope.set(switches, "large", 1)
  local _ <close> = scope.set(Recomputer, "drop_worthwhile", function(self)
    for _, drop in ipairs(self.possible) do
      self.chosen[drop.value] = choose(drop)
    end
    self.best = self:assess(drops.schedule(self.original, self.chosen))
  end)
  dnn.seed(1)
  local net, parts = make_net(), {}
  local step = dnn.compile(
    function(x) net(x):tanh():var():backward() end,
    { precision = "fp32", recompute = true, tune = false }
  )
  step(dnn.randn(2, WIDTH, side or 8, side or 8))
  for i, tensor in ipairs(net:tensors()) do
    parts[i] = (tensor.grad or tensor):detach():flatten()
  end
  return dnn.cat(parts), step.latest.build
end

local function keep() return nil end

local function fleeting(drop) return options.merge(drop, { is_fleeting = true }) end

local function at_random(seed)
  math.randomseed(seed)
  return function(drop) return ({ drop, fleeting(drop), fleeting(drop) })[math.random(4)] end
end

local function check_choices()
  local wanted = step_with(keep)
  for seed = 1, CHOICES do
    local got = step_with(at_random(seed))
    assert.near(0, ((got - wanted):norm() / wanted:norm()):item(), 1e-5, "choice " .. seed)
  end
end

describe("any choice of drops", function()
  everywhere("gives the same gradients and statistics", check_choices)

  on_cpu("does so where sweeps are attached to products", function()
    local _ <close> = scope.set(switches, "attaches_all", true)
    check_choices()
  end)

  on_cpu("is gauged at the bytes that its blocks take", function()
    for seed = 1, 2 do
      local _, built = step_with(at_random(seed))
      local kernels, alive = built.kernels, {}
      local outputs = kernels[#kernels // 2].results
      for _, block in ipairs(plan.blocks(kernels, outputs, built.stored)) do
        for position = math.max(block.first, 1), math.min(block.last, #kernels) do
          alive[position] = (alive[position] or 0) + block.bytes
        end
      end
      assert.same(alive, plan.gauge(outputs, built.stored)(kernels))
    end
  end)
end)

describe("a fleeting value", function()
  on_cpu("does not wait in memory after it has restored another", function()
    local function is_image(drop) return drop.value.shape[1] == 2 and drop.value.shape[3] == 32 end
    local _, once = step_with(function(drop) return is_image(drop) and drop or nil end, 32)
    local _, often = step_with(
      function(drop) return is_image(drop) and fleeting(drop) or nil end,
      32
    )
    assert.is_true(#often.kernels > #once.kernels)
    assert.is_true(often.memory.arena < 0.7 * once.memory.arena)
  end)

  on_cpu("has a kernel of its own each time", function()
    local _, built = step_with(fleeting)
    local is_seen = {}
    for _, kernel in ipairs(built.kernels) do
      assert.is_nil(is_seen[kernel])
      is_seen[kernel] = true
    end
  end)
end)
