local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local merge = require("dnnlua.util.options").merge
local plain_optimizer = require "tests.engine.plain_optimizer"

local on_cpu, everywhere = gpu.declare(it)
local holds, fails, nn, optim, tensor = expect.holds, expect.fails, dnn.nn, dnn.optim, dnn.tensor

local STEPS, EPSILON = 5, 2 ^ -23

-- `torch` is where the first weight ends in PyTorch, as torch_optim.py prints it.
local RULES = {
  { "SGD", "", { lr = 0.1 }, torch = -0.300928579241 },
  {
    "SGD",
    "with momentum",
    { lr = 0.1, momentum = 0.9, weight_decay = 0.1 },
    torch = -0.194083214491,
  },
  { "SGD", "in Caffe's form", { lr = 0.1, momentum = 0.9, weight_decay = 0.1, form = "caffe" } },
  { "SGD", "with L1 decay", { lr = 0.1, weight_decay = 0.1, decay_kind = "l1" } },
  { "Nesterov", "", { lr = 0.1 }, torch = -0.131383808636 },
  { "Nesterov", "in Caffe's form", { lr = 0.1, form = "caffe" } },
  { "LARS", "", { lr = 5, trust = 0.02, weight_decay = 0.1 } },
  { "LARC", "", { lr = 0.1, trust = 0.03, weight_decay = 0.1 } },
  { "Adam", "", { lr = 0.1, weight_decay = 0.1 }, torch = -0.281512885097 },
  {
    "Adam",
    "with all options",
    { lr = 0.1, beta1 = 0.5, beta2 = 0.75, eps = 0.1 },
    torch = -0.309524182980,
  },
  { "Adam", "in Caffe's form", { lr = 0.1, eps = 0.01, form = "caffe" } },
  { "AdamW", "", { lr = 0.1 }, torch = -0.284496352356 },
  { "RMSProp", "", { lr = 0.01 }, torch = -0.324510173614 },
  {
    "RMSProp",
    "with all options",
    { lr = 0.1, momentum = 0.5, rho = 0.75, eps = 0.1 },
    torch = -0.214676785218,
  },
  { "AdaGrad", "", { lr = 0.1 }, torch = -0.324533679252 },
  { "AdaDelta", "", { lr = 1, eps = 0.01 }, torch = -0.149569443797 },
}

local function wave(f, size, phase)
  local numbers = {}
  for i = 1, size do
    numbers[i] = f(i + phase)
  end
  return numbers
end

-- The problem: parameter p starts as a cosine, and its gradient is a sine plus half its value. The
-- rate falls with each step, which tells Caffe's momentum from PyTorch's.
local function train_plainly(name, settings, size, p)
  local update, weights = plain_optimizer(name, settings), wave(math.cos, size, p)
  for step = 1, STEPS do
    local gradients = wave(math.sin, size, p + 3 * step)
    for i, weight in ipairs(weights) do
      gradients[i] = gradients[i] + weight / 2
    end
    update(weights, gradients, settings.lr / step)
  end
  return weights
end

local function train(name, settings, sizes, wrap)
  local parameters = {}
  for p, size in ipairs(sizes) do
    parameters[p] = dnn.parameter(tensor(wave(math.cos, size, p)))
  end
  local function lr(iteration) return settings.lr / (iteration + 1) end
  local optimizer = optim[name](parameters, merge(settings, { lr = lr }))
  local run = wrap(function(pushes)
    for p, parameter in ipairs(parameters) do
      parameter.grad = pushes[p] + parameter / 2
    end
    optimizer:step()
  end)
  for step = 1, STEPS do
    local pushes = {}
    for p, size in ipairs(sizes) do
      pushes[p] = tensor(wave(math.sin, size, p + 3 * step))
    end
    run(pushes)
  end
  return parameters
end

local function at_once(f) return f end
local function compiled(f) return dnn.compile(f, { precision = "fp32" }) end

