local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"

local on_cpu = gpu.declare(it)
local holds, fails, tensor = expect.holds, expect.fails, dnn.tensor

local function parameter(data) return dnn.parameter(tensor(data)) end

describe("backward", function()
  on_cpu("adds to a gradient until that is cleared", function()
    local w = parameter { 1, 2 }
    assert.is_nil(w.grad)
    w:norm():pow(2):backward()
    expect.close({ 2, 4 }, w.grad, 2 ^ -22)
    w.grad = tensor { 1, 1 }
    w:backward { gradient = tensor { 10, 20 } }
    holds({ 11, 21 }, w.grad)
    w.grad = nil
    w:sum():backward()
    holds({ 1, 1 }, w.grad)
  end)

  on_cpu("gives each parameter a gradient of its own", function()
    local a, b = parameter { 1 }, parameter { 2 }
    a:add(b):backward()
    a.grad:mul_(5)
    holds({ 1 }, b.grad)
  end)

  on_cpu("stops at detach, no_grad and frozen parameters", function()
    local w, frozen = parameter { 3 }, parameter { 2 }
    frozen.requires_grad = false
    local unrecorded = dnn.no_grad(function() return w * 1 end)
    assert.is_false(unrecorded.requires_grad)
    w:mul(w:detach()):mul(unrecorded):mul(frozen):backward()
    holds({ 18 }, w.grad)
    assert.is_nil(frozen.grad)
  end)

  on_cpu("records again after an error inside no_grad", function()
    fails("stop", dnn.no_grad, error, "stop")
    assert.is_true(parameter({ 1 }):exp().requires_grad)
  end)

  on_cpu("runs twice only if the graph is kept", function()
    local w = parameter { 3 }
    local y = w * w
    y:backward { keep_graph = true }
    y:backward()
    holds({ 12 }, w.grad)
    fails("give it { keep_graph = true }", y.backward, y)
  end)

  on_cpu("shares the gradient among equal maxima", function()
    local w = parameter { 3, 1, 3 }
    w:max():backward()
    holds({ 0.5, 0, 0.5 }, w.grad)
  end)

  on_cpu("stays finite at 0", function()
    local w = parameter { 0, 0 }
    local total = w:norm() + w:std() + w:abs():sum() + w:relu():sum() + (w ^ 0):sum()
    total:backward()
    holds({ 0, 0 }, w.grad)
  end)

  on_cpu("refuses what would give a wrong gradient", function()
    local w = parameter { 1, 2 }
    local y = w * w
    fails("cannot change a tensor that gradients flow through", y.add_, y, 1)
    fails("would cut off a gradient", y.add_, dnn.zeros(2), y)
    fails("backward needs one number", y.backward, y)
    fails("depends on no parameter", y.backward, dnn.ones(1))
    w:add_(1)
    fails("backward needs what it held before", y.backward, y:sum())
  end)
end)
