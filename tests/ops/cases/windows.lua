local case = require "tests.ops.case"
local ops = require("dnnlua").ops

local spell = case.spell
local cases, add = case.list()

local function pools(name, input, size, settings, traits)
  for _, op in ipairs { "max_pool2d", "avg_pool2d" } do
    add(op .. " " .. name, { input }, function(x) return ops[op](x, size, settings) end, traits)
  end
end

pools("2x2", { 2, 8, 6, 8 }, 2, nil, { at_once = true })
pools("that leaves a rest", { 2, 3, 7, 9 }, 2)
pools("with overlaps", { 2, 24, 9, 8 }, 3, { stride = 2, pad = 1 })
pools("with a stride of 1", { 1, 5, 6, 7 }, 5, { stride = 1, pad = 2 })
pools("with gaps", { 2, 1, 9, 9 }, 2, { stride = 3 })
pools("with unequal axes", { 2, 12, 7, 8 }, { 3, 2 }, { stride = { 1, 3 }, pad = { 1, 0 } })
pools("rounding up", { 2, 20, 8, 6 }, 3, { stride = 2, ceil = true })
pools("rounding up with a pad", { 2, 8, 8, 6 }, 3, { stride = 2, pad = 1, ceil = true })
pools("whose last window would be all pad", { 2, 5, 3, 5 }, 2, { pad = 1, ceil = true })
pools("of 264 channels", { 1, 264, 3, 4 }, 2, { stride = 1 })
pools("with more than 256 taps", { 1, 3, 18, 19 }, 17, { stride = 1 })
add(
  "avg_pool2d that leaves the pad out",
  { { 2, 8, 6, 7 } },
  function(x) return ops.avg_pool2d(x, 3, { stride = 2, pad = 1, ceil = true, count_pad = false }) end
)
add(
  "max_pool2d among ties",
  { { 2, 8, 6, 6 } },
  function(x) return ops.max_pool2d(x:clamp(nil, -0.25), 3, { stride = 2 }) end
)

for _, shape in ipairs { { 3, 5, 7, 3 }, { 2, 136, 7, 7 }, { 2, 8, 1, 1 } } do
  add("global_avg_pool of " .. spell(shape), { shape }, ops.global_avg_pool)
  add("global_max_pool of " .. spell(shape), { shape }, ops.global_max_pool)
end

local function lrn(name, input, size, settings)
  add("lrn " .. name, { input }, function(x) return ops.lrn(x, size, settings) end)
end

lrn("by default", { 2, 24, 3, 3, low = -50, high = 50 }, 5)
lrn("with all options", { 2, 5, 3, 4 }, 3, { alpha = 2, beta = 0.6, k = 1.5 })
lrn("of an even size", { 1, 12, 3, 2 }, 4, { alpha = 1 })
lrn("wider than the channels", { 2, 3, 2, 3 }, 7, { alpha = 3 })

local function upsample(name, input, settings)
  local depth = settings.mode == "bilinear" and 2 or 1
  add(
    "upsample " .. name,
    { input },
    function(x) return ops.upsample(x, settings) end,
    { depth = depth }
  )
end

upsample("by 2", { 2, 8, 3, 5 }, { scale = 2 })
upsample("by 3 and 1", { 2, 3, 3, 2 }, { scale = { 3, 1 } })
upsample("by 1", { 1, 5, 2, 2 }, { scale = 1 })
upsample("to a size", { 2, 5, 3, 4 }, { size = { 7, 3 } })
upsample("bilinear", { 2, 8, 3, 5 }, { scale = 2, mode = "bilinear" })
upsample(
  "bilinear between corners",
  { 1, 3, 4, 3 },
  { size = 7, mode = "bilinear", align_corners = true }
)

return cases
