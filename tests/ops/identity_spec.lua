-- The identities that restate convolutions and batch norm must change nothing. In f64 that shows
-- to the last digits, against the same ops run one by one.
local build = require "dnnlua.compile.build"
local dnn = require "dnnlua"
local scope = require "dnnlua.util.scope"
local switches = require "dnnlua.compile.switches"

local ops = dnn.ops

local function draw(shapes)
  local parameters = {}
  for i, shape in ipairs(shapes) do
    parameters[i] = dnn.parameter(dnn.randn(shape, { dtype = "f64" }) + 0.5)
  end
  return parameters
end

-- The result, then each parameter's gradient.
local function evaluate(f, parameters)
  local y = f(table.unpack(parameters))
  local weights = dnn.range(1, y:numel(), 1, { dtype = "f64" }):sin():reshape(y.shape)
  local loss = ((y + weights) ^ 2):sum()
  loss:backward()
  local found = { y }
  for i, parameter in ipairs(parameters) do
    found[i + 1], parameter.grad = parameter.grad, nil
  end
  return found
end

-- Compares, and returns the steps of the compiled program.
local function check(shapes, f, wishes)
  dnn.use "cpu"
  dnn.seed(1)
  local parameters = draw(shapes)
  local wanted = evaluate(f, parameters)
  local _ <close> = scope.set(build, "poisons", true)
  local _ <close> = scope.set(switches, "restates_f64", true)
  local compiled = dnn.compile(evaluate, wishes)
  for i, got in ipairs(compiled(f, parameters)) do
    local miss, size = (got - wanted[i]):norm():item(), wanted[i]:norm():item()
    assert(miss <= 1e-10 * (size + 1), ("tensor %d misses by %g of %g"):format(i, miss, size))
  end
  return compiled.latest.build.steps
end

local function count(steps, is_counted)
  local found = 0
  for _, step in ipairs(steps) do
    if is_counted(step) then found = found + 1 end
  end
  return found
end

local function sweeps_over(steps, shape)
  local in_memory = table.concat({ shape[1], shape[3], shape[4], shape[2] }, " ")
  return count(
    steps,
    function(step)
      return step.kind == "sweep" and table.concat(step.operands[1].shape, " ") == in_memory
    end
  )
end

local function first_conv(steps)
  for _, step in ipairs(steps) do
    if step.kind == "conv" then return step end
  end
end

