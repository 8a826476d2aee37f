-- Whole blocks, in which the compiler has choices to make.
local case = require "tests.ops.case"
local dnn = require "dnnlua"

local ops, positive, weight = dnn.ops, case.positive, case.weight
local cases, add = case.list { product = true, depth = 4 }

-- The inputs of a block: `input`, then a filter, a scale and a shift for each filter's shape.
local function with_units(input, ...)
  local inputs = { input }
  for _, filter in ipairs { ... } do
    local each = weight { filter[1] }
    table.move({ weight(filter), positive(each), each }, 1, 3, #inputs + 1, inputs)
  end
  return inputs
end

-- Returns a function that applies the next convolution and batch norm each time it is called.
local function units(...)
  local weights, used = { ... }, 0
  return function(x, settings)
    local filter, scale, shift = table.unpack(weights, used + 1, used + 3)
    used = used + 3
    return ops.batch_norm(ops.conv2d(x, filter, nil, settings), scale, shift)
  end
end

-- Appends the weights of squeeze_excite. Its few hidden units keep clear of their ReLU's kink.
local function with_gate(inputs, channels)
  table.insert(inputs, weight { 8, channels, 1, 1, low = -1 / channels, high = 1 / channels })
  table.insert(inputs, case.away_from_zero(weight { 8 }, 0.5))
  table.insert(inputs, weight { channels, 8, 1, 1 })
  table.insert(inputs, weight { channels })
  return inputs
end

local function squeeze_excite(x, w1, b1, w2, b2)
  local hidden = ops.conv2d(ops.global_avg_pool(x), w1, b1):relu()
  return x * ops.conv2d(hidden, w2, b2):sigmoid()
end

for _, c in ipairs { 5, 24 } do
  add(
    ("conv, batch norm and ReLU twice on %d channels"):format(c),
    with_units({ 3, c, 7, 5 }, { c, c, 3, 3 }, { c, c, 1, 1 }),
    function(x, ...)
      local unit = units(...)
      return unit(unit(x, { pad = 1 }):relu()):relu()
    end,
    { kinks = 2 }
  )
  add(
    ("two residual blocks with a downsample on %d channels"):format(c),
    with_units({ 3, 8, 9, 9 }, { c, 8, 3, 3 }, { c, 8, 1, 1 }, { c, c, 3, 3 }, { c, c, 1, 1 }),
    function(x, ...)
      local unit = units(...)
      local y = (unit(x, { stride = 2, pad = 1 }) + unit(x, { stride = 2 })):relu()
      return unit((unit(y, { pad = 1 }) + y):relu())
    end,
    { kinks = 2, at_once = c == 24 }
  )
  add(
    ("squeeze-and-excitation on %d channels"):format(c),
    with_gate({ { 3, c, 5, 3 } }, c),
    squeeze_excite
  )
  -- The ReLUs see unrounded numbers here, so their masks are held to the tight tolerance.
  local image, each = { 3, c, 7, 5 }, weight { c }
  add(
    ("batch norm, add and ReLU before a conv on %d channels"):format(c),
    { image, image, positive(each), each, weight { 8, c, 3, 3 } },
    function(x, skip, scale, shift, filter)
      return ops.conv2d((ops.batch_norm(x, scale, shift) + skip):relu(), filter)
    end
  )
  add(
    ("batch norm and ReLU before a conv on %d channels"):format(c),
    { image, positive(each), each, weight { 8, c, 3, 3 } },
    function(x, scale, shift, filter)
      return ops.conv2d(ops.batch_norm(x, scale, shift):relu(), filter)
    end
  )
  add(
    ("two smooth residual blocks on %d channels"):format(c),
    with_units({ 3, 8, 9, 9 }, { c, 8, 3, 3 }, { c, 8, 1, 1 }, { c, c, 3, 3 }),
    function(x, ...)
      local unit = units(...)
      local y = (unit(x, { stride = 2, pad = 1 }) + unit(x, { stride = 2 })):silu()
      return (unit(y, { pad = 1 }) + y):silu()
    end
  )
  add(
    ("a user's Swish on %d channels"):format(c),
    { { 3, c, 5, 3, low = -3, high = 3 }, positive(weight { 1 }) },
    function(x, beta) return x * (beta * x):sigmoid() end,
    { product = false, depth = 2 }
  )
end

add(
  "a ResNet's stem",
  with_units({ 2, 3, 22, 22 }, { 16, 3, 7, 7 }),
  function(x, ...)
    return ops.max_pool2d(units(...)(x, { stride = 2, pad = 3 }):relu(), 3, { stride = 2, pad = 1 })
  end,
  { kinks = 4 }
)

add(
  "a smooth stem",
  with_units({ 2, 3, 22, 22 }, { 16, 3, 7, 7 }),
  function(x, ...)
    return ops.avg_pool2d(units(...)(x, { stride = 2, pad = 3 }):silu(), 3, { stride = 2, pad = 1 })
  end
)

add(
  "a ResNeXt's grouped unit",
  with_units({ 2, 128, 5, 5 }, { 128, 4, 3, 3 }),
  function(x, ...) return units(...)(x, { groups = 32, pad = 1 }):relu() end,
  { kinks = 1 }
)

-- In bf16 these take the statistics from the Gram matrix. The loss is far from linear in the
-- result, so that the gradient through the statistics is a large part of the whole.
for _, c in ipairs { 3, 8 } do
  add(
    ("batch norm after widening %d channels"):format(c),
    with_units({ 4, c, 12, 11, low = 0 }, { 4 * c, c, 1, 1 }),
    function(x, ...) return units(...)(x):softplus() end
  )
end

-- Here the gradient is scattered, as in training. The Gram identity rounds what batch norm removes
-- from a gradient alike at every pixel, which shows in earlier sums if that is nearly all of it.
local ends = with_units(
  { 4, 8, 12, 11 },
  { 128, 8, 1, 1 },
  { 128, 8, 1, 1 },
  { 8, 128, 1, 1 },
  { 128, 8, 1, 1 }
)
add(
  "two smooth bottlenecks' ends",
  { case.constant { 4, 128, 12, 11 }, table.unpack(ends) },
  function(scatter, x, ...)
    local unit = units(...)
    local y = (unit(x) + unit(x)):silu()
    return (unit(unit(y):silu()) + y):silu() * scatter
  end
)

-- Narrow 3x3 groups have kernels of their own, which work on tiles of 64 channels.
for _, size in ipairs {
  { 2, 64, 9, 7, width = 4, stride = 1 },
  { 1, 80, 23, 31, width = 8, stride = 1 },
  { 3, 32, 30, 21, width = 16, stride = 2 },
  { 2, 144, 5, 6, width = 1, stride = 2 },
  { 70, 512, 1, 2, width = 2, stride = 1 },
} do
  add(
    ("3x3 groups of %d with stride %d"):format(size.width, size.stride),
    { { table.unpack(size) }, weight { size[2], size.width, 3, 3 } },
    function(x, w)
      return ops.conv2d(
        x,
        w,
        nil,
        { groups = size[2] // size.width, stride = size.stride, pad = 1 }
      )
    end,
    { depth = 1 }
  )
end

-- They also apply the batch norm and activation before them.
for _, size in ipairs {
  { 2, 80, 23, 31, width = 8, stride = 1, activation = "relu" },
  { 3, 144, 9, 6, width = 1, stride = 2, activation = "relu6" },
} do
  local scale, shift = weight { size[2], low = -8, high = 8 }, weight { size[2] }
  add(
    ("batch norm and %s before 3x3 groups"):format(size.activation),
    { { table.unpack(size) }, scale, shift, weight { size[2], size.width, 3, 3 } },
    function(x, gamma, beta, w)
      local settings = { groups = size[2] // size.width, stride = size.stride, pad = 1 }
      local y = ops.batch_norm(x, gamma, beta)
      return ops.conv2d(y[size.activation](y), w, nil, settings)
    end
  )
end

add(
  "an inverted residual's first half",
  { weight { 48, 1, 3, 3 }, table.unpack(with_units({ 4, 8, 12, 11 }, { 48, 8, 1, 1 })) },
  function(w, x, ...) return ops.conv2d(units(...)(x):relu6(), w, nil, { groups = 48, pad = 1 }) end,
  { kinks = 1 }
)

local se_inputs = with_gate(with_units({ 3, 136, 4, 4 }, { 136, 136, 1, 1 }), 136)
add(
  "the end of an SE-ResNeXt block",
  se_inputs,
  function(x, filter, scale, shift, ...)
    return ops.global_avg_pool((squeeze_excite(units(filter, scale, shift)(x), ...) + x):relu())
  end,
  { kinks = 1 }
)

add("a dense block", with_units({ 2, 8, 5, 5 }, { 8, 8, 3, 3 }, { 12, 16, 1, 1 }), function(x, ...)
  local unit = units(...)
  local both = dnn.cat({ x, unit(x, { pad = 1 }):leaky_relu(0.1) }, 2)
  return ops.avg_pool2d(dnn.cat({ both, unit(both):relu() }, 2), 2)
end, { kinks = 2 })

add("a small classifier", {
  case.constant { 4, 1, 10, 10 },
  case.integers({ 4 }, 1, 10),
  weight { 8, 1, 3, 3 },
  weight { 8 },
  weight { 10, 128 },
  weight { 10 },
}, function(x, labels, filter, shift, w, b)
  local features = ops.max_pool2d(ops.conv2d(x, filter, shift):relu(), 2):flatten(2)
  return ops.cross_entropy(ops.linear(features, w, b), labels)
end, { kinks = 2 })

add("attention", { { 2, 5, 8 }, weight { 24, 8 } }, function(x, w)
  local all = ops.linear(ops.layer_norm(x), w)
  local scores = all:slice(3, 1, 8):matmul(all:slice(3, 9, 16):transpose())
  return x + (scores / 4):softmax(3):matmul(all:slice(3, 17))
end)

return cases
