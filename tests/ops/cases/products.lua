local case = require "tests.ops.case"
local ops = require("dnnlua").ops

local weight, spell = case.weight, case.spell
local cases, add = case.list { product = true, depth = 2 }

for i, pair in ipairs {
  { { 5, 7 }, { 7, 3 } },
  { { 24, 136 }, { 136, 8 } },
  { { 1, 12 }, { 12, 1 } },
  { { 5, 1 }, { 1, 3 } },
  { { 12 }, { 12 } },
  { { 5 }, { 5, 3 } },
  { { 2, 3, 5 }, { 5 } },
  { { 3, 5, 7 }, { 3, 7, 2 } },
  { { 3, 8, 16 }, { 16, 24 } },
  { { 5, 7 }, { 3, 7, 2 } },
  { { 2, 3, 5, 4 }, { 2, 3, 4, 7 } },
  { { 2, 1, 5, 4 }, { 3, 4, 7 } },
  { { 2, 2, 3, 3, 4 }, { 2, 1, 4, 5 } },
} do
  local name = ("matmul of %s and %s"):format(spell(pair[1]), spell(pair[2]))
  add(name, pair, function(a, b) return a:matmul(b) end, { at_once = i == 1 })
end
add(
  "matmul of transposes",
  { { 7, 5 }, { 3, 7 } },
  function(a, b) return a:transpose():matmul(b:transpose()) end
)
add(
  "matmul with its own transpose",
  { { 2, 5, 8 } },
  function(x) return x:matmul(x:transpose()) end
)
add(
  "matmul of offset slices",
  { { 9, 24 }, { 24, 16 } },
  function(a, b) return a[{ { 2 }, { 2, 17 } }]:matmul(b[{ { 4, 19 }, { 6, 13 } }]) end
)
add(
  "matmul of strided slices",
  { { 9, 12 }, { 12, 9 } },
  function(a, b) return a[{ { 1, 9, 2 }, { 1, 12, 2 } }]:matmul(b[{ { 1, 12, 2 }, { 1, 9, 3 } }]) end
)

add("linear", { { 5, 20 }, weight { 3, 20 }, weight { 3 } }, ops.linear, { at_once = true })
add("linear in multiples of 8", { { 16, 136 }, weight { 24, 136 }, weight { 24 } }, ops.linear)
add("linear with a long odd sum", { { 4, 1025 }, weight { 3, 1025 }, weight { 3 } }, ops.linear)
add(
  "matmul with a long odd matrix, either way round",
  { { 2, 3, 5 }, weight { 1027, 5 } },
  function(x, w) return x:matmul(w:transpose()):tanh():matmul(w) end
)
add("linear without a bias", { { 2, 3, 12 }, weight { 5, 12 } }, ops.linear)
add("linear of a vector", { { 7 }, weight { 1, 7 }, weight { 1 } }, ops.linear)
add("linear of four dimensions", { { 2, 3, 4, 5 }, weight { 8, 5 }, weight { 8 } }, ops.linear)
add(
  "linear of flattened images",
  { { 3, 8, 3, 2 }, weight { 10, 48 }, weight { 10 } },
  function(x, w, b) return ops.linear(x:flatten(2), w, b) end
)

local function convolution(op, name, input, filter, settings, traits)
  local outputs = op == "conv2d" and filter[1] or filter[2] * (settings.groups or 1)
  local has_bias = #cases % 2 == 0
  local inputs = { input, weight(filter), has_bias and weight { outputs } or nil }
  add(op .. " " .. name, inputs, function(x, w, b) return ops[op](x, w, b, settings) end, traits)
end

local function conv(...) convolution("conv2d", ...) end
local function transposed(...) convolution("conv_transpose2d", ...) end