describe("a first layer is packed", function()
  for _, case in ipairs {
    { { 2, 3, 20, 24 }, { 8, 3, 7, 7 }, { stride = 2, pad = 3 } },
    { { 2, 3, 19, 17 }, { 5, 3, 7, 7 }, { stride = 2, pad = 3 } },
    { { 2, 3, 8, 8 }, { 32, 3, 5, 5 }, { pad = 2 } },
    { { 3, 1, 9, 12 }, { 4, 1, 3, 3 }, { pad = { 0, 1 } } },
    { { 2, 4, 17, 19 }, { 6, 4, 4, 4 }, { stride = 4 } },
    { { 1, 2, 14, 31 }, { 3, 2, 2, 3 }, { stride = { 5, 4 }, pad = { 1, 9 } } },
  } do
    it("for filters " .. table.concat(case[2], "x"), function()
      local steps = check(
        { case[1], case[2] },
        function(x, w) return ops.conv2d(x, w, nil, case[3]) end
      )
      assert.equal(1, first_conv(steps).window.size[2])
    end)
  end

  it("but not the gradient of the image behind a long filter", function()
    local steps = check({ { 1, 1, 1, 100 }, { 2, 1, 1, 60 } }, ops.conv2d)
    local function is_whole(step) return step.kind == "conv_data" and step.window.size[2] == 60 end
    assert.equal(1, count(steps, is_whole))
  end)

  it("with any window, and so is the gradient of its image", function()
    local next_bits = require("dnnlua.ops.random").stream(3)
    local function up_to(most) return (next_bits() >> 1) % most + 1 end
    for _ = 1, 60 do
      local channels, rows, columns = up_to(4), up_to(5), up_to(7) + 1
      local window = { stride = { up_to(4), up_to(5) }, pad = { up_to(4) - 1, up_to(6) - 1 } }
      local down, across = window.stride[1] == 1 and up_to(3) or 1, up_to(4 // channels)
      window.dilation = { down, across }
      local height, width = (rows - 1) * down + up_to(9), (columns - 1) * across + up_to(20)
      local image = { up_to(2), channels, height, width }
      local steps = check(
        { image, { up_to(9), channels, rows, columns } },
        function(x, w) return ops.conv2d(x, w, nil, window) end
      )
      local function is_wide(step) return step.window and step.window.size[2] > 1 end
      assert.equal(0, count(steps, is_wide))
    end
  end)
end)

describe("channels are padded", function()
  local function is_odd(step)
    if step.kind ~= "matmul" then return false end
    local a, b = step.operands[1].shape, step.operands[2].shape
    return (a[2] | a[3] | b[3]) % 8 ~= 0
  end
  local function matmul(x, w) return x:matmul(w) end
  local function einsum(x, w) return dnn.einsum("ij,jk->ki", x, w) end
  local function after_tanh(x, w) return ops.linear(x:tanh(), w) end
  local function tied(x, w) return x:matmul(w:transpose()) end
  for _, case in ipairs {
    { "for a linear layer with many rows", { { 2, 256, 3 }, { 5, 3 }, { 5 } }, ops.linear, 0 },
    { "for a linear layer with odd inputs", { { 32, 9 }, { 8, 9 }, { 8 } }, ops.linear, 0 },
    { "for a head with few rows", { { 8, 16 }, { 11, 16 } }, ops.linear, 0 },
    { "for a product with one matrix", { { 2, 16, 15 }, { 15, 3 } }, matmul, 0 },
    { "for a product with a transposed matrix", { { 32, 5 }, { 13, 5 } }, tied, 0 },
    { "for an einsum with one matrix", { { 32, 15 }, { 15, 3 } }, einsum, 0 },
    { "for a batch of one matrix", { { 2, 4, 24 }, { 1, 24, 10 } }, matmul, 0 },
    { "for a matrix with odd rows", { { 8, 24 }, { 24, 10 } }, matmul, 0 },
    { "but not for few rows of odd inputs", { { 8, 1025 }, { 8, 1025 } }, ops.linear, 3 },
    { "but not for a small product", { { 64, 5 }, { 5, 3 } }, matmul, 3, large = switches.large },
    { "but not for a thin matrix", { { 64, 58 }, { 16, 58 } }, ops.linear, 3 },
    { "but not for a wider one with two odd sides", { { 64, 150 }, { 150, 150 } }, ops.linear, 3 },
    { "for a wider one with one odd side", { { 64, 150 }, { 152, 150 } }, ops.linear, 0 },
    { "for a thin matrix whose input needs no copy", { { 64, 58 }, { 16, 58 } }, after_tanh, 0 },
    { "but not for a single row", { { 1, 1024 }, { 3, 1024 } }, ops.linear, 3 },
  } do
    it(case[1], function()
      local _ <close> = scope.set(switches, "large", case.large or 1)
      assert.equal(case[4], count(check(case[2], case[3]), is_odd))
    end)
  end

  it("for few rows of odd inputs, where kernels are not timed", function()
    local steps = check({ { 8, 1025 }, { 24, 1025 } }, ops.linear, { deterministic = true })
    assert.equal(0, count(steps, is_odd))
  end)

  it("for a thin 1x1 convolution only if that takes no copy of its input", function()
    local _ <close> = scope.set(switches, "large", 1)
    local function inputs(f)
      return first_conv(check({ { 2, 58, 3, 3 }, { 16, 58, 1, 1 } }, f)).operands[2].shape[2]
    end
    assert.equal(58, inputs(ops.conv2d))
    assert.equal(64, inputs(function(x, w) return ops.conv2d(x:tanh(), w) end))
  end)

  it("once for a weight that is used again", function()
    local _ <close> = scope.set(switches, "large", 1)
    local function is_copy(step) return step.kind == "sweep" and step.operands[1].shape[1] == 1027 end
    local function copies(uses)
      local steps = check({ { 32, 5 }, { 1027, 5 } }, function(x, w)
        for _ = 1, uses do
          x = ops.linear(x, w):slice(2, 1, 5):tanh()
        end
        return x
      end)
      return count(steps, is_copy)
    end
    assert.same({ 2, 2 }, { copies(1), copies(3) }) -- The other sweep is for the gradient.
  end)

  for _, case in ipairs {
    { { 2, 5, 6, 7 }, { 11, 5, 3, 3 }, { pad = 1 }, { 16, 8 } },
    { { 2, 8, 6, 7 }, { 3, 8, 1, 1 }, {}, { 8, 8 } },
    { { 2, 18, 6, 7 }, { 15, 6, 3, 3 }, { groups = 3, stride = 2 }, { 24, 8 } },
    { { 1, 66, 4, 4 }, { 10, 33, 2, 2 }, { groups = 2 }, { 16, 40 } },
    { { 2, 5, 6, 7 }, { 5, 1, 3, 3 }, { groups = 5 }, { 5, 1 } },
  } do
    it("for filters " .. table.concat(case[2], "x"), function()
      local _ <close> = scope.set(switches, "large", 1)
      local steps = check({ case[1], case[2] }, function(x, w)
        local y = ops.conv2d(x:tanh(), w, nil, case[3])
        return ops.conv_transpose2d(y:tanh(), w, nil, case[3])
      end)
      assert.same(case[4], { table.unpack(first_conv(steps).operands[2].shape, 1, 2) })
    end)
  end
end)

describe("batch norm after a widening 1x1 convolution", function()
  local shapes, wide = { { 4, 3, 9, 7 }, { 12, 3, 1, 1 }, { 12 }, { 12 } }, { 4, 12, 9, 7 }

  it("passes over the wide tensor once each way", function()
    local steps = check(
      shapes,
      function(x, w, scale, shift)
        return ops.batch_norm(ops.conv2d(x:relu(), w), scale, shift):relu()
      end
    )
    assert.is_true(sweeps_over(steps, wide) <= 2)
  end)

  it("is right when the convolution has another user", function()
    check(shapes, function(x, w, scale, shift)
      local y = ops.conv2d(x, w)
      return ops.batch_norm(y, scale, shift) * y
    end)
  end)

  it("tracks the same running statistics", function()
    check(shapes, function(x, w, scale, shift)
      local mean, var = dnn.zeros({ 12 }, { dtype = "f64" }), dnn.ones({ 12 }, { dtype = "f64" })
      local y =
        ops.batch_norm(ops.conv2d(x, w), scale, shift, { running_mean = mean, running_var = var })
      return y + (mean * var):reshape(12, 1, 1)
    end)
  end)
end)

describe("batch norm before squeeze-and-excitation", function()
  local image = { 3, 5, 4, 6 }
  local shapes = { image, image, { 5 }, { 5 }, { 5, 5, 1, 1 } }

  local function block(pool)
    return function(x, skip, scale, shift, w)
      local y = ops.batch_norm(x, scale, shift)
      return (y * ops.conv2d(pool(y), w):sigmoid() + skip):relu()
    end
  end

  it(
    "needs no pass for the pool or for its own backward sums",
    function() assert.is_true(sweeps_over(check(shapes, block(ops.global_avg_pool)), image) <= 4) end
  )

  it("is found in a gate that the user wrote", function()
    local function pool(y) return y:mean({ 3, 4 }, { keep_dims = true }) end
    assert.is_true(sweeps_over(check(shapes, block(pool)), image) <= 4)
  end)

  it("is right for a single image whose channels are not innermost", function()
    check({ { 1, 5, 7 }, { 5 }, { 5 } }, function(x, scale, shift)
      local y = ops.batch_norm(x:unsqueeze(3), scale, shift)
      return y * ops.global_avg_pool(y):sigmoid()
    end)
  end)

  it("is right when the result is used in other ways too", function()
    check({ image, { 5 }, { 5 } }, function(x, scale, shift)
      local y = ops.batch_norm(x, scale, shift)
      return y:tanh() * y:mean({ 3, 4 }, { keep_dims = true })
        + (y * y):sum({ 3, 4 }, { keep_dims = true })
        + y
    end)
  end)
end)

describe("a max pool moves ahead of", function()
  local image = { 3, 5, 9, 8 }
  local shapes = { image, { 5 }, { 5 } }
  local function pool(y) return ops.max_pool2d(y, 3, { stride = 2, pad = 1 }) end

  it("batch norm and ReLU, whatever the scale's sign", function()
    local steps = check(
      shapes,
      function(x, scale, shift) return pool(ops.batch_norm(x, scale - 0.5, shift):relu()) end
    )
    assert.equal(1, sweeps_over(steps, image))
  end)

  it("batch norm with fixed statistics", function()
    local fixed = dnn.ones({ 5 }, { dtype = "f64", device = "cpu" })
    check(shapes, function(x, scale, shift)
      local settings = { training = false, running_mean = fixed, running_var = fixed }
      return pool(ops.batch_norm(x, scale - 0.5, shift, settings):leaky_relu(0.1))
    end)
  end)

  it("a convolution's bias", function()
    local steps = check(
      { image, { 6, 5, 3, 3 }, { 6 } },
      function(x, w, bias) return pool(ops.conv2d(x, w, bias, { pad = 1 }):relu6()) end
    )
    assert.equal(0, sweeps_over(steps, { 3, 6, 9, 8 }))
  end)

  it("an activation that is used elsewhere too", function()
    check(shapes, function(x, scale, shift)
      local y = ops.batch_norm(x, scale - 0.5, shift):relu()
      return pool(y) + y:sum()
    end)
  end)

  it("nothing that decreases, or that has been changed, or that no gradient passes", function()
    check(shapes, function(x, scale, shift)
      local y = ops.batch_norm(x, scale, shift)
      local changed = x:detach():relu():mul_(-1)
      return pool(y:leaky_relu(-1)) + pool(changed) + pool(dnn.no_grad(y.relu, y))
    end)
  end)
end)

describe("a concatenation that extends another", function()
  local SHAPES = { { 2, 4, 3, 5 }, { 2, 3, 3, 5 }, { 2, 2, 3, 5 }, { 2, 7, 1, 1 } }

  local function count_copies_of(steps, channels)
    return count(steps, function(step)
      local is_copy = step.kind == "sweep" and #step.instructions == 1 and step.stores[1]
      return is_copy and step.operands[1].shape[4] == channels
    end)
  end

  it("copies nothing of it, and takes no statistics of it again", function()
    local steps = check(
      { SHAPES[1], { 3, 4, 1, 1 }, { 2, 7, 1, 1 }, { 5, 9, 1, 1 } },
      function(x, ...)
        for _, w in ipairs { ... } do
          x = dnn.cat({ x, ops.conv2d(ops.batch_norm(x):tanh(), w) }, 2)
        end
        return ops.batch_norm(x)
      end
    )
    assert.equal(0, count_copies_of(steps, 7) + count_copies_of(steps, 9))
    local function sums_by_channel(step) return step.kind == "sweep" and #step.folds == 2 end
    local statistics = count(
      steps,
      function(step)
        return sums_by_channel(step) and #step.operands <= 5 and step.operands[1].shape[4] > 5
      end
    )
    assert.equal(0, statistics)
  end)

  for _, use in ipairs {
    { "extended twice", function(ab, abc, c) return dnn.cat({ ab, -c }, 2) * abc end },
    { "convolved", function(ab, abc, _, w) return ops.conv2d(ab, w):mean() * abc end },
    { "sliced", function(ab, abc) return ab:slice(2, 2, 6):slice(4, 3, 4):sum() * abc end },
    { "reshaped", function(ab, abc) return ab:reshape(2, -1):softmax(2):max() * abc end },
    { "transposed", function(ab, abc) return ab:transpose(2, 3)[1][2]:sum() * abc end },
    { "joined to itself", function(ab, abc) return dnn.cat({ ab, ab, abc }, 2) end },
  } do
    it("is right if that is also " .. use[1], function()
      check(SHAPES, function(a, b, c, w)
        local ab = dnn.cat({ a, b }, 2)
        return use[2](ab, dnn.cat({ ab, c }, 2), c, w) + 0 * w:sum()
      end)
    end)
  end

  it("leaves room in a sweep that writes many of them and reads the others", function()
    check({ { 3, 2 }, { 3, 4 } }, function(a, b)
      local firsts, all = {}, {}
      for i = 1, 16 do
        firsts[i] = dnn.cat({ a * i, a + i }, 2)
      end
      for i, first in ipairs(firsts) do
        all[i] = dnn.cat({ first, b }, 2)
      end
      for _, first in ipairs(firsts) do
        table.insert(all, (first * b):flip(1))
      end
      return dnn.cat(all, 2)
    end)
  end)

  it("keeps its own numbers when either is changed or returned", function()
    dnn.use "cpu"
    local function run(x, which)
      local first = dnn.cat({ x, x + 1 }, 2)
      local both = { first = first, second = dnn.cat({ first, x + 2 }, 2) }
      if both[which] then both[which]:mul_(10) end
      return first + 0, both.second + 0, not both[which] and first or nil
    end
    local x = dnn.tensor { { 1, 2 }, { 3, 4 } }
    for _, which in ipairs { "first", "second", "neither" } do
      local wanted, got = { run(x, which) }, { dnn.compile(run)(x, which) }
      for i, tensor in ipairs(wanted) do
        assert.same(tensor:totable(), got[i]:totable())
      end
    end
  end)
end)
