local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"

local on_cpu, everywhere = gpu.declare(it)

local MIB = 1 << 20

local function used_after_collecting(device)
  collectgarbage()
  collectgarbage()
  return device:memory().used
end

describe("the allocator", function()
  everywhere("hands a dead tensor's memory out again", function(device)
    dnn.zeros(MIB)
    local used, cached = used_after_collecting(device), device:memory().cached
    local x = dnn.zeros(MIB - 100)
    assert.equal(used + 4 * MIB, device:memory().used)
    assert.equal(cached - 4 * MIB, device:memory().cached)
    assert.equal(MIB - 100, #x)
  end)

  everywhere("makes Lua collect large dead tensors", function(device)
    local before, most = used_after_collecting(device), 0
    collectgarbage "stop"
    for _ = 1, 40 do -- 1280 MiB in all
      dnn.zeros(8 * MIB)
      most = math.max(most, device:memory().used - before)
    end
    collectgarbage "restart"
    assert.is_true(most <= before / 2 + 384 * MIB, most // MIB .. " MiB were held")
  end)

  everywhere("reports that memory is out, and carries on", function(device)
    local before = used_after_collecting(device)
    expect.fails(device:name() .. " is out of memory: 268435456 MiB more", dnn.zeros, 1 << 46)
    assert.equal(before, used_after_collecting(device))
    expect.holds({ 1 }, dnn.ones(1))
  end)

  on_cpu("keeps a compiled function usable when another's arena cannot grow", function()
    local double = dnn.compile(function(x) return x * 2 end)
    double(dnn.ones(1))
    expect.fails("is out of memory", dnn.compile(function() return dnn.ones(1 << 46) end))
    expect.holds({ 2 }, double(dnn.ones(1)))
  end)

  on_cpu("holds no more after many training steps than after a few", function(device)
    local net = dnn.nn.Sequential { dnn.nn.Linear(8, 8), dnn.nn.BatchNorm(8), dnn.nn.ReLU() }
    local optimizer = dnn.optim.Adam(net, { lr = 0.01 })
    local function step(x)
      optimizer:backward(net(x):mean())
      optimizer:step()
    end
    local compiled = dnn.compile(step)
    local function held_after(steps)
      for _ = 1, steps do
        step(dnn.randn(4, 8))
        compiled(dnn.randn(4, 8))
      end
      return used_after_collecting(device), collectgarbage "count"
    end
    local few, few_kib = held_after(3)
    local many, many_kib = held_after(100)
    assert.equal(few, many)
    assert.is_true(many_kib - few_kib < 16, many_kib - few_kib .. " KiB leaked")
  end)
end)
