-- Finite differences cannot see a wrong forward, so the cases are also held to PyTorch's numbers.
local driver = require "tests.ops.driver"
local samples = require "tests.ops.samples"
local spell = require("tests.ops.case").spell

local cpu = require("dnnlua.device").get "cpu"

local expected = {}
for line in io.lines "tests/ops/torch/expected.tsv" do
  local name, digests = line:match "^([^\t]+)(.*)$"
  assert(not expected[name], "two cases are named " .. name)
  expected[name] = digests
end

local function check_digest(reading, shape, wanted)
  local weights, sum, size = samples.weights(#reading.numbers, 0), 0, 0
  for i, number in ipairs(reading.numbers) do
    sum, size = sum + number * weights[i], size + math.abs(number * weights[i])
  end
  assert.equal(shape, spell(reading.shape), reading.name)
  assert.near(
    tonumber(wanted),
    sum,
    size * (reading.dtype == "f32" and 2 ^ -23 or 1e-8),
    reading.name
  )
end

describe("results and gradients match PyTorch's:", function()
  for _, case in ipairs(require "tests.ops.cases") do
    it(case.name, function()
      local digests = assert(expected[case.name], "a new case: see tests/ops/torch/reference.py")
      local next_digest = digests:gmatch "\t(%b[]) (%S+)"
      for _, reading in ipairs(driver.run(case, driver.MODES.f64_at_once, cpu, { rounds = 1 })[1]) do
        check_digest(reading, next_digest())
      end
      assert.is_nil(next_digest())
    end)
  end
end)