conv("of one channel", { 2, 1, 9, 7 }, { 5, 1, 3, 3 }, {}, { at_once = true })
conv("to one channel", { 2, 5, 6, 7 }, { 1, 5, 3, 3 }, { pad = 1 })
conv("of three channels", { 2, 3, 8, 8 }, { 8, 3, 5, 5 }, { pad = 2 })
conv("of 12 to 20 channels", { 3, 12, 5, 7 }, { 20, 12, 3, 3 }, { pad = 1 })
conv("in multiples of 8", { 2, 8, 7, 5 }, { 24, 8, 3, 3 }, { pad = 1 }, { at_once = true })
conv("1x1", { 2, 136, 3, 5 }, { 24, 136, 1, 1 }, {})
conv("1x1 of odd channels", { 2, 5, 3, 5 }, { 3, 5, 1, 1 }, {})
conv("1x1 with a stride", { 2, 8, 7, 6 }, { 16, 8, 1, 1 }, { stride = 2 })
conv("1x1 with a pad", { 2, 8, 3, 3 }, { 8, 8, 1, 1 }, { pad = 1 })
conv("of single pixels", { 5, 24, 1, 1 }, { 8, 24, 1, 1 }, {})
conv("as large as its input", { 1, 3, 4, 5 }, { 5, 3, 4, 5 }, {})
conv("with a stride that leaves a rest", { 2, 5, 10, 9 }, { 3, 5, 3, 3 }, { stride = 3 })
conv("with a stride of 2", { 2, 8, 9, 8 }, { 8, 8, 3, 3 }, { stride = 2, pad = 1 })
conv("7x7 on an odd image", { 2, 3, 13, 15 }, { 8, 3, 7, 7 }, { stride = 2, pad = 3 })
conv("7x7 on an even image", { 2, 3, 14, 16 }, { 8, 3, 7, 7 }, { stride = 2, pad = 3 })
conv(
  "with unequal axes",
  { 2, 3, 9, 8 },
  { 5, 3, 2, 3 },
  { stride = { 2, 1 }, pad = { 0, 2 }, dilation = { 1, 2 } }
)
conv("dilated", { 2, 8, 9, 9 }, { 8, 8, 3, 3 }, { dilation = 2, pad = 2 })
conv(
  "dilated with a stride",
  { 1, 5, 11, 9 },
  { 3, 5, 3, 3 },
  { dilation = 3, stride = 2, pad = 1 }
)
conv("in 2 groups", { 2, 6, 5, 7 }, { 10, 3, 3, 3 }, { groups = 2, pad = 1 })
conv("in 3 groups of width 8", { 2, 24, 5, 5 }, { 24, 8, 3, 3 }, { groups = 3, pad = 1 })
conv("in 32 groups of width 4", { 2, 128, 5, 5 }, { 128, 4, 3, 3 }, { groups = 32, pad = 1 })
conv(
  "in 32 groups with a stride",
  { 2, 256, 4, 4 },
  { 256, 8, 3, 3 },
  { groups = 32, pad = 1, stride = 2 }
)
conv("depthwise", { 2, 24, 7, 5 }, { 24, 1, 3, 3 }, { groups = 24, pad = 1 })
conv(
  "depthwise of odd channels",
  { 2, 5, 9, 7 },
  { 5, 1, 5, 5 },
  { groups = 5, pad = 2, stride = 2 }
)
conv("depthwise with a multiplier", { 2, 3, 5, 5 }, { 12, 1, 3, 3 }, { groups = 3 })

transposed("of odd channels", { 2, 5, 4, 3 }, { 5, 3, 3, 3 }, {}, { at_once = true })
transposed("that doubles the size", { 2, 8, 3, 5 }, { 8, 24, 4, 4 }, { stride = 2, pad = 1 })
transposed(
  "with an output pad",
  { 2, 3, 4, 3 },
  { 3, 5, 3, 3 },
  { stride = { 2, 3 }, pad = 1, output_pad = { 1, 2 } }
)
transposed("dilated", { 1, 5, 3, 4 }, { 5, 1, 3, 2 }, { dilation = 2 })
transposed("in groups", { 2, 12, 3, 3 }, { 12, 5, 2, 2 }, { groups = 4, stride = 2 })
transposed("depthwise", { 2, 8, 3, 3 }, { 8, 1, 4, 4 }, { groups = 8, stride = 2, pad = 1 })

add(
  "conv2d of slices",
  { { 3, 20, 7, 7 }, weight { 9, 8, 3, 3 } },
  function(x, w) return ops.conv2d(x[{ { 2 }, { 4, 11 }, { 1, 7, 2 } }], w:slice(1, 2)) end
)
add(
  "conv2d twice with one weight",
  { { 2, 8, 5, 5 }, weight { 8, 8, 3, 3 } },
  function(x, w) return ops.conv2d(ops.conv2d(x, w), w) end
)

return cases
