-- What several families of the zoo are made of.
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"

local parts = {}

---A model's settings. Those that a config's "model_args" may give have timm's names.
---@class dnn.Plan
---@field num_classes integer 0 for a model that gives its features
---@field in_chans integer
---@field img_size dnn.Pair
---@field global_pool string
---@field drop_rate number of the dropout before the head
---@field drop_path_rate number of the last block; earlier ones get less
---@field colours? "symmetric"|"unit"|"clip" the levels that its usual weights expect, or ImageNet's
---@field [string] any

---@class dnn.Family
---@field options table<string, dnn.OptionSpec> what a config may set, beyond `parts.OPTIONS`
---@field variants table<string, table> each one's own settings, by its name in timm
---@field build fun(plan: dnn.Plan): dnn.Module
---@field stems string[] the paths that its first convolution may have
---@field recipe? dnn.FinetuneRecipe the defaults that it gives `dnnlua finetune`
---@field head string the path of its last layer

parts.OPTIONS = {
  num_classes = { "whole", 1000 },
  in_chans = { "count", 3 },
  img_size = { "counts", 224 },
  global_pool = { { "avg", "max", "avgmax" }, "avg" },
  drop_rate = { "fraction", 0 },
  drop_path_rate = { "fraction", 0 },
}

---@param text string words, in which `a{b,c}` stands for `ab` and `ac`, as in a shell
---@return string[]
function parts.names(text)
  local names = {}
  local function expand(word)
    local before, choices, after = word:match "^(.-){(.-)}(.*)$"
    if not before then return table.insert(names, word) end
    for choice in (choices .. ","):gmatch "(.-)," do
      expand(before .. choice .. after)
    end
  end
  for word in text:gmatch "%S+" do
    expand(word)
  end
  return names
end

---Rounds halves to the even number, as Python does. The published widths depend on that.
---@param number number
---@return integer
function parts.round(number)
  local nearest = math.floor(number + 0.5)
  return nearest - number == 0.5 and nearest - nearest % 2 or nearest
end

---The nearest multiple of 8, or the next if that is under the share `least` of the number.
---@param channels number
---@param least? number 0.9 by default
---@return integer
function parts.multiple_of_8(channels, least)
  local nearest = math.max(8, math.floor(channels + 4) // 8 * 8)
  return nearest < (least or 0.9) * channels and nearest + 8 or nearest
end

---@param x dnn.Tensor
---@return dnn.Tensor
local function gelu_tanh(x)
  return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)):sigmoid()
end

---@type table<string, fun(): dnn.Module>
local ACTIVATIONS = {
  relu = nn.ReLU,
  relu6 = nn.ReLU6,
  silu = nn.SiLU,
  swish = nn.SiLU,
  mish = nn.Mish,
  gelu = nn.GELU,
  hard_swish = nn.Hardswish,
  hard_sigmoid = nn.Hardsigmoid,
  sigmoid = nn.Sigmoid,
  gelu_tanh = nn.define("TanhGELU", { forward = function(_, x) return gelu_tanh(x) end }),
  quick_gelu = nn.define(
    "QuickGELU",
    { forward = function(_, x) return x * (1.702 * x):sigmoid() end }
  ),
}

parts.ACTIVATIONS = options.sorted_keys(ACTIVATIONS)

---@param name string timm's
---@return dnn.Module
function parts.activation(name) return ACTIVATIONS[name]() end

---One layer of each activation, for the blocks that apply one without holding it.
---@type table<string, dnn.Module>
local shared = {}

---@param name string
---@param x dnn.Tensor
---@return dnn.Tensor
function parts.activate(name, x)
  shared[name] = shared[name] or ACTIVATIONS[name]()
  return shared[name]:forward(x)
end

local Chain = {}

function Chain:init() self.steps = {} end

---@param layer? dnn.Module|false nothing is added without one
---@param name string
---@return dnn.Module self
function Chain:add(layer, name)
  if not layer then return self end
  self[name] = layer
  table.insert(self.steps, name)
  return self
end

