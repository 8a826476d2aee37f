local core = require "dnnlua.core"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local scope = require "dnnlua.util.scope"
local trace = require "dnnlua.graph.trace"

local on_cpu, everywhere = gpu.declare(it)
local holds, fails, nn, tensor = expect.holds, expect.fails, dnn.nn, dnn.tensor

local function compile(f, precision) return dnn.compile(f, { precision = precision or "fp32" }) end

-- Also returns a function that tells how often `f` was traced.
local function counting(f)
  local traces = 0
  return compile(function(...)
    trace.outside(function() traces = traces + 1 end) -- or each run would repeat it
    return f(...)
  end),
    function() return traces end
end

describe("a compiled function is traced", function()
  on_cpu("once for each shape and dtype", function()
    local double, traces = counting(function(x) return x * 2 end)
    for _ = 1, 2 do
      holds({ 2 }, double(tensor { 1 }))
      holds({ 4, 6 }, double(tensor { 2, 3 }))
      holds({ 8 }, double(tensor({ 4 }, { dtype = "i32" })))
    end
    assert.equal(3, traces())
  end)

  everywhere("and its kernels are chosen, in the first call alone", function()
    local run, x = compile(nn.Conv2d(32, 32, 3, { groups = 8 })), dnn.ones(1, 32, 6, 6)
    local prepare, searches = core.program, 0
    local _ <close> = scope.set(core, "program", function(device, steps, settings)
      if settings.tune then searches = searches + 1 end
      return prepare(device, steps, settings)
    end)
    for _ = 1, 3 do
      run(x)
      assert.equal(1, searches)
    end
  end)

  on_cpu("once for each mode", function()
    local net = nn.Sequential { nn.Dropout(1) }
    local run, traces = counting(net)
    for _ = 1, 2 do
      net:train()
      holds({ 0 }, run(dnn.ones(1)))
      net:eval()
      holds({ 1 }, run(dnn.ones(1)))
    end
    assert.equal(2, traces())
  end)

  on_cpu("again when a parameter is frozen", function()
    local a, b = dnn.parameter(dnn.ones(1)), dnn.parameter(dnn.ones(1))
    local optimizer = dnn.optim.SGD({ a, b }, { lr = 1 })
    local step, traces = counting(function()
      optimizer:backward(a + b)
      optimizer:step()
    end)
    for _, trains in ipairs { true, false, false, true } do
      b.requires_grad = trains
      step()
    end
    assert.same({ -3, -1, 2 }, { a:item(), b:item(), traces() })
  end)

  everywhere("once for all values of a number", function()
    local scale, traces = counting(function(x, factor) return x * factor end)
    for factor = 1, 4 do
      holds({ factor / 2 }, scale(dnn.ones(1), factor / 2))
    end
    assert.equal(1, traces())
  end)

  on_cpu("once for each string, boolean and layout of tables", function()
    local apply, traces = counting(function(name, batch)
      local y = batch.x[name](batch.x) + (batch.extra and batch.extra[1] or 0)
      return { y = batch.negate and -y or y, name = name }, nil, 7
    end)
    for _ = 1, 2 do
      local x = tensor { -1 }
      local result, nothing, seven = apply("abs", { x = x })
      assert.same({ 1, "abs", true, 7 }, { result.y:item(), result.name, nothing == nil, seven })
      holds({ 0 }, apply("relu", { x = x }).y)
      holds({ -1 }, apply("abs", { x = x, negate = true }).y)
      holds({ 4 }, apply("abs", { x = x, extra = { 3 } }).y)
    end
    assert.equal(4, traces())
  end)
end)

