-- Update rules that are written in Lua, and optimizers that combine several.
local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local merge = require("dnnlua.util.options").merge

local on_cpu, everywhere = gpu.declare(it)
local holds, fails, nn, optim, tensor = expect.holds, expect.fails, dnn.nn, dnn.optim, dnn.tensor

local function lion(w, g, state, o)
  w:sub_(o.lr * (o.beta1 * state.m + (1 - o.beta1) * g):sign())
  state.m = o.beta2 * state.m + (1 - o.beta2) * g
end

local LION = { options = { beta1 = 0.9, beta2 = 0.99, decay_kind = "decoupled" }, state = { "m" } }
local Lion = optim.define("MyLion", merge(LION, { update = lion }))

-- The same numbers, but the sum keeps it from being pointwise.
local SlowLion = optim.define(
  "SlowLion",
  merge(LION, {
    update = function(w, g, state, o) lion(w, g + 0 * g:sum(), state, o) end,
  })
)

-- Returns all parameters after some steps, of which one overflows, and the compiled step.
local function train(make, compile_settings)
  dnn.seed(1)
  local net = nn.Sequential { nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3) }
  net[1].bias.lr_mult, net[3].weight.decay_mult = 2, 0
  local optimizer = make(net)
  local step = dnn.compile(function(x, gain)
    optimizer:backward((net(x) ^ 2):mean() * gain)
    optimizer:step()
  end, compile_settings)
  for i = 1, 8 do
    step(dnn.randn(4, 5), i == 4 and math.huge or 1)
  end
  local flat = {}
  for i, parameter in ipairs(net:parameters()) do
    flat[i] = parameter:detach():flatten()
  end
  return dnn.cat(flat), step
end

local COMPILED, EAGER = { precision = "fp32" }, { eager = true }

describe("a rule in Lua", function()
  local SETTINGS = {
    lr = dnn.schedule.cosine(0.01, { steps = 4 }),
    beta2 = function(step) return 0.5 + step / 10 end,
    weight_decay = 0.5,
    clip = 0.1,
    accumulate = 2,
    loss_scale = 64,
  }
  local function with(Rule)
    return function(net) return Rule(net, SETTINGS) end
  end

  for _, case in ipairs { { "is pointwise", Lion }, { "needs a sum", SlowLion } } do
    local name, Rule = table.unpack(case)
    everywhere("has all that a built-in one has, if it " .. name, function()
      local wanted = train(with(optim.Lion), COMPILED)
      expect.close(wanted, train(with(Rule), COMPILED), 1e-6)
      expect.close(wanted, train(with(Rule), EAGER), 1e-6)
    end)
  end

  on_cpu("that is pointwise takes no more steps than SGD", function()
    local function count(Rule)
      return #select(2, train(function(net) return Rule(net, { lr = 0.1 }) end, COMPILED)).latest.build.steps
    end
    assert.same({ count(optim.SGD), count(optim.SGD) }, { count(Lion), count(optim.LARS) })
  end)

  everywhere("may treat shapes differently, keep the old weight, and do its own decay", function()
    local Rule = optim.define("Odd", {
      state = { "before" },
      update = function(w, g, state, o)
        local old = w:clone()
        w:sub_(w:numel() * o.lr * g * o.step + o.weight_decay + state.before)
        state.before:copy_(old)
      end,
    })
    local parameters = {}
    for size = 1, 10 do
      parameters[size] = dnn.parameter(dnn.ones(size))
    end
    local optimizer = Rule(parameters, { lr = 1, weight_decay = 0.5 })
    local step = dnn.compile(function()
      optimizer:backward(dnn.cat(parameters):sum())
      optimizer:step()
    end)
    step()
    step()
    for size, parameter in ipairs(parameters) do
      holds(-1 - 3 * size, parameter[size])
    end
  end)

  on_cpu("follows its options and variables, also from within a compiled step", function()
    local gain, w = 1, dnn.parameter(dnn.zeros(1))
    local optimizer = optim.define("Gain", {
      options = { push = 0 },
      update = function(weight, g, _, o) weight:sub_(o.lr * g * gain + o.push) end,
    })({ w }, { lr = 1 })
    local step = dnn.compile(function()
      optimizer.lr = optimizer.lr * 2
      optimizer:backward(w:sum())
      optimizer:step()
    end)
    step()
    gain = 10
    step()
    optimizer.push = 100
    step()
    holds({ -2 - 40 - 180 }, w)
  end)

  local function with_update(update)
    return function(net) return optim.define("Own", { update = update })(net, { lr = 0.1 }) end
  end

  on_cpu("cannot take its step for a number, or its weight for one parameter", function()
    local rates = {}
    local warm = with_update(function(w, g, _, o) w:sub_(o.step == 1 and 0 or o.lr * g) end)
    local layered = with_update(function(w, g) w:sub_((rates[w] or 0.1) * g) end)
    for _, mode in ipairs { COMPILED, EAGER } do
      fails("as in o.step:eq(1)", train, warm, mode)
      fails("w stands for many parameters", train, layered, mode)
    end
  end)

  on_cpu("must change its weight", function()
    local idle = with_update(function(w, g, _, o) w = w - o.lr * g end) -- luacheck: no unused
    fails("Own never changes w", train, idle, COMPILED)
  end)

  everywhere("may find eigenvectors when it runs eagerly", function()
    local w = dnn.parameter(dnn.zeros(2, 2))
    local optimizer = with_update(function(weight, g, _, o)
      local values, vectors = g:matmul(g:transpose()):eigh()
      weight:sub_(o.lr * (vectors / values:sqrt()):matmul(vectors:transpose()):matmul(g))
    end) { w }
    optimizer:backward((w * tensor { { 3, 0 }, { 0, -5 } }):sum())
    optimizer:step()
    expect.close(tensor { { -0.1, 0 }, { 0, 0.1 } }, w, 1e-6)
  end)

  on_cpu("says what is wrong with it", function()
    local function try(update)
      local w = dnn.parameter(dnn.ones(1))
      local optimizer = optim.define("Bad", { update = update })({ w }, { lr = 1 })
      optimizer:backward(w:sum())
      optimizer:step()
    end
    fails("must change w in place", try, function(w, g) return w - g end)
    fails("state.m is not kept", try, function(_, g, state) state.m = g end)
    fails('Bad has no option "beta"', try, function(w, _, _, o) w:mul_(o.beta) end)
    fails(
      '"steps" already has a meaning',
      optim.define,
      "Bad",
      { options = { steps = 1 }, update = lion }
    )
  end)
end)

