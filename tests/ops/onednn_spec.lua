-- Convolutions that oneDNN gets wrong must not reach it.
local Sandbox = require "tests.runner.sandbox"
local shell = require "tests.runner.shell"

local STRIDED_POINTS = [[
  local x, weight = dnn.randn(32, 4, 32, 32), dnn.parameter(dnn.randn(8, 4, 1, 1))
  dnn.ops.conv2d(x, weight, nil, { stride = 2 }):sum():backward()
  local wanted = x:slice(3, 1, 32, 2):slice(4, 1, 32, 2):sum { 1, 3, 4 }
  print((weight.grad:flatten(2) - wanted):abs():max():item() / wanted:abs():max():item())
]]

describe("a convolution on the CPU", function()
  -- With AVX2 the fault needs no second thread. A process of its own keeps the others' heap whole.
  it("has the gradient of a strided 1x1 filter with few channels", function()
    local box = Sandbox.new()
    finally(function() box:remove() end)
    local outcome = box:run {
      "DNNL_MAX_CPU_ISA=AVX2",
      "OMP_NUM_THREADS=1",
      shell.dnnlua,
      "--cpu",
      "-e",
      STRIDED_POINTS,
    }
    assert.equal(0, outcome.status, outcome.err)
    assert.is_true(tonumber(outcome.out) < 1e-4)
  end)
end)