describe("a compiled function", function()
  everywhere("gives results that outlive later calls", function()
    local double, results = compile(function(x) return x * 2 end), {}
    for i = 1, 4 do
      results[i] = double(tensor { i })
    end
    holds({ 2, 4, 6, 8 }, dnn.cat(results))
  end)

  everywhere("still runs after another has made the arena grow", function()
    local double = compile(function(x) return x * 2 end)
    for i = 1, 3 do
      for _ = 1, 3 do
        holds({ 2 * i }, double(tensor { i }))
      end
      holds(16 ^ (i + 2), compile(function(x) return x:sum() end)(dnn.ones(16 ^ (i + 2))))
    end
  end)

  on_cpu("returns copies of arguments and captured tensors", function()
    local captured, x = tensor { 1, 2 }, tensor { 3, 4 }
    for _, result in ipairs { compile(function(y) return y, captured, captured[1] end)(x) } do
      result:zero_()
    end
    holds({ 1, 2, 3, 4 }, dnn.cat { captured, x })
  end)

  on_cpu("sees what a captured tensor holds at each call", function()
    local captured = tensor { 1 }
    local read = compile(function() return captured * 2 end)
    holds({ 2 }, read())
    captured:fill_(5)
    holds({ 10 }, read())
  end)

  on_cpu("takes slices, and calls other compiled functions", function()
    local inner = compile(function(x) return x + 1 end)
    local outer = compile(function(x) return inner(inner(x)) end)
    holds({ 4, 6 }, outer(tensor({ { 1, 2 }, { 3, 4 } }):select(2, 2)))
  end)

  everywhere("rounds where it is told to convert", function()
    local round = compile(function(x) return x:to("bf16"):to "f32" end)
    holds({ 1 }, round(tensor { 1.001 }))
  end)

  everywhere("draws the same dropout as at once, and anew on each call", function()
    local x = dnn.parameter(dnn.ones(2, 8, 5, 5))
    local function drop()
      local y = dnn.ops.dropout(x, 0.75)
      x.grad = nil
      y:sum():backward()
      return y
    end
    local function three_draws(f)
      dnn.seed(3)
      return { f():totable(), f():totable(), f():totable() }
    end
    local wanted = three_draws(drop)
    assert.same(wanted, three_draws(compile(drop)))
    assert.is_not.same(wanted[2], wanted[3])
    holds(wanted[3], x.grad)
    local kept = tensor(wanted, { device = "cpu" })
    assert.near(0.25, kept:eq(4):mean():item(), 0.05)
    assert.near(0.75, kept:eq(0):mean():item(), 0.05)
  end)

  on_cpu("shows its plan", function()
    local run = compile(function(x) return x:matmul(x):relu() end)
    fails("no plan until", run.plan, run)
    run(dnn.ones(2, 2))
    expect.contains(run:plan(), "matmul")
    assert.is_string(run:plan(2))
    fails("and so no step 9", run.plan, run, 9)
  end)

  on_cpu("handles a very long chain", function()
    local w = dnn.parameter(dnn.ones({ 3 }, { dtype = "f64" }))
    local function chain(x)
      for _ = 1, 1000 do
        x = (x * w):sin() + 0.1
      end
      x:sum():backward()
      local gradient = w.grad
      w.grad = nil
      return dnn.cat { x, gradient }
    end
    local x = dnn.tensor({ 0.1, 0.2, 0.3 }, { dtype = "f64" })
    expect.close(chain(x), compile(chain)(x), 1e-13)
  end)

  everywhere("handles more operands and sums than fit in one kernel", function()
    local terms = {}
    for i = 1, 100 do
      terms[i] = tensor { i, 1 }
    end
    local total, sums = compile(function(list)
      local sum, parts = 0, {}
      for i, term in ipairs(list) do
        sum, parts[i] = sum + term, (list[1] * term):sum()
      end
      return sum, dnn.stack(parts)
    end)(terms)
    holds({ 5050, 100 }, total)
    holds(dnn.range(2, 101, { device = "cpu" }):totable(), sums)
  end)
end)

describe("a write in a compiled function", function()
  everywhere("reaches captured tensors and arguments", function()
    local calls, x = dnn.zeros(1), dnn.zeros(2, 2)
    local bump = compile(function(y) y:add_(calls:add_(1)) end)
    for _ = 1, 3 do
      bump(x:select(2, 1))
    end
    holds({ 3 }, calls)
    holds({ { 6, 0 }, { 6, 0 } }, x)
  end)

  everywhere("comes after the reads that precede it", function()
    local a, b = tensor { 1, 2 }, tensor { 3, 4 }
    local swap = compile(function()
      local old, doubled = a:clone(), a * 2
      a:copy_(b)
      b:copy_(old)
      return doubled + a
    end)
    holds({ 5, 8 }, swap())
    holds({ 7, 10 }, swap())
    holds({ 5, 8 }, swap())
    holds({ 3, 4, 1, 2 }, dnn.cat { a, b })
  end)

  everywhere("may use the tensor's own transpose and sum", function()
    local x = tensor { { 1, 2 }, { 3, 4 } }
    compile(function() x:add_(x:transpose()):sub_(x:sum()) end)()
    holds({ { -18, -15 }, { -15, -12 } }, x)
  end)

  on_cpu("to an intermediate shows in its slices, and not in its copies", function()
    local row, copy = compile(function(x)
      local y = x + 1
      local first, before = y[1], y:reshape(2)
      y:mul_(10)
      return first, before
    end)(tensor { { 1 }, { 2 } })
    holds({ 20 }, row)
    holds({ 2, 3 }, copy)
  end)

  on_cpu("to a tensor that it makes does not last", function()
    local f = compile(function(x) return tensor({ 1 }):add_(x) + dnn.zeros(1):add_(x) end)
    holds({ 5 }, f(tensor { 2 }))
    holds({ 5 }, f(tensor { 2 }))
  end)

  on_cpu("leaves backward the clone that it was given", function()
    local w, x = dnn.parameter(dnn.ones(1, 1, 1, 2)), tensor { { { { 3, 4 } } } }
    compile(function()
      local y = dnn.ops.conv2d(x:clone(), w)
      x:zero_()
      y:backward()
    end)()
    holds({ 3, 4 }, w.grad:flatten())
  end)

  on_cpu("is refused if the tensor has two names", function()
    local x, message = dnn.ones(2), "also gets under another name"
    local add = compile(function(a, b) return a:add_(1) + b end)
    holds({ 3, 3 }, add(dnn.ones(2), x))
    fails(message, add, x, x)
    fails(message, compile(function(a) return x:add_(1) + a end), x[1])
    fails(message, compile(function(a) return a:add_(1) + x end), x)
    holds({ 3, 3 }, compile(function(a, b) return a + b + x end)(x, x))
  end)
end)

