-- Products and dense convolutions with sweeps around them, in each tiling of our own kernels.
local case = require "tests.ops.case"
local dnn = require "dnnlua"
local merge = require("dnnlua.util.options").merge

local ops, weight, spell = dnn.ops, case.weight, case.spell
local cases, add = case.list { product = true, depth = 6, kernels = { "hopper", "ampere" } }

local WGMMA = { "hopper" }

-- These have so many pixels that a block of our kernels takes several tiles. Gamma's gradient is
-- then a hundredth of beta's, so that a rounding of the mean shows a hundredfold in it.
local TALL = { no_fp32 = true }

local function per_channel(channels) return { channels, is_weight = true, low = -0.5, high = 0.5 } end

-- The prologue has no kink, so that a wrong row cannot hide among ReLU's rerouted gradients.
local function add_layer(tiling, image, filters, settings, traits)
  add(
    ("%s, %s by %s"):format(tiling, spell(image), spell(filters)),
    { image, weight(filters), case.positive(per_channel(image[2])), per_channel(image[2]) },
    function(x, w, gamma, beta)
      local y = ops.conv2d(ops.batch_norm(x, gamma, beta), w, nil, settings)
      return ops.batch_norm(y):tanh() + y
    end,
    merge({ kernels = tiling ~= "Rows" and WGMMA or nil }, traits or {})
  )
end

add_layer("Rows", { 3, 72, 7, 5 }, { 136, 72, 1, 1 })
add_layer("Rows", { 2, 200, 9, 9 }, { 24, 200, 1, 1 })
add_layer("Rows", { 2, 40, 9, 9 }, { 24, 40, 1, 1 })
add_layer("Rows", { 5, 8, 90, 91 }, { 8, 8, 1, 1 }, nil, TALL)
add_layer("Line", { 3, 72, 13, 14 }, { 136, 72, 3, 3 }, { pad = 1 })
add_layer("Line", { 3, 16, 9, 17 }, { 24, 16, 3, 3 }, { pad = 1 })
add_layer("Line", { 2, 16, 9, 33 }, { 24, 16, 3, 3 }, { pad = 1 })
add_layer("Line", { 2, 16, 11, 43 }, { 40, 16, 3, 3 }, { pad = 1 })
add_layer("Patches", { 3, 136, 8, 23 }, { 32, 136, 3, 3 }, { pad = 1 })
add_layer("Patches", { 7, 8, 71, 70 }, { 8, 8, 3, 3 }, { pad = 1 }, TALL)
add_layer("Windows", { 5, 24, 7, 7 }, { 72, 24, 3, 3 }, { pad = 1 })
add_layer("Windows", { 3, 72, 15, 18 }, { 16, 72, 3, 3 }, { pad = 1, stride = 2 })
add_layer("Windows", { 3, 16, 14, 13 }, { 24, 16, 1, 1 }, { stride = { 2, 3 } })
add_layer("Windows", { 2, 16, 12, 17 }, { 24, 16, 2, 5 }, { pad = { 0, 3 }, dilation = { 3, 2 } })

add(
  "a first layer, whose rows hold several pixels",
  { { 3, 3, 30, 32 }, weight { 32, 3, 7, 7 } },
  function(x, w) return ops.batch_norm(ops.conv2d(x, w, nil, { pad = 3, stride = 2 })):tanh() end,
  { kernels = WGMMA }
)

add(
  "residual blocks, which write and read masks",
  { { 3, 40, 9, 10 }, weight { 40, 40, 1, 1 }, weight { 40, 40, 1, 1 }, weight { 40 } },
  function(x, first, second, bias)
    for _, w in ipairs { first, second, first } do
      x = (ops.conv2d(x, w, bias) + x):relu()
    end
    return x
  end,
  { kinks = 3 }
)

for _, image in ipairs { { 7, 16, 7, 7 }, { 30, 8, 3, 3 }, { 3, 8, 101, 99 } } do
  add("sums by image of " .. spell(image), { image, weight { 16, image[2], 1, 1 } }, function(x, w)
    local y = ops.conv2d(x, w)
    return (y * y):mean { 3, 4 }, y:tanh()
  end)
end

add(
  "linear layers with GELU between them",
  { { 3, 50, 72 }, weight { 264, 72 }, weight { 264 }, weight { 72, 264 }, weight { 72 } },
  function(x, w1, b1, w2, b2) return ops.linear(ops.linear(x, w1, b1):gelu(), w2, b2) + x end
)

add(
  "a dense block, whose layers read the first channels of its result",
  { { 3, 16, 13, 14 }, weight { 8, 16, 1, 1 }, weight { 72, 24, 1, 1 }, weight { 16, 96, 3, 3 } },
  function(x, ...)
    for i, w in ipairs { ... } do
      x = dnn.cat({ x, ops.conv2d(ops.batch_norm(x), w, nil, { pad = i == 3 and 1 or 0 }) }, 2)
    end
    return x
  end
)

add(
  "two widening layers and their batch norms, which are a sum of two products",
  { { 3, 8, 21, 22 }, weight { 16, 8, 1, 1 }, weight { 72, 16, 1, 1 }, weight { 72, 8, 1, 1 } },
  function(x, ...)
    local w = { ... }
    local y = ops.conv2d(x, w[1]):tanh()
    return (ops.batch_norm(ops.conv2d(y, w[2])) + ops.batch_norm(ops.conv2d(x, w[3]))):relu()
  end,
  { kinks = 1 }
)

add(
  "a widening layer and batch norm, whose gradient is a sum of two products",
  { { 3, 8, 15, 14 }, weight { 72, 8, 1, 1 }, weight { 16, 72, 1, 1 }, weight { 16, 16, 1, 1 } },
  function(x, ...)
    for _, w in ipairs { ... } do
      x = ops.conv2d(ops.batch_norm(x), w)
    end
    return ops.batch_norm(x):tanh()
  end
)

return cases
