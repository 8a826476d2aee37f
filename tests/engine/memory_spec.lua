local Recomputer = require "dnnlua.compile.recompute"
local budget = require "dnnlua.compile.budget"
local build = require "dnnlua.compile.build"
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local gpu = require "tests.support.gpu"
local scope = require "dnnlua.util.scope"
local trace = require "dnnlua.graph.trace"

local nn = dnn.nn
local on_cpu, everywhere = gpu.declare(it)

local MIB = 1 << 20
local real_program = core.program

-- Stands in for core.program where only the plan matters, which spares compiling kernels.
local function idle_program(...)
  if not trace.active then return real_program(...) end -- an eager op keeps its program
  local function nothing() end
  return setmetatable({ run = nothing, workspace = function() return 0 end }, { __close = nothing })
end

local function unit(inputs, outputs, size)
  return {
    nn.Conv2d(inputs, outputs, size, { pad = size // 2, bias = false }),
    nn.BatchNorm(outputs),
  }
end

local function make_net(blocks)
  dnn.seed(1)
  local net = nn.Sequential { unit(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.1) }
  for _ = 1, blocks do
    net:add(nn.Residual {
      unit(16, 8, 1),
      nn.ReLU(),
      unit(8, 8, 3),
      nn.ReLU(),
      unit(8, 16, 1),
      nn.SqueezeExcite(16),
    })
    net:add(nn.ReLU())
  end
  return net:add(nn.GlobalAvgPool()):add(nn.Flatten()):add(nn.Linear(16, 4))
end

local function make_step(net, settings)
  local optimizer = dnn.optim.SGD(net, { lr = 0.1, momentum = 0.9 })
  return dnn.compile(function(x)
    optimizer:backward(net(x):tanh():var())
    optimizer:step()
  end, settings)
end

-- Three steps of training. Returns all weights and statistics as one vector, and the step.
local function train(settings)
  local _ <close> = scope.set(build, "poisons", true)
  local _ <close> = scope.set(budget, "SMALL_ARENA", 0)
  local net = make_net(4)
  local step, parts = make_step(net, settings), {}
  for _ = 1, 3 do
    step(dnn.randn(6, 3, 16, 16))
  end
  for i, tensor in ipairs(net:tensors()) do
    parts[i] = tensor:detach():flatten()
  end
  return dnn.cat(parts), step
end

local function expect_same(a, b) assert.near(0, ((a - b):norm() / b:norm()):item(), 1e-6) end

describe("recomputing", function()
  everywhere("changes no result, and halves the arena", function()
    local wanted, plain = train { precision = "fp32", recompute = false }
    local got, thrifty = train { precision = "fp32", recompute = true }
    expect_same(got, wanted)
    assert.is_true(thrifty.memory.arena < 0.6 * plain.memory.arena)
    assert.is_true(thrifty.memory.extra_work > 0 and thrifty.memory.extra_work <= 0.3)
    assert.equal(0, plain.memory.extra_work)
  end)

  on_cpu("tries several drops at once in a long program", function()
    local wanted, plain = train { precision = "fp32", recompute = false }
    local try, tries = Recomputer.try, 0
    local _ <close> = scope.set(Recomputer, "try", function(...)
      tries = tries + 1
      return try(...)
    end)
    local _ <close> = scope.set(Recomputer, "MOST_EFFORT", 20 * #plain.latest.build.steps)
    local got, thrifty = train { precision = "fp32", recompute = true }
    expect_same(got, wanted)
    assert.is_true(thrifty.memory.arena < 0.8 * plain.memory.arena)
    -- A group gets one try in the first round, and two in each of the others.
    assert.is_true(tries <= 20 * 5)
  end)

  it("takes back the drops that make a whole stage be rerun at once", function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    local net = dnn.models.load("seresnext50_32x4d"):train():to(device)
    local function arena(settings)
      local step = make_step(net, settings)
      local _ <close> = scope.set(core, "program", idle_program)
      step(core.empty(device, "f32", { 128, 3, 224, 224 }))
      return step.memory.arena
    end
    assert.is_true(
      arena { precision = "bf16", recompute = true } < arena { precision = "bf16" } / 3
    )
  end)

  everywhere("of large activations takes no kernel of its own", function()
    local wanted, plain = train { precision = "fp32" }
    local _ <close> = scope.set(budget, "LARGE", 1)
    local got, thrifty = train { precision = "fp32" }
    expect_same(got, wanted)
    assert.is_true(thrifty.memory.arena < 0.9 * plain.memory.arena)
    assert.equal(#plain.latest.build.steps, #thrifty.latest.build.steps)
  end)

  everywhere("of large activations changes no result in 16 bits", function()
    local wanted = train { precision = "fp16" }
    local _ <close> = scope.set(budget, "LARGE", 1)
    expect_same(train { precision = "fp16" }, wanted)
  end)

  it("spares a GPU the 16-bit output of a first layer that widens", function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    local function arena(large)
      local _ <close> = scope.set(budget, "LARGE", large)
      local step = make_step(make_net(6):to(device), { precision = "bf16" })
      local _ <close> = scope.set(core, "program", idle_program)
      step(core.empty(device, "f32", { 256, 3, 128, 128 }))
      return step.memory.arena
    end
    local output = 256 * 16 * 128 * 128 * 2 -- no other value is as large
    assert.near(output, arena(output + 1) - arena(output), output / 10)
  end)
end)

describe("a memory limit", function()
  -- A limit of one byte makes the plan, and allocates nothing.
  local function least_plan(net, x, recompute)
    local step = make_step(net, { memory_limit = 1, recompute = recompute, precision = "fp32" })
    local ok, message = pcall(step, x)
    assert.is_false(ok)
    return step.memory, message
  end

  on_cpu("that cannot be met is an error, before anything is allocated", function()
    local x = dnn.zeros(64, 3, 128, 128)
    local before = dnn.device():memory().peak
    local memory, message = least_plan(make_net(12), x)
    assert.matches(
      "^this needs %d+ MiB, %d+ MiB of it for tensors .* only 0 MiB can be used on cpu",
      message
    )
    assert.matches("use a smaller net", message)
    assert.is_true(dnn.device():memory().peak < before + memory.arena)
  end)

  on_cpu("that is too low says how much of the batch may fit", function()
    local net, x = make_net(2), dnn.zeros(64, 3, 64, 64)
    local plain = least_plan(net, x, false)
    local limit = plain.needed - plain.arena // 2
    local step = make_step(net, { memory_limit = limit, recompute = false, precision = "fp32" })
    local percent = select(2, pcall(step, x)):match "use a smaller batch %(up to (%d+)%%"
    assert.near(50, tonumber(percent), 5)
    step(x:slice(1, 1, 64 * (percent - 5) // 100))
  end)

  on_cpu("is what is free, if others have taken the rest", function()
    local net, x, device = make_net(6), dnn.randn(32, 3, 64, 64), dnn.device()
    local plain, methods = least_plan(net, x, false), getmetatable(device).__index
    local measure, cap = methods.memory, plain.needed - plain.arena // 4
    local _ <close> = scope.set(methods, "memory", function()
      local memory = measure(device)
      memory.free = cap - memory.used - memory.cached
      return memory
    end)
    local step = make_step(net, { precision = "fp32" })
    step(x)
    assert.is_true(step.memory.small_workspace and step.memory.needed <= cap)
  end)

  on_cpu("counts the workspace that the CPU's kernels take, and no more", function()
    local function sorting(x) return (x:reshape(1, -1):sort()) end
    for _, case in ipairs {
      { nn.Conv2d(500, 520, 3), { 2, 500, 8, 8 } },
      { nn.Conv2d(3, 768, 32, { stride = 32 }), { 1, 3, 64, 64 } },
      { nn.Conv2d(768, 768, 7, { pad = 3, groups = 768 }), { 2, 768, 7, 7 } },
      { nn.Sequential { nn.Conv2d(1, 8, 1), sorting }, { 1, 1, 200, 200 } },
    } do
      local net, x = case[1], dnn.zeros(case[2])
      local planned = least_plan(net, x).workspace
      local step = make_step(net, { precision = "fp32" })
      step(x)
      assert.equal(math.max(step.latest.build.program:workspace(), 4 * MIB), planned)
    end
  end)

  everywhere("is not passed by rounding the arena up", function(device)
    local arena = core.empty(device, "u8", { 1 })
    assert.equal(65 * MIB, core.reserve(arena, 65 * MIB))
  end)

  everywhere("is met by a smaller workspace first, and then by recomputing", function()
    local net, x = make_net(6), dnn.randn(32, 3, 64, 64)
    local plain = least_plan(net, x, false)
    local function plan_within(bytes)
      local step = make_step(net, { memory_limit = bytes, precision = "fp32" })
      step(x)
      assert.is_true(step.memory.needed <= bytes and step.memory.small_workspace)
      return step.memory
    end
    assert.equal(0, plan_within(plain.needed + 2 * MIB).extra_work)
    assert.is_true(plan_within(plain.needed - plain.arena // 4).extra_work > 0)
  end)
end)

describe("16 bits", function()
  it("take at most 0.6 of the memory of 32", function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    local function needed(precision)
      local _ <close> = scope.set(budget, "LARGE", math.huge)
      local net, x = make_net(8):to(device), core.empty(device, "f32", { 256, 3, 128, 128 })
      local step = make_step(net, { precision = precision, memory_limit = 1, recompute = false })
      assert.is_false(pcall(step, x))
      return step.memory.arena
    end
    dnn.use "cpu"
    assert.is_true(needed "bf16" <= 0.6 * needed "fp32")
  end)
end)

describe("a Solver with a memory limit", function()
  -- No batch norm, so that parts give the gradient of the whole.
  local function solve(memory_limit)
    dnn.seed(3)
    local net = nn.Sequential {
      nn.Conv2d(1, 64, 3),
      nn.Tanh(),
      nn.GlobalAvgPool(),
      nn.Flatten(),
      nn.Linear(64, 2),
    }
    local set = dnn.data.tensors(dnn.randn(100, 1, 66, 66), (dnn.rand(100) * 2 + 1):to "i32")
    collectgarbage()
    collectgarbage()
    -- Other specs may have left tensors, and an arena that the device's own count includes.
    local said, probe = {}, dnn.compile(function(x) return x + 1 end)
    probe(dnn.zeros(1))
    local _ <close> =
      scope.set(io, "stderr", { write = function(_, text) said[#said + 1] = text end })
    local _ <close> = scope.set(core, "terminal_width", function() end)
    local result = dnn
      .Solver({
        net = net,
        train = set,
        test = set,
        optimizer = dnn.optim.SGD(net, { lr = 0.5, momentum = 0.9 }),
        batch_size = 50,
        epochs = 2,
        precision = "fp32",
        memory_limit = memory_limit and probe.memory.tensors + memory_limit,
      })
      :run()
    return net[1].weight, result, table.concat(said)
  end

  everywhere("splits batches, says so, and trains and scores the same", function()
    local got, result, said = solve(40 * MIB)
    local wanted, plain, said_without = solve()
    assert.matches("each batch in %d+ parts, so batch norm sees one part at a time", said)
    assert.is_nil(said_without:find "memory:")
    assert.near(0, ((got - wanted):norm() / wanted:norm()):item(), 1e-5)
    assert.near(plain.loss, result.loss, 1e-5)
    assert.equal(100, result.samples)
  end)

  on_cpu("fails before step 1 if nothing fits", function()
    local ok, message = pcall(solve, -MIB)
    assert.is_false(ok)
    assert.matches("this needs .* and only .* can be used", message)
  end)

  on_cpu("fails before step 1 if only the test does not fit", function()
    local function set(side)
      return dnn.data.tensors(dnn.zeros(2, 1, side, side), dnn.tensor { 1, 2 }:to "i32")
    end
    local net =
      nn.Sequential { nn.Conv2d(1, 256, 3), nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(256, 2) }
    local function solver(test)
      return dnn.Solver {
        net = net,
        train = set(8),
        test = test,
        optimizer = dnn.optim.SGD(net, { lr = 0.5 }),
        batch_size = 2,
        epochs = 1,
        quiet = true,
        memory_limit = dnn.device():memory().used + 64 * MIB,
      }
    end
    assert.equal(1, solver(nil):run().steps)
    local doomed = solver(set(2048))
    assert.error_matches(function() doomed:run() end, "this needs .* and only .* can be used")
    assert.equal(0, doomed.step)
  end)
end)

describe("a profile", function()
  everywhere("gives each kernel's layer, direction and the memory that it holds", function()
    local net = nn.Sequential { unit(8, 8, 3), nn.ReLU(), unit(8, 8, 3) }
    local step, x, seen, held = make_step(net), dnn.randn(4, 8, 16, 16), {}, 0
    step(x)
    for _, kernel in ipairs(step:profile(x)) do
      local name = (kernel.layer == net[3][1] and "last " or "") .. kernel.kind
      seen[name .. (kernel.is_backward and " backward" or "")], held = true, held + kernel.held
      assert.is_number(kernel.seconds)
    end
    assert.is_true(
      seen["last conv"] and seen["last conv_data backward"] and seen["update backward"]
    )
    assert.is_true(held > step.memory.arena / 2 and held <= step.memory.arena)
  end)
end)

describe("a GPU's workspace", function()
  -- The plan of a grouped convolution's training step.
  local function plan(_, groups, settings)
    local _ <close> = scope.set(core, "program", idle_program)
    local conv, x =
      nn.Conv2d(64, 64, 3, { pad = 1, stride = 2, groups = groups }), dnn.zeros(64, 64, 56, 56)
    local step = dnn.compile(function() conv(x):tanh():sum():backward() end, settings)
    step()
    return step.memory
  end

  it("does not grow with the number of groups, nor does the arena", function()
    local device = core.open_device "dry:80" -- On Hopper, one group has a fused kernel.
    if not device then return pending "no CUDA Toolkit" end
    for _, precision in ipairs { "fp16", "fp32" } do
      local before = math.huge
      for _, groups in ipairs { 1, 2, 32, 64 } do
        local memory = gpu.on(device, plan, groups, { precision = precision })
        assert.is_true(memory.arena + memory.workspace <= before)
        before = memory.arena + memory.workspace
      end
    end
  end)

  it("is not doubled for a second stream if only one fits", function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    local function settled(limit)
      collectgarbage()
      return gpu.on(device, plan, 1, { precision = "fp32", memory_limit = limit })
    end
    local ample = settled()
    assert.same({ 2, 1 }, { ample.streams, settled(ample.needed - 8 * MIB).streams })
  end)
end)
