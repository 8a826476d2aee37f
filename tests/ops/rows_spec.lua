-- Ops along rows, at the lengths where their kernels share the work out in another way.
local case = require "tests.ops.case"
local dnn = require "dnnlua"
local driver = require "tests.ops.driver"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"

local ops, spell, integers = dnn.ops, case.spell, case.integers
local on_cpu, everywhere = gpu.declare(it)
local cases, add = case.list { depth = 2 }

for _, shape in ipairs { { 70, 96 }, { 9, 21 }, { 300, 768 }, { 5, 1000 }, { 3, 4095 }, { 2, 4100 } } do
  local each = case.weight { shape[2] }
  add("layer_norm of " .. spell(shape), { shape, each, each }, ops.layer_norm)
  add("softmax of " .. spell(shape), { shape }, function(x) return x:relu():softmax() end)
end
add(
  "a loss for each pixel",
  { { 3, 19, 33, 20 }, integers({ 3, 33, 20 }, 1, 19) },
  ops.cross_entropy
)
for _, classes in ipairs { 5001, 5002 } do
  add(
    ("a loss over %d classes"):format(classes),
    { { 5, classes }, integers({ 5 }, 1, classes) },
    ops.cross_entropy
  )
end

for _, shape in ipairs { { 3, 300 }, { 2, 4096 }, { 1, 13000 }, { 5000, 2 }, { 700, 40 } } do
  local dim = shape[1] > shape[2] and 1 or 2
  add("argsort of " .. spell(shape), { integers(shape, -500, 500) }, function(x)
    local wide = x:to "f64"
    return x:argsort(dim),
      x:argsort(dim, { descending = true, count = 5 }),
      wide:argsort(dim, { count = 99 })
  end)
  add(
    "argsort of floats " .. spell(shape),
    { case.constant(shape) },
    function(x) return x:argsort(dim) end
  )
  add("topk of " .. spell(shape), { shape }, function(x) return (x:topk(7, dim)) end)
  add("cumsum of " .. spell(shape), { case.positive(shape) }, function(x) return x:cumsum(dim) end)
  add(
    "repeated picks of " .. spell(shape),
    { shape, integers({ 5000 }, 1, 200) },
    function(x, indices) return x:index_select(dim, indices) end
  )
end

describe("along rows,", function()
  for _, each in ipairs(cases) do
    it(
      "the GPU agrees with the CPU on " .. each.name .. " #gpu",
      gpu.test(function(device) driver.check(each, driver.gpu_modes(each, device), device) end)
    )
  end

  on_cpu("a layer norm is the same whether or not its rows are innermost", function()
    for _, length in ipairs { 21, 96, 700, 4096, 4100 } do
      local x = dnn.randn({ 3, length }, { dtype = "f64" }) + 5
      local across = ops.layer_norm(x:transpose():clone(), nil, nil, { dims = 1 }):transpose()
      expect.close(across:totable(), ops.layer_norm(x):totable(), 1e-12)
    end
  end)

  everywhere("a sort is stable, with NaN last and equal zeros", function()
    for _, length in ipairs { 5, 300, 4097 } do
      local keys, wanted = {}, {}
      for i = 1, length do
        keys[i], wanted[i] = ({ -0.0, 0.0, 0 / 0, -math.huge, i * 7919 % 31 - 15 })[i % 5 + 1], i
      end
      local function rank(i) return keys[i] ~= keys[i] and 1e9 or keys[i] end
      table.sort(
        wanted,
        function(a, b) return rank(a) < rank(b) or rank(a) == rank(b) and a < b end
      )
      local x = dnn.tensor(keys)
      assert.same(wanted, x:argsort():totable())
      assert.same({ table.unpack(wanted, 1, 3) }, x:argsort(1, { count = 3 }):totable())
    end
  end)

  everywhere("compiled running sums do not round what is computed for them", function()
    local half, weights = dnn.tensor({ 300, 300 }):to "f16", dnn.parameter(dnn.zeros { 1000 })
    local sums = dnn.compile(function(x)
      weights:to("bf16"):cumsum(1):sum():backward()
      return (x * x):cumsum(1)
    end)(half)
    assert.same({ 180000, 999 }, { sums[2]:item(), weights.grad[2]:item() })
  end)

  everywhere("running sums of integers are exact", function()
    local count = 50000
    local sums = dnn.range(1, count):to("i32"):cumsum(1)
    assert.same({ 6, count * (count + 1) // 2 }, { sums[3]:item(), sums[count]:item() })
  end)
end)
