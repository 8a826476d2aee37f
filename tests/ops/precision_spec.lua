-- The CPU rounds where a GPU would, so this also shows that the GPU's tolerances can be met.
local driver = require "tests.ops.driver"

local cpu, modes = require("dnnlua.device").get "cpu", driver.MODES

describe("every mode agrees with f64 at once:", function()
  for _, case in ipairs(require "tests.ops.cases") do
    it(
      case.name,
      function()
        driver.check(
          case,
          { modes.f64, modes.fp32_at_once, modes.fp32, modes.bf16, modes.fp16 },
          cpu
        )
      end
    )
  end
end)
