-- Products and dense convolutions have kernels of our own, which absorb the sweeps around them: one
-- for Hopper, and a plainer one for the other cards from Ampere on. gpu_spec runs their cases.
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local driver = require "tests.ops.driver"
local gpu = require "tests.support.gpu"
local scope = require "dnnlua.util.scope"
local switches = require "dnnlua.compile.switches"

local ops, MODES = dnn.ops, driver.MODES

local function named(words)
  for _, case in ipairs(require "tests.ops.cases.tiles") do
    if case.name:find(words, 1, true) then return case end
  end
  error("no case is named " .. words)
end

local ROWS, LINE, RESIDUAL = named "Rows", named "Line", named "residual blocks"
local TWO_WIDENINGS, WIDENING = named "two widening layers", named "a widening layer and"

local function on_dry_hopper(test)
  return function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    local _ <close> = scope.set(switches, "large", 1)
    local _ <close> = scope.set(switches, "kernel", "hopper")
    test(device)
  end
end

describe("Ampere's kernel", function()
  it("absorbs an epilogue each way, and compiles", function()
    local device = core.open_device "dry:86"
    if not device then return pending "no CUDA Toolkit" end
    local _ <close> = scope.set(switches, "large", 1)
    local _ <close> = scope.set(switches, "kernel", "ampere")
    local titles = driver.titles(driver.plan(ROWS, MODES.bf16, device))
    assert.same({ "conv epilogue", "conv_filter", "conv_data epilogue" }, titles)
    assert.has_no_error(function() driver.run(ROWS, MODES.bf16, device, { rounds = 1 }) end)
  end)
end)

describe("Hopper's kernel", function()
  for _, precision in ipairs { "bf16", "fp16" } do
    local dtype = MODES[precision].dtype

    -- Each channel of the result is a copy of the first of its group's inputs.
    local function normalised(x, form)
      local pad, groups = form.pad or 1, form.groups or 1
      local w = dnn.zeros(64, 64 // groups, 2 * pad + 1, 2 * pad + 1)
      local bias = form.has_bias and dnn.ones(64) or nil
      w:select(4, pad + 1):select(3, pad + 1):select(2, 1):fill_(1)
      return (
        dnn.compile(function()
          local y = ops.batch_norm(ops.conv2d(x:relu(), w, bias, { pad = pad, groups = groups }))
          return y:relu():to "f32", form.is_averaged and y:mean { 3, 4 } or nil
        end, { precision = precision })()
      )
    end

    local WITH_BIAS = { has_bias = true, name = "with a bias" }
    local BY_IMAGE = { is_averaged = true, name = "with sums by image" }
    local GROUPED, POINTWISE = { groups = 16, name = "in groups" }, { pad = 0, name = "1x1" }
    for _, family in ipairs {
      { "hopper", { name = "alone" }, WITH_BIAS, BY_IMAGE },
      { "cudnn", { name = "alone" }, WITH_BIAS, BY_IMAGE },
      { "grouped", GROUPED },
      { "ampere", POINTWISE },
    } do
      local kernel = family[1]
      for _, form in ipairs { table.unpack(family, 2) } do
        it(
          ("keeps a variance at a mean of 100 deviations: %s, %s, %s #gpu"):format(
            kernel,
            dtype,
            form.name
          ),
          gpu.test(function(device)
            if dtype == "bf16" and device:capability() < 80 then
              return pending "no GPU with bf16"
            end
            local _ <close> = scope.set(switches, "kernel", kernel)
            local x = (dnn.randn(256, 64, 56, 56) + 100):to(dtype)
            local first = x:select(2, 1):to "f64"
            local centred = first - first:mean()
            local wanted = (centred / (centred * centred):mean():sqrt()):relu():mean():item()
            assert.near(wanted, normalised(x, form):mean():item(), 0.005 * wanted)
          end)
        )
      end

      for _, number in ipairs { math.huge, 0 / 0 } do
        it(
          ("passes %s through a prologue and an epilogue: %s, %s #gpu"):format(
            math.abs(number),
            kernel,
            dtype
          ),
          gpu.test(function(device)
            if dtype == "bf16" and device:capability() < 80 then
              return pending "no GPU with bf16"
            end
            local _ <close> = scope.set(switches, "large", 1)
            local _ <close> = scope.set(switches, "kernel", kernel)
            local x = dnn.randn(2, 64, 16, 16)
            x[2][1][16]:slice(1, 16):fill_(number)
            local reached =
              normalised(x:to(dtype), family[2]):slice(2, 1, 64 // (family[2].groups or 1))
            assert.equal(0, reached:isfinite():sum():item())
          end)
        )
      end
    end
  end

  -- The dry device refuses a kernel whose registers spill.
  it(
    "compiles, with a prologue and both epilogues",
    on_dry_hopper(function(device)
      assert.has_no_error(function() driver.run(LINE, MODES.fp16, device, { rounds = 1 }) end)
    end)
  )

  it(
    "absorbs the batch norms around a convolution, each way",
    on_dry_hopper(function(device)
      local titles = driver.titles(driver.plan(LINE, MODES.bf16, device))
      assert.same(
        { "prologue conv epilogue", "prologue conv_filter", "conv_data epilogue" },
        titles
      )
    end)
  )

  it(
    "makes one product of the gradient through a widening layer and its batch norm",
    on_dry_hopper(function(device)
      local titles = driver.titles(driver.plan(WIDENING, MODES.bf16, device))
      assert.equal("prologue matmul", titles[#titles - 2])
      assert.equal("prologue matmul_sum epilogue", titles[#titles])
    end)
  )

  it(
    "makes one product of a block's last layer and its shortcut",
    on_dry_hopper(function(device)
      local titles = driver.titles(driver.plan(TWO_WIDENINGS, MODES.bf16, device))
      assert.equal("matmul_sum epilogue", titles[6])
    end)
  )

  it(
    "stores the inputs of the second of two products, and leaves deep ones to a library",
    on_dry_hopper(function(device)
      local function titles(depth)
        local sum = { inputs = { { 1, 64, depth }, { 1, depth, 64 }, { 64 } } }
        function sum.f(x, w, bias) return (x:matmul(w) + bias) + (x:relu():matmul(w * 2) + bias) end
        return driver.titles(driver.plan(sum, MODES.bf16, device))
      end
      assert.equal("matmul_sum epilogue", titles(64)[1])
      assert.is_nil(titles(512)[1]:find "matmul_sum")
    end)
  )

  for _, case in ipairs { ROWS, RESIDUAL, WIDENING } do
    it("leaves the numbers as they are where its sweeps run apart: " .. case.name, function()
      local _ <close> = scope.set(switches, "large", 1)
      local _ <close> = scope.set(switches, "attaches_all", true)
      driver.check(case, { MODES.f64 }, core.open_device "cpu")
    end)
  end
end)
