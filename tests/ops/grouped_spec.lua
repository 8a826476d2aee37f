-- Depthwise and narrow grouped convolutions have kernels of our own, which absorb the batch norms
-- and the activations around them.
local case = require "tests.ops.case"
local core = require "dnnlua.core"
local describe_plan = require("dnnlua.compile.describe").plan
local dnn = require "dnnlua"
local driver = require "tests.ops.driver"
local gpu = require "tests.support.gpu"
local scope = require "dnnlua.util.scope"
local switches = require "dnnlua.compile.switches"

local ops, weight, spell = dnn.ops, case.weight, case.spell
local cases, add = case.list { product = true, depth = 6 }

local function add_block(image, width, size, settings, activation)
  local channels = image[2]
  local each = { channels, is_weight = true, low = -0.5, high = 0.5 }
  settings.groups = channels // width
  add(
    ("%s, %dx%d in groups of %d, stride %d, pad %d, after %s"):format(
      spell(image),
      size,
      size,
      width,
      settings.stride or 1,
      settings.pad,
      activation
    ),
    { image, weight { channels, width, size, size }, case.positive(each), each },
    function(x, w, gamma, beta)
      local y = ops.batch_norm(x, gamma, beta)
      y = y[activation](y)
      -- Batch norm alone would cancel most of the gradient of the filters and of the scale.
      y = ops.conv2d(y, w, nil, settings)
      return ops.batch_norm(y):tanh() + y
    end,
    { family = width == 1 and "depthwise" or "grouped", kinks = activation == "relu6" and 1 or 0 }
  )
end

add_block({ 3, 32, 12, 11 }, 1, 3, { pad = 1 }, "silu")
add_block({ 2, 24, 13, 14 }, 1, 3, { pad = 1, stride = 2 }, "relu6")
add_block({ 2, 40, 7, 7 }, 1, 5, { pad = 2 }, "hardswish")
add_block({ 2, 6, 15, 18 }, 1, 5, { pad = 2, stride = 2 }, "silu")
add_block({ 2, 37, 16, 9 }, 1, 7, { pad = 3 }, "gelu")
add_block({ 1, 3, 61, 20 }, 1, 7, { pad = 0, stride = 2 }, "silu")
add_block({ 2, 136, 8, 6 }, 1, 3, { pad = 2 }, "silu")
add_block({ 2, 8, 10, 9 }, 1, 4, { pad = 1, stride = 2 }, "silu")
add_block({ 2, 12, 9, 9 }, 1, 2, { pad = 0 }, "silu")
add_block({ 2, 12, 9, 8 }, 1, 2, { pad = 1, stride = 2 }, "silu")
add_block({ 2, 4, 9, 9 }, 1, 6, { pad = 5 }, "silu")
add_block({ 420, 16, 6, 5 }, 8, 3, { pad = 1 }, "silu") -- Some blocks take a second tile.
add_block({ 3, 80, 12, 11 }, 4, 3, { pad = 1 }, "silu")
add_block({ 2, 32, 21, 22 }, 16, 3, { pad = 1, stride = 2 }, "relu6")
add_block({ 2, 24, 13, 14 }, 8, 3, { pad = 1, stride = 2 }, "silu") -- A warp is half empty.
add_block({ 3, 72, 9, 10 }, 4, 3, { pad = 1 }, "silu")

local others, add_other = case.list { product = true, depth = 2 }
for _, layer in ipairs {
  { { 2, 40, 13, 17 }, { 40, 1, 5, 5 }, { pad = 4, dilation = 2, groups = 40 } },
  { { 2, 70, 12, 31 }, { 70, 1, 9, 9 }, { pad = 4, stride = 2, groups = 70 } },
  { { 3, 5, 9, 20 }, { 15, 1, 1, 7 }, { pad = { 0, 3 }, stride = { 2, 3 }, groups = 5 } },
  { { 2, 12, 11, 10 }, { 6, 4, 3, 2 }, { pad = { 3, 0 }, dilation = { 1, 3 }, groups = 3 } },
} do
  add_other(
    spell(layer[2]),
    { layer[1], weight(layer[2]) },
    function(x, w) return ops.conv2d(x, w, nil, layer[3]) end
  )
