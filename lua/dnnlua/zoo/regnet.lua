-- RegNet (Radosavovic et al., 2020) in its X, Y, Z and V forms. Structure, names and initialisation
-- are timm's.
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local parts = require "dnnlua.zoo.parts"

---Block j, from 0, should be `first + slope * j` wide. That is rounded to `first * ratio ^ n`, and
---the blocks with one n form a stage.
---@class dnn.RegNetPlan: dnn.Plan
---@field depth integer
---@field first integer
---@field slope number
---@field ratio number
---@field widths? integer[] of the stages, in place of that rule
---@field depths? integer[] likewise
---@field group integer the channels of each group of the 3x3 convolutions
---@field expand? integer their channels, in units of the stage's
---@field excites? boolean blocks have squeeze-and-excitation
---@field shortcut? "pool"|"none" of a stage's first block, if that is no convolution alone
---@field is_linear? boolean a block ends without an activation
---@field preactivates? boolean norms and activations come before the convolutions
---@field features? integer of a convolution before the head

local STEM = 32

local Unit = parts.chain "ConvNormAct"

---@param inputs integer
---@param outputs integer
---@param size integer
---@param settings? dnn.ZooConvOptions
---@return dnn.Module
local function normed(inputs, outputs, size, settings)
  return Unit()
    :add(parts.conv(inputs, outputs, size, settings), "conv")
    :add(nn.BatchNorm(outputs), "bn")
end

---@param inputs integer
---@param outputs integer
---@param plan dnn.RegNetPlan
---@return dnn.Module
local function projection(inputs, outputs, plan)
  local make = plan.preactivates and parts.conv or normed
  if plan.shortcut ~= "pool" then return make(inputs, outputs, 1, { stride = 2 }) end
  local pool = nn.AvgPool2d(2, { ceil = true, count_pad = false })
  return parts.numbered { pool, make(inputs, outputs, 1) }
end