describe("the built-in rule", function()
  everywhere("Adam counts only the steps that a parameter has had", function()
    local a, b = dnn.parameter(dnn.zeros(1)), dnn.parameter(dnn.zeros(1))
    local optimizer = optim.Adam({ a, b }, { lr = 1 })
    for i = 1, 20 do
      optimizer:backward((i % 5 == 1 and a or b):sum() * (i == 6 and math.huge or 1))
      optimizer:step()
    end
    expect.close(tensor { -3, -16 }, dnn.cat { a, b }, 1e-4)
  end)

  local function one_step(Rule, start, gradient, settings)
    local w = dnn.parameter(tensor(start))
    w.grad = tensor(gradient)
    Rule({ w }, settings):step()
    return w:detach()
  end

  everywhere("LAMB steps by the rate times the weight's norm", function()
    local change = tensor { 1 + 0.3, -1 + 0.4 }
    local wanted = tensor { 3, 4 } - 0.1 * 5 * change / change:norm()
    expect.close(
      wanted,
      one_step(optim.LAMB, { 3, 4 }, { 2, -7 }, { lr = 0.1, weight_decay = 0.1 }),
      1e-5
    )
  end)

  everywhere("Muon steps along the gradient's singular vectors, each by about the rate", function()
    local gradient = dnn.randn(4, 2, 3, 3) * tensor({ 1, 2, 4, 8 }):reshape(4, 1, 1, 1)
    local change =
      -one_step(optim.Muon, (gradient * 0):totable(), gradient:totable(), { lr = 1 }):flatten(2)
    local rows = gradient:flatten(2)
    local squares, vectors = rows:matmul(rows:transpose()):eigh()
    local gains = vectors:transpose():matmul(change):matmul(rows:transpose()):matmul(vectors)
      / squares:sqrt()
    assert.near(0, (gains - 0.93 * dnn.eye(4)):abs():max():item(), 0.3)
  end)
end)

describe("combined optimizers", function()
  local function members(net)
    return {
      optim.Muon(net:parameters "*.weight", { lr = 0.1 }),
      Lion(net:parameters "*.bias", { lr = dnn.schedule.cosine(0.01, { steps = 8 }) }),
    }
  end

  everywhere("train as they do apart, in one step", function()
    local function apart(net)
      local both = members(net)
      return {
        backward = function(_, loss) loss:backward() end,
        step = function() return both[1]:step(), both[2]:step() end,
      }
    end
    local together = train(function(net) return optim.combine(members(net)) end, COMPILED)
    expect.close(train(apart, COMPILED), together, 1e-6)
  end)

  on_cpu("resume exactly under a Solver, with a rule that has no state", function()
    local Falling =
      optim.define("Falling", { update = function(w, g, _, o) w:sub_(o.lr * g / o.step) end })
    local box = Sandbox.new()
    local function run(out, epochs)
      dnn.seed(1)
      local net = nn.Sequential { nn.Linear(4, 4), nn.Linear(4, 2) }
      local both = { optim.Muon({ net[1].weight }, { lr = 0.1 }), Falling(net[2], { lr = 0.1 }) }
      dnn
        .Solver({
          net = net,
          train = dnn.data.tensors(dnn.randn(8, 4), dnn.randint(1, 2, { 8 }), { classes = 2 }),
          optimizer = optim.combine(both, { clip = 1 }),
          batch_size = 4,
          epochs = epochs,
          out = out,
          quiet = true,
          callbacks = {
            step = function(solver) both[2].lr = solver.step == 1 and 0.3 or both[2].lr end,
          },
        })
        :run()
      return net[1].weight:tobytes() .. net[2].weight:tobytes()
    end
    run(box.folder, 1)
    assert.equal(run(nil, 3), run(box.folder, 3))
    box:remove()
  end)

  on_cpu("refuse a shared parameter, and a member's own clipping", function()
    local net = nn.Linear(1, 1)
    fails("would both train", optim.combine, { optim.SGD(net, { lr = 1 }), Lion(net, { lr = 1 }) })
    fails("give clip to it", optim.combine, { optim.SGD(net, { lr = 1, clip = 1 }) })
  end)
end)