end

describe("any window over narrow groups", function()
  for _, each in ipairs(others) do
    it(
      ("is right for filters %s #gpu"):format(each.name),
      gpu.test(function(device)
        local _ <close> = scope.set(switches, "kernel", "direct")
        driver.check(each, driver.gpu_modes(each, device), device)
      end)
    )
  end

  it("compiles", function()
    local device = core.open_device "dry:75"
    if not device then return pending "no CUDA Toolkit" end
    assert.has_no_error(
      function() driver.run(others[4], driver.MODES.fp16, device, { rounds = 1 }) end
    )
  end)
end)

local wide_groups = {
  product = true,
  depth = 4,
  kinks = 1,
  inputs = { { 2, 96, 7, 6 }, weight { 128, 48, 3, 3 }, weight { 128 } },
  f = function(x, w, bias) return ops.conv2d(x, w, bias, { pad = 1, groups = 2 }):relu() end,
}

describe("a few wide groups", function()
  for _, kernel in ipairs { "cudnn_by_group fused", "cudnn_by_group plain" } do
    it(
      ("are right in %s #gpu"):format(kernel),
      gpu.test(function(device)
        local _ <close> = scope.set(switches, "large", 1)
        local _ <close> = scope.set(switches, "kernel", kernel)
        driver.check(wide_groups, driver.gpu_modes(wide_groups, device), device)
      end)
    )
  end
end)

describe("a grouped convolution between batch norms", function()
  for _, each in ipairs(cases) do
    it("is right with its sweeps attached: " .. each.name, function()
      local _ <close> = scope.set(switches, "large", 1)
      local _ <close> = scope.set(switches, "attaches_all", true)
      driver.check(each, { driver.MODES.f64 }, core.open_device "cpu")
    end)

    for _, kernel in ipairs { each.family .. " fused", "cudnn" } do
      it(
        ("is right in %s: %s #gpu"):format(kernel, each.name),
        gpu.test(function(device)
          local _ <close> = scope.set(switches, "large", 1)
          local _ <close> = scope.set(switches, "kernel", kernel)
          local modes = kernel == "cudnn" and { driver.MODES.fp16 }
            or driver.gpu_modes(each, device)
          driver.check(each, modes, device)
        end)
      )
    end
  end

  it("absorbs both of them, each way", function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    local _ <close> = scope.set(switches, "large", 1)
    for _, each in ipairs { cases[1], cases[4], cases[#cases] } do
      assert.same(
        { "prologue conv epilogue", "prologue conv_filter", "conv_data epilogue" },
        driver.titles(driver.plan(each, driver.MODES.bf16, device))
      )
    end
  end)

  it("compiles without spilling registers", function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    local _ <close> = scope.set(switches, "large", 1)
    assert.has_no_error(
      function() driver.run(cases[#cases], driver.MODES.fp16, device, { rounds = 1 }) end
    )
  end)

  it("stores an activation that another op reads too", function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    local shared = { inputs = cases[1].inputs }
    function shared.f(x, w)
      local y = ops.batch_norm(x):relu()
      return ops.conv2d(y, w, nil, { pad = 1, groups = 32 }) * y
    end
    for _, title in ipairs(driver.titles(driver.plan(shared, driver.MODES.bf16, device))) do
      assert.is_nil(title:find "prologue")
    end
  end)

  it("names its kernels in the printed plan", function()
    local device = core.open_device "dry:90"
    if not device then return pending "no CUDA Toolkit" end
    gpu.on(device, function()
      local conv = dnn.nn.Conv2d(8, 8, 3, { pad = 1, groups = 8, bias = false }):freeze()
      local step = dnn.compile(function(x) return conv(x:silu()):tanh() end)
      step(dnn.ones(2, 8, 4, 4):to "bf16")
      local wanted = "prologue %+ conv %+ epilogue %[2, 8, 4, 4%].* bf16  %(depthwise fused "
      assert.matches(wanted, describe_plan(step.latest.build))
    end)
  end)
end)
