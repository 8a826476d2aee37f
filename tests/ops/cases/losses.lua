local case = require "tests.ops.case"
local ops = require("dnnlua").ops

local constant, integers, positive, weight =
  case.constant, case.integers, case.positive, case.weight
local merge = require("dnnlua.util.options").merge
local cases, add = case.list()

local function logits(shape) return merge(shape, { low = -4, high = 4 }) end
local function chances(shape) return merge(shape, { low = 0, high = 1 }) end

local function cross_entropy(name, shape, settings, traits)
  local first = settings.zero_based and 0 or 1
  local labels = integers({ shape[1], table.unpack(shape, 3) }, first, first + shape[2] - 1)
  local inputs = { logits(shape), labels }
  if settings.class_weights then inputs[3] = constant(positive(weight { shape[2] })) end
  add(
    "cross_entropy " .. name,
    inputs,
    function(x, target, class_weights)
      return ops.cross_entropy(x, target, merge(settings, { class_weights = class_weights }))
    end,
    traits
  )
end

cross_entropy("of 10 classes", { 7, 10 }, {}, { at_once = true })
cross_entropy("of 1000 classes", { 8, 1000 }, { reduction = "sum" })
cross_entropy("of one sample", { 1, 3 }, {})
cross_entropy("of each sample", { 7, 5 }, { reduction = "none" })
cross_entropy("with labels from 0", { 7, 24 }, { zero_based = true })
cross_entropy("with smoothing", { 7, 12 }, { label_smoothing = 0.1 })
cross_entropy("with an ignored label", { 19, 3 }, { ignore = 2 })
cross_entropy("with class weights", { 19, 5 }, { class_weights = true })
cross_entropy(
  "with all options",
  { 19, 5 },
  { class_weights = true, ignore = 1, label_smoothing = 0.2 }
)
cross_entropy("of pixels", { 2, 5, 3, 7 }, { ignore = 3 })
cross_entropy("of each pixel", { 2, 8, 3, 3 }, { reduction = "none" })
add(
  "cross_entropy with soft targets",
  { logits { 7, 12 }, constant(chances { 7, 12 }) },
  function(x, target) return ops.cross_entropy(x, target, { label_smoothing = 0.1 }) end
)

for _, reduction in ipairs { "mean", "sum", "none" } do
  local settings = { reduction = reduction }
  add(
    "mse, " .. reduction,
    { { 3, 5, 3, 2 }, { 3, 5, 3, 2 } },
    function(x, target) return ops.mse(x, target, settings) end
  )
  add(
    "binary_cross_entropy, " .. reduction,
    { logits { 7, 8 }, chances { 7, 8 } },
    function(x, target) return ops.binary_cross_entropy(x, target, settings) end
  )
end
add(
  "binary_cross_entropy with positive weights",
  { logits { 7, 5 }, integers({ 7, 5 }, 0, 1, "u8"), constant(positive(weight { 5 })) },
  function(x, target, w) return ops.binary_cross_entropy(x, target, { positive_weight = w }) end
)

return cases