local Block = nn.define("RegNetBlock", {
  init = function(self, inputs, outputs, group, stride, plan)
    local inner, make = outputs * (plan.expand or 1), plan.preactivates and parts.conv or normed
    self.activation, self.is_linear = plan.act_layer, plan.is_linear or plan.preactivates
    if plan.preactivates then
      self.norm1, self.norm2, self.norm3 =
        nn.BatchNorm(inputs), nn.BatchNorm(inner), nn.BatchNorm(inner)
    end
    self.conv1 = make(inputs, inner, 1)
    self.conv2 = make(inner, inner, 3, { stride = stride, groups = inner // group })
    if plan.excites then
      local hidden, activation = parts.round(inputs / 4), parts.activation(plan.act_layer)
      self.se = nn.SqueezeExcite(inner, { hidden = hidden, activation = activation })
    end
    self.conv3 = make(inner, outputs, 1)
    self.has_skip = stride == 1 or plan.shortcut ~= "none"
    if self.has_skip and stride > 1 then self.downsample = projection(inputs, outputs, plan) end
    if self.has_skip and self.conv3.bn and plan.zero_init_last then self.conv3.bn.weight:zero_() end
  end,
  is_residual = function(self) return self.has_skip end,
  forward = function(self, x)
    local function activate(y, norm) return parts.activate(self.activation, norm and norm(y) or y) end
    if self.norm1 then x = activate(x, self.norm1) end
    local y = self.conv2(activate(self.conv1(x), self.norm2))
    if not self.norm3 then y = activate(y) end
    if self.se then y = self.se(y) end
    if self.norm3 then y = activate(y, self.norm3) end
    y = self.conv3(y)
    if self.drop_path then y = self.drop_path(y) end
    if self.has_skip then y = y + (self.downsample and self.downsample(x) or x) end
    return self.is_linear and y or activate(y)
  end,
})

---@param plan dnn.RegNetPlan
---@return integer[] widths of the stages, before they are fitted to their groups
---@return integer[] depths
local function stages_of(plan)
  if plan.widths then return plan.widths, plan.depths end
  local widths, depths = {}, {}
  for j = 0, plan.depth - 1 do
    local power = parts.round(math.log(1 + plan.slope * j / plan.first, plan.ratio))
    local width = parts.round(plan.first * plan.ratio ^ power / 8) * 8
    if width ~= widths[#widths] then table.insert(widths, width) end
    depths[#widths] = (depths[#widths] or 0) + 1
  end
  return widths, depths
end

---@param width integer
---@param plan dnn.RegNetPlan
---@return integer width of which the groups are whole
---@return integer group
local function fit_groups(width, plan)
  local inner = width * (plan.expand or 1)
  local group = math.min(plan.group, inner)
  local fitted = parts.round(inner / group) * group
  if plan.group_min_ratio > 0 then
    fitted = math.floor(inner / group + 0.5) * group
    if fitted < plan.group_min_ratio * inner then fitted = fitted + group end
  end
  return fitted // (plan.expand or 1), group
end

---@param plan dnn.RegNetPlan
---@return dnn.Module
local function build(plan)
  local net, channels, widths, depths = nn.Sequential(), STEM, stages_of(plan)
  if plan.preactivates then
    net:add(parts.conv(plan.in_chans, STEM, 3, { stride = 2 }), "stem")
  else
    net:add(normed(plan.in_chans, STEM, 3, { stride = 2 }):activate(plan.act_layer), "stem")
  end
  local next_rate = parts.drop_path_rates(plan, depths)
  for number, depth in ipairs(depths) do
    local stage, width, group = nn.Sequential(), fit_groups(widths[number], plan)
    for i = 1, depth do
      local block, rate = Block(channels, width, group, i == 1 and 2 or 1, plan), next_rate()
      if block.has_skip then block.drop_path = parts.drop_path(rate) end
      stage:add(block, "b" .. i)
      channels = width
    end
    net:add(stage, "s" .. number)
  end
  if plan.features then
    net:add(normed(channels, plan.features, 1):activate(plan.act_layer), "final_conv")
  elseif plan.is_linear or plan.preactivates then
    net:add(parts.activation(plan.act_layer), "final_conv")
  end
  local head =
    parts.add_head(nn.Sequential(), "fc", plan.features or channels, plan, parts.normal(0.01))
  return net:add(head, "head")
end

-- Each is the depth, the first width, the slope, the ratio and the group.
-- stylua: ignore
local DESIGNS = {
  x_002 = { 13, 24, 36.44, 2.49, 8 }, x_004 = { 22, 24, 24.48, 2.54, 16 },
  x_006 = { 16, 48, 36.97, 2.24, 24 }, x_008 = { 16, 56, 35.73, 2.28, 16 },
  x_016 = { 18, 80, 34.01, 2.25, 24 }, x_032 = { 25, 88, 26.31, 2.25, 48 },
  x_040 = { 23, 96, 38.65, 2.43, 40 }, x_064 = { 17, 184, 60.83, 2.07, 56 },
  x_080 = { 23, 80, 49.56, 2.88, 120 }, x_120 = { 19, 168, 73.36, 2.37, 112 },
  x_160 = { 22, 216, 55.59, 2.1, 128 }, x_320 = { 23, 320, 69.86, 2.0, 168 },
  y_002 = { 13, 24, 36.44, 2.49, 8 }, y_004 = { 16, 48, 27.89, 2.09, 8 },
  y_006 = { 15, 48, 32.54, 2.32, 16 }, y_008 = { 14, 56, 38.84, 2.4, 16 },
  y_016 = { 27, 48, 20.71, 2.65, 24 }, y_032 = { 21, 80, 42.63, 2.66, 24 },
  y_040 = { 22, 96, 31.41, 2.24, 64 }, y_064 = { 25, 112, 33.22, 2.27, 72 },
  y_080 = { 17, 192, 76.82, 2.19, 56 }, y_120 = { 19, 168, 73.36, 2.37, 112 },
  y_160 = { 18, 200, 106.23, 2.48, 112 }, y_320 = { 20, 232, 115.89, 2.53, 232 },
  y_640 = { 20, 352, 147.48, 2.4, 328 }, y_1280 = { 27, 456, 160.83, 2.52, 264 },
  y_2560 = { 27, 640, 230.83, 2.53, 373 }, z_040 = { 28, 48, 14.5, 2.226, 8 },
  v_040 = { 22, 96, 31.41, 2.24, 64 }, v_064 = { 25, 112, 33.22, 2.27, 72 },
}

local FORMS = {
  x = {},
  y = { excites = true },
  z = {
    excites = true,
    act_layer = "silu",
    expand = 4,
    shortcut = "none",
    is_linear = true,
    img_size = 256,
  },
  v = { excites = true, act_layer = "silu", preactivates = true },
}

local variants = {}
for key, design in pairs(DESIGNS) do
  local plan = options.merge(FORMS[key:sub(1, 1)])
  plan.depth, plan.first, plan.slope, plan.ratio, plan.group = table.unpack(design)
  variants["regnet" .. key] = plan
end
variants.regnetv_064.shortcut = "pool"
variants.regnety_2560.img_size = 384
variants.regnetz_040_h = options.merge(variants.regnetz_040, { features = 1536 })
-- torchvision rounds these three otherwise.
for _, name in ipairs { "regnetx_004", "regnety_008", "regnety_080" } do
  variants[name .. "_tv"] = options.merge(variants[name], { group_min_ratio = 0.9 })
end

---@type dnn.Family
return {
  options = {
    act_layer = { parts.ACTIVATIONS, "relu" },
    group_min_ratio = { "fraction", 0 },
    zero_init_last = { "boolean", true },
  },
  variants = variants,
  build = build,
  stems = { "stem.conv", "stem" },
  head = "head.fc",
}
