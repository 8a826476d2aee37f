-- ResNet (He et al., 2015) and its descendants: the `c`, `d`, `s` and `t` stems, wide ResNet,
-- ResNeXt, SENet, ECA-Net and ResNet-RS. Structure, names and initialisation are timm's.
local blank = require "dnnlua.nn.blank"
local create = require "dnnlua.ops.create"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local options = require "dnnlua.util.options"
local parts = require "dnnlua.zoo.parts"

---@class dnn.ResNetPlan: dnn.Plan
---@field layers integer[] the blocks in each stage
---@field channels integer[] each stage's width
---@field bottleneck? boolean blocks are 1x1, 3x3, 1x1, and give four times the stage's width
---@field cardinality integer the groups of a bottleneck's 3x3 convolution
---@field base_width integer the channels of each group, where a stage's width is 64
---@field block_reduce_first integer the 1x1 convolution before it gives so many times fewer
---@field stem_type string "deep" has three 3x3 convolutions in place of the 7x7
---@field stem_width integer of those
---@field plain_stem_width? integer of the 7x7, if not 64
---@field replace_stem_pool? boolean by a convolution
---@field avg_down? boolean a shortcut takes its stride by an average pool
---@field down_kernel_size integer or else by a convolution of this size
---@field pools_strides? boolean every other stride is an average pool too
---@field attention? "se"|"eca" over the channels, at the end of each block
---@field squeeze? integer squeeze-and-excitation divides the channels by this

local OPTIONS = {
  layers = { "table" },
  channels = { "table", { 64, 128, 256, 512 } },
  cardinality = { "count", 1 },
  base_width = { "count", 64 },
  block_reduce_first = { "count", 1 },
  stem_type = { { "", "deep", "deep_tiered" }, "" },
  stem_width = { "count", 64 },
  replace_stem_pool = { "boolean" },
  avg_down = { "boolean" },
  down_kernel_size = { "count", 1 },
  zero_init_last = { "boolean", true },
  act_layer = { parts.ACTIVATIONS, "relu" },
}

