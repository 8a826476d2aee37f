local dnn = require "dnnlua"
local drain = require("tests.data.records").drain

describe("a skewed data set", function()
  local set

  -- Example i has the input i. Every tenth is of the second class.
  before_each(function()
    dnn.use "cpu"
    local labels = {}
    for i = 1, 100 do
      labels[i] = i % 10 == 0 and 2 or 1
    end
    set = dnn.data.tensors(dnn.range(1, 100), labels)
  end)

  local function rare(labels) return labels:eq(2):to("i32"):sum():item() end

  it("splits each class alike, by the seed alone", function()
    local kept, held_out = set:split { share = 0.2, seed = 1 }
    assert.same(
      { 80, 8, 20, 2 },
      { #kept, rare(kept:labels()), #held_out, rare(held_out:labels()) }
    )
    local all = dnn.cat({ drain(kept), (drain(held_out)) }, 1):totable()
    table.sort(all)
    assert.same(dnn.range(1, 100):totable(), all)
    local function held(seed)
      return drain(select(2, set:split { share = 0.2, seed = seed })):totable()
    end
    assert.same(drain(held_out):totable(), held(1))
    assert.not_same(held(1), held(2))
  end)

  it("leaves every class something to train on", function()
    assert.same({ 1, 2 }, set:split({ share = 1 }):labels():totable())
    assert.error_matches(function() set:split { share = 0.001 } end, "holds out none")
  end)

  it(
    "splits targets that are not classes",
    function() assert.equal(7, #dnn.data.tensors(dnn.zeros(10), dnn.rand(10)):split { share = 0.3 }) end
  )

  it("balances shuffled epochs, repeating no example more than it must", function()
    local x, labels = drain(set:balance(), { size = 100, shuffle = true })
    assert.equal(50, rare(labels))
    local seen = {}
    for _, i in ipairs(x:totable()) do
      seen[i] = (seen[i] or 0) + 1
    end
    for i, count in pairs(seen) do
      assert.equal(i % 10 == 0 and 5 or 1, count)
    end
    assert.equal(10, rare(select(2, drain(set))))
  end)
end)
