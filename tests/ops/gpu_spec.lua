local driver = require "tests.ops.driver"
local gpu = require "tests.support.gpu"

describe("the GPU agrees with the CPU #gpu", function()
  for _, case in ipairs(require "tests.ops.cases") do
    it(
      case.name,
      gpu.test(function(device) driver.check(case, driver.gpu_modes(case, device), device) end)
    )
  end
end)