---@param inputs integer
---@param outputs integer
---@param size integer
---@param stride? integer
---@param groups? integer
---@return dnn.Module
local function conv(inputs, outputs, size, stride, groups)
  local settings = { stride = stride, pad = size // 2, groups = groups, bias = false }
  return nn.Conv2d(inputs, outputs, size, settings)
end

-- Efficient channel attention: a channel's gate is a filter over the means of its neighbours.
local ChannelFilter = nn.define("ChannelFilter", {
  init = function(self, channels)
    self.size = math.max(3, math.floor((math.log(channels, 2) + 1) / 2) | 1)
    local bound = self.size ^ -0.5
    self.weight = blank.parameter(create.zeros(1, 1, self.size)):uniform_(-bound, bound)
  end,
  forward = function(self, x)
    local means, settings = ops.global_avg_pool(x):transpose(2, 3), { pad = { self.size // 2, 0 } }
    return x * ops.conv2d(means, self.weight:unsqueeze(4), nil, settings):transpose(2, 3):sigmoid()
  end,
})

---@param channels integer
---@param plan dnn.ResNetPlan
---@return dnn.Module?
local function attention(channels, plan)
  if plan.attention == "eca" then return nn.Sequential():add(ChannelFilter(channels), "conv") end
  if plan.attention ~= "se" then return nil end
  return nn.SqueezeExcite(channels, { hidden = plan.squeeze and channels // plan.squeeze })
end

---The shortcut of a block that changes the shape.
---@param inputs integer
---@param outputs integer
---@param stride integer
---@param plan dnn.ResNetPlan
---@return dnn.Module?
local function projection(inputs, outputs, stride, plan)
  if inputs == outputs and stride == 1 then return nil end
  if not plan.avg_down then
    local size = stride > 1 and plan.down_kernel_size or 1
    return parts.numbered { conv(inputs, outputs, size, stride), nn.BatchNorm(outputs) }
  end
  local pool = stride > 1 and nn.AvgPool2d(2, { ceil = true, count_pad = false }) or nn.Identity()
  return parts.numbered { pool, conv(inputs, outputs, 1), nn.BatchNorm(outputs) }
end

---What both kinds of block do after their last norm.
---@param block dnn.Module
---@param y dnn.Tensor
---@param x dnn.Tensor the block's input
---@return dnn.Tensor
local function join(block, y, x)
  if block.se then y = block.se(y) end
  if block.drop_path then y = block.drop_path(y) end
  return parts.activate(block.activation, y + (block.downsample and block.downsample(x) or x))
end

local BasicBlock = nn.define("BasicBlock", {
  is_residual = parts.always,
  init = function(self, inputs, width, stride, plan)
    self.outputs, self.activation = width, plan.act_layer
    self.conv1 = conv(inputs, width // plan.block_reduce_first, 3, stride)
    self.bn1 = nn.BatchNorm(self.conv1.outputs)
    self.conv2 = conv(self.conv1.outputs, width, 3)
    self.bn2 = nn.BatchNorm(width)
    if plan.zero_init_last then self.bn2.weight:zero_() end
  end,
  forward = function(self, x)
    local y = parts.activate(self.activation, self.bn1(self.conv1(x)))
    return join(self, self.bn2(self.conv2(y)), x)
  end,
})

local Bottleneck = nn.define("Bottleneck", {
  is_residual = parts.always,
  init = function(self, inputs, width, stride, plan)
    local inner = width * plan.base_width // 64 * plan.cardinality
    local first, pools = inner // plan.block_reduce_first, plan.pools_strides and stride > 1
    self.outputs, self.activation = width * 4, plan.act_layer
    self.conv1 = conv(inputs, first, 1)
    self.bn1 = nn.BatchNorm(first)
    self.conv2 = conv(first, inner, 3, pools and 1 or stride, plan.cardinality)
    self.bn2 = nn.BatchNorm(inner)
    if pools then self.aa = nn.AvgPool2d(2) end
    self.conv3 = conv(inner, self.outputs, 1)
    self.bn3 = nn.BatchNorm(self.outputs)
    if plan.zero_init_last then self.bn3.weight:zero_() end
  end,
  forward = function(self, x)
    local y = parts.activate(self.activation, self.bn1(self.conv1(x)))
    y = parts.activate(self.activation, self.bn2(self.conv2(y)))
    if self.aa then y = self.aa(y) end
    return join(self, self.bn3(self.conv3(y)), x)
  end,
})

---@param plan dnn.ResNetPlan
---@return dnn.Module
local function deep_stem(plan)
  local width = plan.stem_width
  local first = plan.stem_type == "deep_tiered" and width // 4 * 3 or width
  -- stylua: ignore
  return parts.numbered {
    conv(plan.in_chans, first, 3, 2), nn.BatchNorm(first), parts.activation(plan.act_layer),
    conv(first, width, 3), nn.BatchNorm(width), parts.activation(plan.act_layer),
    conv(width, width * 2, 3),
  }
end

---@param channels integer
---@param plan dnn.ResNetPlan
---@return dnn.Module
local function stem_pool(channels, plan)
  if plan.pools_strides then return nn.AvgPool2d(2) end
  if not plan.replace_stem_pool then return nn.MaxPool2d(3, { stride = 2, pad = 1 }) end
  local layer = conv(channels, channels, 3, 2)
  return parts.numbered { layer, nn.BatchNorm(channels), parts.activation(plan.act_layer) }
end

---@param plan dnn.ResNetPlan
---@return dnn.Module
local function build(plan)
  local net, is_deep = nn.Sequential(), plan.stem_type ~= ""
  local channels = is_deep and plan.stem_width * 2 or plan.plain_stem_width or 64
  net:add(is_deep and deep_stem(plan) or conv(plan.in_chans, channels, 7, 2), "conv1")
  net:add(nn.BatchNorm(channels), "bn1"):add(parts.activation(plan.act_layer), "act1")
  net:add(stem_pool(channels, plan), "maxpool")

  local Block = plan.bottleneck and Bottleneck or BasicBlock
  local next_rate = parts.drop_path_rates(plan, plan.layers)
  for number, depth in ipairs(plan.layers) do
    local blocks = {}
    for i = 1, depth do
      local stride = number > 1 and i == 1 and 2 or 1
      local block = Block(channels, plan.channels[number], stride, plan)
      block.se = attention(block.outputs, plan)
      block.drop_path = parts.drop_path(next_rate())
      block.downsample = projection(channels, block.outputs, stride, plan)
      blocks[i], channels = block, block.outputs
    end
    net:add(parts.numbered(blocks), "layer" .. number)
  end
  parts.add_head(net, "fc", channels, plan)

  for _, layer in ipairs(net:modules()) do
    if layer.kind == "Conv2d" then nn.init.kaiming_normal(layer.weight, { fan = "out" }) end
  end
  return net
end

-- stylua: ignore
local LAYERS = {
  [10] = { 1, 1, 1, 1 }, [14] = { 1, 1, 1, 1 }, [18] = { 2, 2, 2, 2 }, [26] = { 2, 2, 2, 2 },
  [34] = { 3, 4, 6, 3 }, [50] = { 3, 4, 6, 3 }, [101] = { 3, 4, 23, 3 }, [152] = { 3, 8, 36, 3 },
  [154] = { 3, 8, 36, 3 }, [200] = { 3, 24, 36, 3 }, [201] = { 3, 24, 36, 4 },
  [269] = { 3, 30, 48, 8 }, [270] = { 4, 29, 53, 4 }, [350] = { 4, 36, 72, 4 },
  [420] = { 4, 44, 87, 4 },
}
local HAS_BASIC_BLOCKS = { [10] = true, [18] = true, [34] = true }

local STEMS = {
  c = { stem_type = "deep", stem_width = 32 },
  d = { stem_type = "deep", stem_width = 32, avg_down = true },
  s = { stem_type = "deep" },
  t = { stem_type = "deep_tiered", stem_width = 32, avg_down = true },
}

local RS = options.merge(STEMS.d, { replace_stem_pool = true, attention = "se", squeeze = 4 })

-- What a name does not say.
local EXTRAS = {
  senet154 = {
    stem_type = "deep",
    cardinality = 64,
    base_width = 4,
    block_reduce_first = 2,
    down_kernel_size = 3,
  },
  seresnextaa201d_32x8d = { stem_width = 64 },
  wide_resnet50_2 = { base_width = 128 },
  wide_resnet101_2 = { base_width = 128 },
}

-- The names, by the size of their images.
local NAMES = {
  [160] = "resnetrs50",
  [176] = "resnet{10,14}t",
  [192] = "resnetrs101",
  [224] = [[resnet{18,26,34,50,101,152,200} resnet{18,26,34,50}d resnet{50,101,152}{c,s} resnet50t
    wide_resnet{50,101}_2 resnetaa{50,50d,101d} ecaresnet{50,101}d resnext50{,d}_32x4d
    resnext101_{32x4d,32x8d,32x16d,32x32d,64x4d} seresnet{18,34,50,50t,101,152} senet154
    seresnext{26d,26t,50,101}_32x4d seresnext101_{32x8d,64x4d} seresnext101d_32x8d]],
  [256] = "resnet{26t,101d,152d,200d} ecaresnet{26,50}t seresnet152d resnetrs{152,200,270}",
  [288] = "resnetrs350 seresnextaa101d_32x8d",
  [320] = "resnetrs420 ecaresnet269d",
  [384] = "seresnextaa201d_32x8d",
}

local variants = {}
for side, names in pairs(NAMES) do
  for _, name in ipairs(parts.names(names)) do
    local kind, digits, stem = name:match "^([%a_]+)(%d+)(%a?)"
    local depth, groups, width = tonumber(digits), name:match "(%d+)x(%d+)d$"
    variants[name] = options.merge({
      img_size = side,
      layers = LAYERS[depth],
      bottleneck = not HAS_BASIC_BLOCKS[depth],
      cardinality = tonumber(groups or 1),
      base_width = tonumber(width or 64),
      attention = kind:match "^se" or kind:match "^eca",
      pools_strides = kind:find "aa$" ~= nil,
    }, kind == "resnetrs" and RS or STEMS[stem] or {}, EXTRAS[name] or {})
  end
end

---@type dnn.Family
return {
  options = OPTIONS,
  variants = variants,
  build = build,
  stems = { "conv1", "conv1.0" },
  head = "fc",
}