---@param name? string of an activation
---@return dnn.Module self
function Chain:activate(name)
  self.steps[#self.steps + 1] = name
  return self
end

---Makes the block add its input to its result.
---@param drop_path number
---@return dnn.Module self
function Chain:skip(drop_path)
  self.has_skip, self.drop_path = true, parts.drop_path(drop_path)
  return self
end

---@return boolean
function Chain:is_residual() return self.has_skip == true end

---@param x dnn.Tensor
---@return dnn.Tensor
function Chain:forward(x)
  local y = x
  for _, step in ipairs(self.steps) do
    y = ACTIVATIONS[step] and parts.activate(step, y) or self[step](y)
  end
  if self.drop_path then y = self.drop_path(y) end
  return self.has_skip and y + x or y
end

---Defines a kind of block that runs its layers and activations in the order of their adding.
---@param kind string
---@return fun(): dnn.Module
function parts.chain(kind) return nn.define(kind, Chain) end

---@param layers dnn.Module[]
---@return dnn.Module sequential whose layers are numbered from 0, as in PyTorch
function parts.numbered(layers)
  local sequential = nn.Sequential()
  for i, layer in ipairs(layers) do
    sequential:add(layer, tostring(i - 1))
  end
  return sequential
end

---@param rate number
---@return dnn.Module?
function parts.drop_path(rate) return rate > 0 and nn.DropPath(rate) or nil end

---The method `is_residual` of a block that always adds to its input, through any `drop_path`.
---@return true
function parts.always() return true end

---@param plan dnn.Plan
---@param depths integer[] the blocks in each stage
---@return fun(): number next_rate which rises evenly from 0 to the plan's
function parts.drop_path_rates(plan, depths)
  local count, index = 0, -1
  for _, depth in ipairs(depths) do
    count = count + depth
  end
  return function()
    index = index + 1
    return plan.drop_path_rate * index / math.max(count - 1, 1)
  end
end

local MeanAndMax = nn.define("GlobalAvgMaxPool", {
  init = function(self) self.pools = { nn.GlobalAvgPool(), nn.GlobalMaxPool() } end,
  forward = function(self, x) return (self.pools[1](x) + self.pools[2](x)) * 0.5 end,
})

local POOLS = { avg = nn.GlobalAvgPool, max = nn.GlobalMaxPool, avgmax = MeanAndMax }

---@param plan dnn.Plan
---@return dnn.Module pool that gives [N, C, 1, 1]
function parts.global_pool(plan) return POOLS[plan.global_pool]() end

---Adds the plan's dropout, if it has any, and the last layer.
---@param holder dnn.Module
---@param name string of that layer
---@param features integer
---@param plan dnn.Plan
---@param start? fun(weight: dnn.Tensor) draws its weights; its bias is then 0
---@return dnn.Module holder
function parts.add_classifier(holder, name, features, plan, start)
  local layer = nn.Linear(features, plan.num_classes)
  if start and layer.weight then
    start(layer.weight)
    layer.bias:zero_()
  end
  if plan.drop_rate > 0 then holder:add(nn.Dropout(plan.drop_rate), "drop") end
  return holder:add(layer, name)
end

---Pools and classifies, as most convolutional nets end.
---@param holder dnn.Module
---@param name string
---@param features integer
---@param plan dnn.Plan
---@param start? fun(weight: dnn.Tensor)
---@return dnn.Module holder
function parts.add_head(holder, name, features, plan, start)
  holder:add({ parts.global_pool(plan), nn.Flatten() }, "global_pool")
  return parts.add_classifier(holder, name, features, plan, start)
end

---@param std number
---@return fun(weight: dnn.Tensor)
function parts.normal(std)
  return function(weight) weight:normal_(0, std) end
end

---@param layer dnn.Module
---@return dnn.Module layer with the small weights that transformers start with
function parts.drawn(layer)
  layer.weight:normal_(0, 0.02)
  if layer.bias then layer.bias:zero_() end
  return layer
end

---@class dnn.ZooConvOptions
---@field stride? integer
---@field groups? integer
---@field pad? integer half the size by default
---@field bias? boolean false by default

---A convolution with He's initialisation, for the fan-out within a group.
---@param inputs integer
---@param outputs integer
---@param size integer
---@param given? dnn.ZooConvOptions
---@return dnn.Module
function parts.conv(inputs, outputs, size, given)
  local settings = options.merge({ pad = size // 2, groups = 1, bias = false }, given or {})
  local layer = nn.Conv2d(inputs, outputs, size, settings)
  layer.weight:normal_(0, math.sqrt(2 * settings.groups / (size * size * outputs)))
  if layer.bias then layer.bias:zero_() end
  return layer
end

---@param x dnn.Tensor [N, C, H, W]
---@return dnn.Tensor tokens [N, H * W, C]
function parts.as_tokens(x) return x:flatten(3):transpose(2, 3) end

---@param tokens dnn.Tensor [N, H * W, C]
---@param like dnn.Tensor images of that height and width
---@return dnn.Tensor images
function parts.as_images(tokens, like)
  return tokens:transpose(2, 3):reshape(#like, -1, like:size(3), like:size(4))
end

return parts
