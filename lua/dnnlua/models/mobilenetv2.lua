-- MobileNetV2 at its full width, with timm's structure, names and initialisation.
local nn = require "dnnlua.nn"

local STEM, EXPANSION, FEATURES = 32, 6, 1280

-- The first block of a stage has the stride.
local STAGES = {
  { width = 16, depth = 1, stride = 1 },
  { width = 24, depth = 2, stride = 2 },
  { width = 32, depth = 3, stride = 2 },
  { width = 64, depth = 4, stride = 2 },
  { width = 96, depth = 3, stride = 1 },
  { width = 160, depth = 3, stride = 2 },
  { width = 320, depth = 1, stride = 1 },
}

---@param inputs integer
---@param outputs integer
---@param size integer
---@param stride? integer
---@param groups? integer
---@return dnn.Module
local function conv(inputs, outputs, size, stride, groups)
  local settings = { stride = stride, pad = size // 2, groups = groups, bias = false }
  local layer = nn.Conv2d(inputs, outputs, size, settings)
  local fan_out = size * size * outputs / (groups or 1) -- an input reaches only its own group
  layer.weight:normal_(0, math.sqrt(2 / fan_out))
  return layer
end

local DepthwiseSeparable = nn.define("DepthwiseSeparable", {
  init = function(self, inputs, outputs, stride)
    self.conv_dw = conv(inputs, inputs, 3, stride, inputs)
    self.bn1 = nn.BatchNorm(inputs)
    self.conv_pw = conv(inputs, outputs, 1)
    self.bn2 = nn.BatchNorm(outputs)
  end,
  forward = function(self, x)
    local y = self.bn1(self.conv_dw(x)):relu6()
    return self.bn2(self.conv_pw(y))
  end,
})

local InvertedResidual = nn.define("InvertedResidual", {
  init = function(self, inputs, outputs, stride)
    local inner = inputs * EXPANSION
    self.keeps_shape = inputs == outputs and stride == 1
    self.conv_pw = conv(inputs, inner, 1)
    self.bn1 = nn.BatchNorm(inner)
    self.conv_dw = conv(inner, inner, 3, stride, inner)
    self.bn2 = nn.BatchNorm(inner)
    self.conv_pwl = conv(inner, outputs, 1)
    self.bn3 = nn.BatchNorm(outputs)
  end,
  forward = function(self, x)
    local y = self.bn1(self.conv_pw(x)):relu6()
    y = self.bn2(self.conv_dw(y)):relu6()
    y = self.bn3(self.conv_pwl(y))
    return self.keeps_shape and y + x or y
  end,
})

---@return dnn.Module
local function blocks()
  local stages, channels = nn.Sequential(), STEM
  for number, plan in ipairs(STAGES) do
    local stage, Block = nn.Sequential(), number == 1 and DepthwiseSeparable or InvertedResidual
    for i = 0, plan.depth - 1 do
      stage:add(Block(channels, plan.width, i == 0 and plan.stride or 1), tostring(i))
      channels = plan.width
    end
    stages:add(stage, tostring(number - 1))
  end
  return stages
end

---@param classes integer
---@return dnn.Module
local function classifier(classes)
  local layer, bound = nn.Linear(FEATURES, classes), 1 / math.sqrt(classes)
  layer.weight:uniform_(-bound, bound)
  layer.bias:zero_()
  return layer
end

---@param classes? integer
---@return dnn.Model
return function(classes)
  local net = nn.Sequential()
  net.input_shape, net.class_count = { 3, 224, 224 }, classes or 1000

  net:add(conv(3, STEM, 3, 2), "conv_stem")
  net:add(nn.BatchNorm(STEM), "bn1")
  net:add(nn.ReLU6(), "act1")
  net:add(blocks(), "blocks")
  net:add(conv(STAGES[#STAGES].width, FEATURES, 1), "conv_head")
  net:add(nn.BatchNorm(FEATURES), "bn2")
  net:add(nn.ReLU6(), "act2")
  net:add({ nn.GlobalAvgPool(), nn.Flatten() }, "global_pool")
  net:add(classifier(net.class_count), "classifier")
  return net
end
