local case = require "tests.ops.case"

local constant, integers, spell = case.constant, case.integers, case.spell
local cases, add = case.list()

for _, pick in ipairs {
  { { 9 }, { 20 }, 1 },
  { { 5, 7 }, { 5, 1 }, 2 },
  { { 2, 7, 3, 5 }, { 2, 4, 3, 5 }, 2 },
} do
  local shape, wanted, dim = table.unpack(pick)
  add(
    ("gather along %d of %s"):format(dim, spell(shape)),
    { shape, integers(wanted, 1, 7) },
    function(x, indices) return x:gather(dim, indices) end,
    { at_once = #shape == 2 }
  )
end

add("flip", { { 2, 3, 5, 4 } }, function(x) return x:flip(2), x:flip(-1) end)
add("cumsum", { { 3, 11, 2 } }, function(x) return x:cumsum(2) end, { depth = 2 })
add("cumsum of bytes", { integers({ 3, 20 }, 0, 255, "u8") }, function(x) return x:cumsum(-1) end)

add("argsort of one", { constant { 3, 1 } }, function(x) return x:argsort() end)
add(
  "argsort with ties",
  { integers({ 2, 13, 3, 2 }, 1, 4) },
  function(x) return x:argsort(2), x:argsort(2, { descending = true }) end
)
add(
  "argsort of large integers",
  { integers({ 8 }, 1 << 30, (1 << 30) + 50) },
  function(x) return x:argsort() end
)
add("sort", { { 6, 5 } }, function(x) return (x:sort(1)) end, { at_once = true })
add("topk", { { 4, 10 } }, function(x) return (x:topk(3)) end)
add(
  "topk of the smallest",
  { { 7, 2 } },
  function(x) return (x:topk(2, 1, { smallest = true })) end
)

return cases