local function check_rule(name, settings, sizes, wrap)
  for p, parameter in ipairs(train(name, settings, sizes, wrap)) do
    local wanted = train_plainly(name, settings, sizes[p], p)
    expect.close({ wanted, 1 }, { parameter:totable(), 1 }, 32 * EPSILON, "parameter " .. p)
  end
end

describe("the rule", function()
  for _, rule in ipairs(RULES) do
    local name, title, settings = rule[1], (rule[1] .. " " .. rule[2]):gsub(" $", ""), rule[3]
    everywhere(
      title .. " follows its formula",
      function() check_rule(name, settings, { 1, 37, 2051 }, compiled) end
    )
    if rule.torch then
      it(
        title .. " has PyTorch's formula",
        function() assert.near(rule.torch, train_plainly(name, settings, 1, 1)[1], 1e-12) end
      )
    end
  end
end)

describe("an optimizer", function()
  -- Returns a step that gives the parameters the gradients in its argument.
  local function pushing(optimizer, parameters, precision)
    local step = dnn.compile(function(gradients)
      local loss = 0
      for i, parameter in ipairs(parameters) do
        loss = loss + (parameter * gradients[i]):sum()
      end
      optimizer:backward(loss)
      optimizer:step()
    end, { precision = precision or "fp32" })
    return function(...) step { ... } end
  end

  local function pair(value)
    return { dnn.parameter(tensor { value }), dnn.parameter(tensor { value }) }
  end

  everywhere(
    "steps at once as well",
    function() check_rule("AdamW", { lr = 0.1 }, { 5, 24 }, at_once) end
  )

  everywhere("handles many parameters of odd sizes", function()
    local sizes = { 20011 }
    for p = 2, 150 do
      sizes[p] = p * 7 % 67 + 1
    end
    check_rule("LARS", { lr = 5, trust = 0.02 }, sizes, compiled)
  end)

  for _, scale in ipairs { 1, 1024 } do
    everywhere("clips by the global norm at a loss scale of " .. scale, function()
      local w = pair(0)
      local optimizer = optim.SGD(w, { lr = 1, clip = 1, loss_scale = scale })
      local push = pushing(optimizer, w)
      push(3, 4)
      expect.close({ -0.6, -0.8 }, dnn.cat(w), EPSILON)
      assert.equal(5, optimizer:status().gradient_norm)
      push(-0.5, -0.25) -- within the limit
      expect.close({ -0.1, -0.55 }, dnn.cat(w), 2 * EPSILON)
    end)
  end

  everywhere("skips a step that overflows, and halves the scale", function()
    local w, twin = pair(1), pair(1)
    local optimizer = optim.Adam(w, { lr = 0.1 })
    local push, push_twin =
      pushing(optimizer, w, "fp16"), pushing(optim.Adam(twin, { lr = 0.1 }), twin)
    push(1, 2)
    local before = dnn.cat(w):totable()
    push(1, math.huge)
    push(0 / 0, 1)
    holds(before, dnn.cat(w))
    local status = optimizer:status()
    assert.same(
      { 2 ^ 14, 1, 2, 2 },
      { status.loss_scale, status.steps, status.skipped, status.skipped_in_a_row }
    )
    -- The moments and the step count were left alone too.
    push(-3, 1)
    push_twin(1, 2)
    push_twin(-3, 1)
    holds(dnn.cat(twin):totable(), dnn.cat(w))
    assert.same({ 0, 4 }, { optimizer:status().skipped_in_a_row, optimizer.iteration })
  end)

  everywhere("finds the scale at which fp16 gradients fit", function()
    local layer, x = nn.Linear(1, 1, { bias = false }), dnn.ones(1, 1)
    local optimizer = optim.SGD(layer, { lr = 1 })
    local step = dnn.compile(function()
      optimizer:backward(layer(x):sum() * 4)
      optimizer:step()
    end, { precision = "fp16" })
    layer.weight:zero_()
    for _ = 1, 5 do
      step()
    end
    assert.same({ 2 ^ 13, 3 }, { optimizer:status().loss_scale, optimizer:status().skipped })
    holds({ { -8 } }, layer.weight)
  end)

  everywhere("doubles the scale after 2000 good steps", function()
    local w = pair(0)
    local optimizer = optim.SGD(w, { lr = 1, loss_scale = "dynamic" })
    local push = pushing(optimizer, w)
    for _ = 1, 1999 do
      push(1, 2)
    end
    assert.equal(2 ^ 16, optimizer:status().loss_scale)
    push(1, 2)
    push(1, 2)
    assert.equal(2 ^ 17, optimizer:status().loss_scale)
    holds({ -2001, -4002 }, dnn.cat(w))
  end)

  everywhere("accumulates small batches into the step of the large one", function()
    local function trained(parts)
      dnn.seed(1)
      local net = nn.Sequential { nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3) }
      local x, y, size = dnn.randn(12, 5), dnn.randn(12, 3), 12 // parts
      local optimizer = optim.Nesterov(
        net,
        { lr = function(i) return 0.5 / (i + 1) end, clip = 0.5, accumulate = parts }
      )
      local step = compiled(function(inputs, targets)
        optimizer:backward(nn.mse(net(inputs), targets))
        optimizer:step()
      end)
      for call = 0, 3 * parts - 1 do
        local rows = { { call % parts * size + 1, (call % parts + 1) * size } }
        step(x[rows], y[rows])
      end
      assert.equal(3, optimizer.iteration)
      return net[1].weight
    end
    expect.close(trained(1), trained(3), 8 * EPSILON)
  end)

  everywhere("obeys each parameter's multipliers, and later changes", function()
    local w = pair(8)
    local optimizer = optim.SGD(w, { lr = 0.25, weight_decay = 0.5 })
    local push = pushing(optimizer, w)
    w[1].lr_mult, w[2].decay_mult = 2, 0
    push(4, 4)
    holds({ 4, 7 }, dnn.cat(w))
    w[1].lr_mult, optimizer.lr = 0, 1
    push(4, 4)
    holds({ 4, 3 }, dnn.cat(w))
  end)

  on_cpu("can step twice in one compiled function", function()
    local w = dnn.parameter(tensor { 8 })
    local optimizer = optim.SGD({ w }, { lr = function(i) return 1 / 2 ^ (i + 2) end })
    compiled(function()
      for _ = 1, 2 do
        optimizer:backward(w * w)
        optimizer:step()
      end
    end)()
    assert.same({ 3, 2 }, { w:item(), optimizer.iteration })
  end)

  on_cpu("leaves frozen and unused parameters alone, and a shared one steps once", function()
    local w, unused = pair(1), dnn.parameter(dnn.ones(1))
    w[2].requires_grad = false
    pushing(optim.SGD({ w[1], w[2], unused, w[1] }, { lr = 0.25, weight_decay = 1 }), w)(1, 1)
    holds({ 0.5, 1, 1 }, dnn.cat { w[1], w[2], unused })
  end)

  on_cpu("says what is wrong with its use", function()
    local w = pair(1)
    local optimizer = optim.SGD(w, { lr = 1 })
    fails('SGD needs the option "lr"', optim.SGD, w, {})
    fails('did you mean "weight_decay"?', optim.Adam, w, { lr = 1, weightdecay = 1 })
    fails("entry 1 is not a parameter", optim.SGD, { dnn.ones(1) }, { lr = 1 })
    fails("got no parameters to train", optim.SGD, nn.ReLU(), { lr = 1 })
    fails("call optimizer:backward(loss) first", optimizer.step, optimizer)
    fails("the loss must be one number, not [2]", optimizer.backward, optimizer, dnn.cat(w))
    fails('give it loss_scale = "dynamic"', pushing(optimizer, w, "fp16"), 1, 1)
    optimizer.lr = function() return -1 end
    fails("lr must be a number of 0 or more, not -1", pushing(optimizer, w), 1, 1)
  end)
end)
