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