describe("gradients that a compiled function leaves", function()
  local function setup_line()
    local w = dnn.parameter(tensor { 1, 2 })
    local function backward(x) (w * x):sum():backward() end
    return w, backward, dnn.optim.SGD({ w }, { lr = 1 })
  end

  everywhere("add up with those made at once", function()
    local w, backward = setup_line()
    local compiled = compile(backward)
    for i, f in ipairs { compiled, backward, compiled, compiled, backward, compiled } do
      f(tensor { 1, 10 })
      holds({ i, 10 * i }, w.grad)
    end
  end)

  everywhere("serve a step that is compiled apart, or at once", function()
    local w, backward, optimizer = setup_line()
    local function step() optimizer:step() end
    for i, pair in ipairs {
      { compile(backward), compile(step) },
      { compile(backward), step },
      { backward, compile(step) },
    } do
      for _ = 1, 3 do
        pair[1](tensor { 1, 10 })
        pair[2]()
        assert.is_nil(w.grad)
      end
      holds({ 1 - 3 * i, 2 - 30 * i }, w)
    end
  end)
end)

describe("a weight's 16-bit copy", function()
  for _, precision in ipairs { "bf16", "fp16" } do
    everywhere("follows every write in " .. precision, function()
      local layer, x = nn.Linear(2, 1, { bias = false }), tensor { { 1, 1 } }
      local w, optimizer = layer.weight, dnn.optim.SGD(layer, { lr = 1, loss_scale = 1 })
      local function step()
        optimizer:backward(w:sum())
        optimizer:step()
      end
      local function bump() w:add_(1) end
      local compiled_bump, compiled_step = compile(bump), compile(step)
      compiled_bump() -- both are traced before there is a copy
      compiled_step()
      local forward = compile(layer, precision)
      for _, change in ipairs {
        function() w:fill_(1) end,
        function() w[{ 1, 2 }] = 5 end,
        function() w:copy_(tensor({ 7, 8 }, { device = "cpu" })) end,
        bump,
        compiled_bump,
        step,
        compiled_step,
      } do
        change()
        holds({ { w:sum():item() } }, forward(x))
      end
      holds({ { 17 } }, compile(function() return layer(x, bump()) end, precision)())
    end)
  end

  on_cpu("leaves the master its digits, in either format", function()
    local layer, x = nn.Linear(1, 1, { bias = false }), dnn.ones(1, 1)
    local weight = 1 + 2 ^ -9 + 2 ^ -20
    layer.weight:fill_(weight)
    holds({ { 1 } }, compile(layer, "bf16")(x))
    holds({ { 1 + 2 ^ -9 } }, compile(layer, "fp16")(x))
    holds({ { weight } }, compile(layer, "fp32")(x))
  end)
end)

describe("tracing", function()
  on_cpu("cannot read a tensor, but can print it", function()
    local x = dnn.ones(1)
    fails("cannot be read inside dnn.compile", compile(x.item), x)
    fails("cannot be read inside dnn.compile", compile(function() return x:totable() end))
    fails("number arguments are tensors too", compile(function(n) return n > 1 end), 2)
    assert.equal("tensor f32 [1] on cpu, traced", compile(tostring)(x))
  end)

  on_cpu("refuses what cannot be replayed", function()
    local escaped = compile(function(x)
      local y = x + 1
      return coroutine.wrap(function() return y end)
    end)(dnn.ones(1))()
    fails("made inside dnn.compile and has no data", escaped.item, escaped)
    fails("made inside dnn.compile and has no data", compile(escaped.relu), escaped)
    fails("a parameter cannot be made inside", compile(function() nn.Linear(1, 1) end))
    fails("gradients cannot flow out", compile(escaped.relu), dnn.parameter(dnn.ones(1)) * 2)
  end)

  on_cpu("that fails changes nothing", function()
    local net = nn.Sequential { nn.Linear(2, 2), nn.BatchNorm(2) }
    local optimizer, is_broken = dnn.optim.SGD(net, { lr = 1 }), true
    local function bytes() return net[1].weight:tobytes() .. net[2].running_mean:tobytes() end
    local before, x = bytes(), tensor { { 1, 2 }, { 3, 5 }, { 0, 1 } }
    local step = compile(function()
      optimizer:backward(net(x):exp():sum())
      optimizer:step()
      assert(not is_broken, "broken")
    end, "bf16")
    fails("broken", step)
    assert.same({ before, 0 }, { bytes(), optimizer.iteration })
    assert.is_nil(net[1].weight.grad)
    is_broken = false
    step()
    assert.is_not.equal(before, bytes())
    assert.equal(1, optimizer.iteration)
  end)
end)
