-- The CPU rounds where a GPU would, so this also shows that the GPU's tolerances can be met.
local driver = require "tests.ops.driver"

local cpu, modes = require("dnnlua.device").get "cpu", driver.MODES

local ALL = { modes.f64, modes.fp32_at_once, modes.fp32, modes.bf16, modes.fp16 }
local BUT_FP32 = { modes.f64, modes.bf16, modes.fp16 }

describe("every mode agrees with f64 at once:", function()
  for _, case in ipairs(require "tests.ops.cases") do
    it(case.name, function() driver.check(case, case.no_fp32 and BUT_FP32 or ALL, cpu) end)
  end
end)
