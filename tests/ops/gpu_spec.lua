local dnn = require "dnnlua"
local driver = require "tests.ops.driver"
local gpu = require "tests.support.gpu"
local scope = require "dnnlua.util.scope"
local switches = require "dnnlua.compile.switches"

local function check_kernel(case, kernel, device)
  local capability = device:capability()
  if kernel == "hopper" and capability ~= 90 then
    return pending "no GPU of the Hopper generation"
  end
  if capability < 80 then return pending "no GPU from Ampere on" end
  local _ <close> = scope.set(switches, "large", 1)
  local _ <close> = scope.set(switches, "kernel", kernel)
  driver.check(case, { driver.MODES.bf16, driver.MODES.fp16 }, device)
end

describe("the GPU agrees with the CPU #gpu", function()
  for _, case in ipairs(require "tests.ops.cases") do
    it(
      case.name,
      gpu.test(function(device) driver.check(case, driver.gpu_modes(case, device), device) end)
    )
    for _, kernel in ipairs(case.kernels or {}) do
      it(
        ("%s, on the %s kernel"):format(case.name, kernel),
        gpu.test(function(device) check_kernel(case, kernel, device) end)
      )
    end
  end
end)

describe("pooling on the GPU #gpu", function()
  it(
    "reaches the last of more than 2^32 pixels",
    gpu.test(function(device)
      if device:memory().free < 40 << 30 then return pending "no GPU with 40 GiB free" end
      local count = 4200
      local x = (
        dnn.range(1, count):reshape { count, 1, 1, 1 } % 11 + dnn.rand { 1, 1, 1000, 1023 }
      )
      x = x:to "bf16"
      for _, pool in ipairs { dnn.ops.max_pool2d, dnn.ops.avg_pool2d } do
        local last = pool(x, 3, { stride = 1, pad = 1 }):slice(1, count, count)
        local alone = pool(x:slice(1, count, count):clone(), 3, { stride = 1, pad = 1 })
        assert.is_true(alone:max():item() > count % 11)
        assert.equal(0, (last - alone):abs():max():item())
      end
    end)
  )
end)
