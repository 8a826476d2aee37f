local case = require "tests.ops.case"
local dnn = require "dnnlua"

local integers, spell = case.integers, case.spell
local cases, add = case.list()

local function method(name, shape, ...)
  local arguments = { ... }
  local function f(x) return x[name](x, table.unpack(arguments)) end
  add(("%s %s of %s"):format(name, spell(arguments), spell(shape)), { shape }, f)
end

method("reshape", { 2, 3, 5, 4 }, 6, -1)
method("reshape", { 6, 20 }, 2, 3, 5, 4)
method("reshape", { 2, 8, 3, 4 }, 4, 4, 6, 2)
method("reshape", { 2, 12, 1, 1 }, 2, 3, 2, 2, 1)
method("reshape", { 1, 1 })
method("flatten", { 2, 24, 3, 3 }, 2)
method("flatten", { 2, 3, 5 })
method("squeeze", { 3, 1, 5, 1 })
method("squeeze", { 3, 5, 1, 2 }, 3)
method("unsqueeze", { 3, 5, 7 }, 1)
method("unsqueeze", { 2, 3, 5, 2 }, -1)
method("transpose", { 33, 40 })
method("transpose", { 2, 8, 3, 5 }, 1, 2)
method("permute", { 2, 3, 5, 7 }, 1, 3, 4, 2)
method("permute", { 2, 5, 7, 8 }, 1, 4, 2, 3)
method("permute", { 2, 3, 2, 3, 2, 5 }, 6, 2, 4, 1, 5, 3)
method("expand", { 5, 1, 3 }, 2, 5, 4, 3)
method("expand", {}, 3, 8)
method("pad", { 2, 3, 4, 5 }, 3, 1, 2)
method("pad", { 2, 8, 3, 3 }, 2, 0, 8, -1.5)
method("slice", { 37 }, 1, 2, -2, 3)
method("slice", { 3, 24, 3, 5 }, 2, 9, 16)
method("slice", { 3, 24, 3, 5 }, 2, 2, 9)
method("slice", { 3, 8, 5, 5 }, 1, 2)
method("slice", { 3, 8, 5, 5 }, 4, 2, 5, 2)
method("select", { 3, 5, 4, 7 }, 1, 2)
method("select", { 3, 5, 4, 7 }, 2, -1)
method("select", { 2, 3, 8, 3, 2 }, 2, 3)
method("select", { 5 }, 1, 4)

add(
  "an index with ranges",
  { { 4, 12, 5, 7 } },
  function(x) return x[{ 2, { 2, 11, 3 }, {}, { 3 } }]:tanh() end,
  { at_once = true }
)
add("slices that overlap", { { 5, 33 } }, function(x) return x:slice(2, 2) * x:slice(2, 1, -2) end)
add(
  "a slice of a slice of a result",
  { { 3, 20, 4, 4 } },
  function(x) return x:exp():slice(2, 3, 18):slice(2, 2, 16, 2)[2] end
)
add(
  "halves that gate each other",
  { { 2, 16, 3, 5 } },
  function(x) return x:slice(2, 1, 8) * x:slice(2, 9):sigmoid() end
)
add(
  "a channel shuffle",
  { { 2, 12, 3, 3 } },
  function(x) return x:reshape(2, 3, 4, 3, 3):transpose(2, 3):reshape(2, 12, 3, 3) end
)
add("a transpose plus the original", { { 9, 9 } }, function(x) return x:transpose() * 2 + x end)

for _, join in ipairs {
  { 1, { 2, 5 }, { 3, 5 }, { 1, 5 } },
  { 2, { 2, 3, 3, 5 }, { 2, 12, 3, 5 }, { 2, 1, 3, 5 } },
  { 2, { 2, 8, 3, 3 }, { 2, 24, 3, 3 }, { 2, 16, 3, 3 } },
  { -1, { 2, 8, 3, 1 }, { 2, 8, 3, 4 }, { 2, 8, 3, 2 } },
} do
  local dim = table.remove(join, 1)
  add(
    ("cat of %s and others along %d"):format(spell(join[1]), dim),
    join,
    function(a, b, c) return dnn.cat({ a:relu(), b, c * 2 }, dim) end,
    { at_once = dim == 2 }
  )
end
add("cat of a tensor with itself", { { 3, 5 } }, function(x) return dnn.cat { x, x } end)
add("stack", { { 3, 5, 2 }, { 3, 5, 2 } }, function(a, b) return dnn.stack({ a, b, a }, 2) end)
add("stack of numbers", { {}, {} }, function(a, b) return dnn.stack { a, b } end)

for _, pick in ipairs {
  { { 7, 24 }, 1 },
  { { 3, 7 }, 2 },
  { { 2, 7, 3, 3 }, 2 },
  { { 2, 5, 7, 3 }, 3 },
} do
  add(
    ("index_select along %d of %s"):format(pick[2], spell(pick[1])),
    { pick[1], integers({ 11 }, 1, 7) },
    function(x, indices) return x:index_select(pick[2], indices) end,
    { at_once = pick[2] == 1 }
  )
end

return cases
