-- Compiled code gives what the same Lua gives eagerly, or an error that names the variable.
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"

local on_cpu, everywhere = gpu.declare(it)
local fails, nn = expect.fails, dnn.nn

-- `make` gives a function of a tensor, and one that changes Lua's state before call `i`.
-- Returns how many traces the calls took.
local function agree(make, calls)
  local results, traces, count = {}, {}, 0
  for run, eager in ipairs { true, false } do
    dnn.seed(1)
    local f, change = make()
    local step = dnn.compile(f, { eager = eager, precision = "fp32" })
    results[run] = {}
    for i = 1, calls or 6 do
      if change then change(i) end
      results[run][i] = step(dnn.tensor { { i, 2 }, { 3, -4 } }):detach()
      if not eager and not traces[step.latest] then
        traces[step.latest], count = true, count + 1
      end
    end
  end
  for i, wanted in ipairs(results[1]) do
    expect.close(wanted, results[2][i], 1e-6, "call " .. i)
  end
  return count
end

describe("a compiled function follows", function()
  local cases = {
    ["a global"] = function()
      local globals = {}
      return load("return function(x) return x:clamp(0, top or 1) end", "=script", "t", globals)(),
        function(i) globals.top = i > 2 and i or nil end
    end,
    ["a nested field, through a helper"] = function()
      local config = { loss = { mode = "abs" } }
      local function section() return config.loss end
      return function(x) return x[section().mode](x) end, function(i)
        config.loss.mode = i % 2 == 0 and "relu" or "abs"
      end
    end,
    ["a function that is replaced"] = function()
      local activate
      local function helper(x) return activate(x) end
      return function(x) return helper(x) end, function(i)
        activate = function(x) return x:clamp(-i) end
      end
    end,
    ["a list that grows"] = function()
      local terms = {}
      return function(x)
        for _, term in ipairs(terms) do
          x = x + term
        end
        return x
      end, function(i) terms[i] = i end
    end,
    ["a length and a computed key"] = function()
      local list, weights = {}, { 1, 2, 3, 4, 5, 6 }
      return function(x) return x * weights[#list] end, function(i) list[i] = true end
    end,
    ["an object's class"] = function()
      local Class = { gain = 1 }
      Class.__index = Class
      function Class:__call(x) return x:clamp(self.gain) end
      local object = setmetatable({}, Class)
      return object, function(i) (i < 4 and Class or object).gain = i end
    end,
    ["a metatable's fallback"] = function()
      local class = {}
      local object = setmetatable({}, class)
      return function(x) return x:clamp(object.low or 0) end, function(i)
        class.__index = i > 1 and { low = i } or nil
      end
    end,
    ["a metamethod that is replaced"] = function()
      local class = { __call = print }
      return setmetatable({}, class),
        function(i)
          function class.__call(_, x) return x:clamp(i) end
        end
    end,
    ["a metatable that it swaps"] = function()
      local odd, even = { __index = { low = 1 } }, { __index = { low = 2 } }
      local object = setmetatable({}, odd)
      return function(x)
        setmetatable(object, getmetatable(object) == odd and even or odd)
        return x:clamp(object.low)
      end
    end,
    ["what C inherits through a proxy"] = function()
      local lows = { 0 }
      local proxy = setmetatable({}, { __index = lows })
      return function(x) return x:clamp(table.unpack(proxy, 1, 1)) end, function(i) lows[1] = i end
    end,
    ["options that an op inherits"] = function()
      local defaults = {}
      return function(x) return x:var(1, setmetatable({}, { __index = defaults })) end, function(
        i
      )
        defaults.correction = i % 2
      end
    end,
    ["a module that it is the first to require"] = function()
      package.loaded.limits, package.preload.limits = nil, function() return { low = 0 } end
      return function(x) return x:clamp(require("limits").low) end, function(i)
        if i > 1 then require("limits").low = i end
      end
    end,
    ["a local of stripped code"] = function()
      local source = "local c = ... return function(x) local w = c.w return x * w + x:clamp(w) end"
      local config = {}
      return load(string.dump(load(source), true))(config), function(i) config.w = i end
    end,
    ["the sign of zero"] = function()
      local zero = 0.0
      return function(x) return (x / zero):sign() end, function() zero = -zero end
    end,
    ["options that an op reads"] = function()
      local settings = {}
      return function(x) return x:var(1, settings) end, function(i)
        settings.correction = i % 2 == 0 and 0 or nil
      end
    end,
    ["a tensor that is replaced"] = function()
      local mask
      return function(x) return x * mask end, function(i) mask = dnn.tensor { i, 0 } end
    end,
    ["a layer's nested fields"] = function()
      local layer = nn.define("Scale", {
        init = function(self) self.config = { t = 1 } end,
        forward = function(self, x) return x:clamp(self.low) * self.config.t end,
      })()
      return layer,
        function(i)
          layer.config.t, layer.low = i // 2, i > 4 and 0 or nil
        end
    end,
    ["a built-in layer's options, and new layers"] = function()
      local net = nn.Sequential { nn.BatchNorm(2) }
      return function(x) return net(x) + net[1].running_mean end, function(i)
        if i == 2 then net[1].momentum = 1 end
        if i == 3 then net[1].options.eps = 1 end
        if i == 5 then net:add(nn.ReLU()) end
      end
    end,
    ["a field that it sets and puts back"] = function()
      local layer = nn.LeakyReLU(0.5)
      return function(x)
        local usual = layer.slope
        layer.slope = 0.25
        x = layer(x)
        layer.slope = usual
        return layer(x)
      end
    end,
    ["a tensor that it replaces"] = function()
      local sum = dnn.zeros(1)
      return function(x)
        sum = sum + x
        return sum
      end
    end,
    ["a metatable that is replaced"] = function()
      local object = {}
      return function(x) return x * object.gain end, function(i)
        setmetatable(object, { __index = { gain = i } })
      end
    end,
    ["the parameters of a net and of an optimizer"] = function()
      local net, trained = nn.Sequential { nn.Linear(1, 1) }, { dnn.parameter(dnn.ones(1)) }
      local optimizer = dnn.optim.SGD(trained, { lr = 1 })
      return function()
        local total = trained[1]:sum()
        for _, parameter in ipairs(net:parameters()) do
          total = total + parameter:sum()
        end
        optimizer:backward(total)
        optimizer:step()
        return total
      end, function(i)
        if i == 3 then net:add(nn.Linear(1, 1)) end
        if i == 4 then trained[2] = net[1].bias end
      end
    end,
    ["a queue"] = function()
      local queue = {}
      return function(x)
        table.insert(queue, x * 2)
        if #queue > 2 then table.remove(queue, 1) end
        return dnn.cat(queue)
      end
    end,
    ["a number that it copies before a change"] = function()
      local a, b = 1, 2
      return function(x)
        local before = a
        a, b = b, a + b
        b = b + 1
        return x * before + a - b
      end
    end,
  }
  for _, name in ipairs(require("dnnlua.util.options").sorted_keys(cases)) do
    on_cpu(name, function() agree(cases[name]) end)
  end
end)

describe("a compiled function needs few traces for", function()
  everywhere("a weight that changes on every call", function()
    assert.equal(
      2,
      agree(function()
        local config = { weight = 1.0 }
        return function(x) return config.weight * x:abs() + x / (1 + config.weight) end, function(
          i
        )
          config.weight = 1 / i
        end
      end, 40)
    )
  end)

  on_cpu("a counter that only decides a branch", function()
    assert.equal(
      2,
      agree(function()
        return nn.define("Alternate", {
          init = function(self) self.calls = 0 end,
          forward = function(self, x)
            self.calls = self.calls + 1
            return self.calls % 3 == 0 and -x or x
          end,
        })()
      end, 40)
    )
  end)

  everywhere("an optimizer that steps on every fifth update of another", function()
    assert.equal(
      2,
      agree(function()
        local a, b = dnn.parameter(dnn.zeros(1)), dnn.parameter(dnn.zeros(1))
        local critic, generator = dnn.optim.SGD({ a }, { lr = 1 }), dnn.optim.SGD({ b }, { lr = 1 })
        return function()
          critic:backward(a:sum())
          critic:step()
          if critic.iteration % 5 == 0 then
            generator:backward(b:sum())
            generator:step()
          end
          return dnn.cat { a, b }
        end
      end, 40)
    )
  end)

  on_cpu("a changing weight in a branch that alternates", function()
    assert.equal(
      3,
      agree(function()
        local weight, is_on = 1, false
        return function(x) return is_on and weight * x or -x end, function(i)
          weight, is_on = i, i % 2 == 0
        end
      end, 40)
    )
  end)

  on_cpu("an input that it marks for dnn.grad", function()
    assert.equal(
      1,
      agree(function()
        return function(x)
          local y = x * 2
          y.requires_grad = true
          return dnn.grad((y * y):sum(), y)
        end
      end)
    )
  end)

  everywhere("state that it makes on its first call", function()
    assert.equal(
      2,
      agree(function()
        local states = {}
        return function(x)
          states.x = states.x or { sum = dnn.zeros(2, 2) }
          return states.x.sum:add_(x) * 1
        end
      end, 20)
    )
  end)

  on_cpu("a tensor that it leaves in a variable, and fields that it does not read", function()
    local hidden
    assert.equal(
      1,
      agree(function()
        local config = { gain = 2, log = {} }
        return function(x)
          hidden = x * config.gain
          return hidden + 1
        end, function(i)
          config.step, config.log[i] = i, i
        end
      end, 20)
    )
    expect.holds({ { 40, 4 }, { 6, -8 } }, hidden)
  end)
end)

describe("a compiled function makes anew on each call", function()
  on_cpu("the objects and closures that it assigns or returns", function()
    local class, kept = {}, nil
    local step = dnn.compile(function(x)
      local calls, y = 0, x * 2
      kept = setmetatable({ y = y }, class)
      return function()
        calls = calls + 1
        return y * calls
      end
    end)
    local first, object = step(dnn.ones(1)), kept
    local second = step(dnn.full({ 1 }, 5))
    expect.holds({ 2, 4, 10, 2, 10 }, dnn.cat { first(), first(), second(), object.y, kept.y })
    assert.equal(class, getmetatable(kept))
  end)
end)

describe("a compiled function refuses", function()
  on_cpu("state that C or a data set keeps", function()
    local word = ("a b"):gmatch "%a"
    local batch = dnn.data.tensors(dnn.ones(2, 2), dnn.ones(2)):batches { size = 1 }
    fails('the C function "word"', dnn.compile(function() return #word() end))
    fails("reading a file", dnn.compile(function() return io.open "README.md" ~= nil end))
    fails('the C function "seek"', dnn.compile(function() return io.stdin:seek() end))
    fails("the next batch cannot", dnn.compile(function() return batch() end))
    local w = dnn.parameter(dnn.ones(1))
    fails("an optimizer cannot", dnn.compile(function() dnn.optim.SGD({ w }, { lr = 1 }) end))
  end)

  on_cpu("to tell an argument's copy from the argument", function()
    local x, config = dnn.ones(1), {}
    local attend = dnn.compile(function(query, key) return query == key end)
    assert.is_false(attend(x, x:clone()))
    fails("query is a copy", attend, x, x)
    fails("given is a copy", dnn.compile(function(given) return given == config end), config)
    fails("input is a copy", dnn.compile(function(input) return config[input] end), x)
  end)

  on_cpu("a variable that it would be traced for on every call, by name", function()
    local config = { top = 0 }
    local step = dnn.compile(function(x) return x:clamp(0, math.sqrt(config.top)) end)
    fails("config.top (tests/engine/lua_state_spec.lua", function()
      for i = 1, 20 do
        config.top = i
        step(dnn.ones(1))
      end
    end)
  end)

  on_cpu("what gives something new on each call", function()
    local draw, next_one = math.random, coroutine.wrap(function() coroutine.yield(1) end)
    fails("math.random cannot be compiled", dnn.compile(function() return draw() end))
    fails("os.time cannot be compiled", dnn.compile(function() return pcall(os.time) and 1 end))
    fails("dnn.seed cannot be compiled", dnn.compile(function() dnn.seed(1) end))
    fails("a coroutine", dnn.compile(function() return next_one() end))
  end)

  on_cpu("to treat a number argument as the tensor that stands for it", function()
    fails("compared with ==", dnn.compile(function(i) return i % 5 == 0 end), 5)
    fails("given to tostring", dnn.compile(function(i) return tostring(i) end), 5)
    assert.equal("number", dnn.compile(function(i) return type(i) end)(5))
    fails("epoch is a tensor", dnn.compile(function(epoch) return ({ 1 })[epoch] end), 1)
  end)

  on_cpu("to change a table that is its argument", function()
    local step = dnn.compile(function(state) state.m = state.m + 1 end)
    fails("changes a table that is its argument", step, { m = dnn.zeros(1) })
  end)

  on_cpu("and then leaves Lua's variables as they were", function()
    local calls = 0
    fails(
      "math.random",
      dnn.compile(function()
        calls = calls + 1
        return math.random()
      end)
    )
    assert.equal(0, calls)
  end)
end)

describe("a Solver", function()
  local function fit(net, settings)
    local labels = dnn.ones(32, { dtype = "i32" })
    settings.net, settings.train = net, dnn.data.tensors(dnn.randn(32, 4), labels, { classes = 2 })
    settings.batch_size, settings.epochs, settings.quiet = 16, settings.epochs or 3, true
    settings.optimizer = dnn.optim.SGD(net, { lr = 0.01 })
    return dnn.Solver(settings):run()
  end

  on_cpu("runs math.random only with compile = false", function()
    local body = nn.Linear(4, 2)
    local net = nn.define("Skip", {
      init = function(self) self.body = body end,
      forward = function(self, x) return self.body(x) * math.random() end,
    })()
    fails("compile = false", fit, net, {})
    local before = body.weight:detach()
    fit(net, { compile = false })
    assert.equal(1, body.weight:ne(before):all():item())
  end)

  on_cpu("follows a weight that a callback anneals", function()
    local weight = 1
    local result = fit(nn.Linear(4, 2), {
      loss = function(y, labels) return weight * nn.cross_entropy(y, labels) end,
      callbacks = { epoch = function() weight = 0 end },
    })
    assert.equal(0, result.loss)
  end)

  on_cpu("follows its own step in a loss", function()
    local solver
    local result = fit(nn.Linear(4, 2), {
      epochs = 20,
      loss = function(y) return solver and y:sum() * 0 + solver.step or y:sum() end,
      callbacks = { step = function(running) solver = running end, warning = function() end },
    })
    assert.equal(38.5, result.loss)
  end)

  on_cpu("refuses a layer that only a closure holds, unless it is frozen", function()
    local inner = nn.Linear(4, 4)
    local net = nn.Sequential { nn.Linear(4, 4), function(x) return inner(x) end, nn.Linear(4, 2) }
    fails('the net uses "inner"', fit, net, {})
    inner:freeze()
    assert.equal(6, fit(net, {}).steps)
  end)
end)

describe("the numbers", function()
  on_cpu(
    "of var are right far from 0",
    function() expect.holds(1, dnn.tensor({ 1e7, 1e7 + 1, 1e7 + 2 }):var()) end
  )

  on_cpu("of cross_entropy include the gradient of a probability target", function()
    local x = dnn.parameter(dnn.tensor { { 1, 2 } })
    nn.cross_entropy(x, x:softmax()):backward()
    assert.near(0.1966, x.grad[1][1]:item(), 1e-4)
  end)

  on_cpu("of an integer tensor are not cut short in place", function()
    local x = dnn.tensor({ 3 }, { dtype = "i32" })
    fails("would drop the fractions", x.div_, x, 2)
    fails("would drop the fractions", x.mul_, x, 0.5)
    expect.holds({ 5 }, x:add_(2.0))
  end)

  on_cpu("may come from a function that builds a long string", function()
    local step = dnn.compile(function(x) return x * #("x"):rep(5000) end)
    expect.holds({ 5000 }, step(dnn.ones(1)))
  end)
end)
