local case = require "tests.ops.case"

local constant, integers, positive, spell = case.constant, case.integers, case.positive, case.spell
local cases, add = case.list()

local function reduction(name, input, dims, settings, traits)
  local title = ("%s of %s over %s"):format(name, spell(input), dims and spell(dims) or "all")
  add(title, { input }, function(x) return x[name](x, dims, settings) end, traits)
end

-- Every set of axes, with channels that suit vectors and channels that do not.
for _, shape in ipairs { { 3, 5, 7, 3 }, { 3, 24, 5, 2 } } do
  for subset = 1, 15 do
    local dims = {}
    for dim = 1, 4 do
      if subset >> dim - 1 & 1 == 1 then dims[#dims + 1] = dim end
    end
    reduction("sum", shape, dims, { keep_dims = subset % 2 == 0 }, { at_once = subset == 13 })
  end
end
reduction("sum", {})
reduction("sum", { 4, 1, 3 }, { 2 })
reduction("sum", { 2, 3, 2, 3, 5 }, { 1, 3, 5 })
reduction("sum", { 2, 3, 2, 3, 2, 8 }, { 2, 4 })
reduction("sum", integers({ 9, 20 }, 0, 255, "u8"), { 1 })
reduction("sum", integers({ 7, 9 }, 1 << 24, 1 << 25), { 2 })
reduction("mean", integers({ 9, 20 }, 0, 255, "u8"))

-- Large enough to be split among blocks and threads.
reduction("sum", constant(positive { 40009 }))
reduction("sum", constant(positive { 2, 20000 }), { 2 })
reduction("sum", constant(positive { 10007, 3 }), { 1 })
reduction("sum", constant(positive { 4, 8, 37, 37 }), { 1, 3, 4 })
reduction("sum", constant(positive { 2, 136, 11, 13 }), { 3, 4 })
reduction("sum", constant(positive { 13, 2056 }), { 1 })
reduction("max", constant { 30011 })
reduction("max", constant { 3001, 12 }, { 1 })

for _, name in ipairs { "mean", "max", "min", "var", "std", "norm", "argmax", "argmin" } do
  local kind = name:find "^arg" and constant or function(shape) return shape end
  reduction(name, kind { 5, 12 }, { -1 })
  reduction(name, kind { 3, 8, 5, 3 }, { 3, 4 }, { keep_dims = true })
end
reduction("any", integers({ 40, 2 }, 0, 1), { 2 })
reduction("all", integers({ 40, 2 }, 0, 1), { 2 }, { keep_dims = true })
reduction("logsumexp", { 5, 12, low = -4, high = 4 }, { 2 }, nil, { depth = 2 })
reduction("logsumexp", { 3, 4, 5 }, { 1, 3 }, { keep_dims = true }, { depth = 2 })
reduction("mean", { 3, 5, 7 })
reduction("max", { 3, 5, 7 })
reduction("max", { 3, 20, 5, 3 }, { 2 })
reduction("max", { 3, 20, 5, 3 }, { 1, 3, 4 })
reduction("max", integers({ 3, 20 }, -(1 << 30), 1 << 30), { 2 })
reduction("argmax", constant { 3, 5, 7 })
reduction("argmax", integers({ 9, 1000 }, 1, 50), { 2 }, nil, { at_once = true })
reduction("var", { 20, 3 }, { 1 }, { correction = 0 })

add(
  "a sum of a strided slice",
  { { 4, 24, 7, 5 } },
  function(x) return x[{ { 2 }, { 2, 23, 3 }, { 1, 7, 2 } }]:sum { 1, 3 } end
)
add(
  "five reductions of one tensor",
  { positive { 6, 24 } },
  function(x) return x:sum(1) + x:max(1) + x:min(1) + x:log():mean(1) + x:norm(1) end,
  { depth = 2 }
)
add("sums along both axes", { { 12, 12 } }, function(x) return x:sum(1) * x:sum(2) end)

for _, name in ipairs { "softmax", "log_softmax" } do
  for _, over in ipairs {
    { { 7 } },
    { { 5, 10 } },
    { { 3, 1000 } },
    { { 2, 24, 3, 3 } },
    { { 2, 3, 5, 7 }, 4 },
  } do
    local logits = { low = -4, high = 4, table.unpack(over[1]) }
    add(name .. " of " .. spell(logits), { logits }, function(x) return x[name](x, over[2]) end)
  end
end

return cases
