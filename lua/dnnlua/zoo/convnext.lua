-- ConvNeXt (Liu et al., 2022) and ConvNeXt V2. Structure, names and initialisation are timm's.
local blank = require "dnnlua.nn.blank"
local create = require "dnnlua.ops.create"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local options = require "dnnlua.util.options"
local parts = require "dnnlua.zoo.parts"

local drawn = parts.drawn

---@class dnn.ConvNeXtPlan: dnn.Plan
---@field depths integer[] the blocks in each stage
---@field dims integer[] each stage's width
---@field conv_mlp? boolean the weights of a block's MLP have the shape of a convolution's
---@field use_grn? boolean that has V2's global response norm
---@field ls_init_value number|false where a block's layer scale starts, if it has one
---@field head_norm_first? boolean the last norm comes before the pool
---@field head_norm_eps? number of that norm, if it is not the others'
---@field simple_norm? boolean the norms subtract no mean
---@field head_hidden_size? integer

local OPTIONS = {
  depths = { "table" },
  dims = { "table" },
  kernel_sizes = { "count", 7 },
  patch_size = { "count", 4 },
  stem_type = { { "patch", "overlap", "overlap_tiered", "overlap_act" }, "patch" },
  conv_mlp = { "boolean" },
  use_grn = { "boolean" },
  ls_init_value = { "number", 1e-6 },
  head_norm_first = { "boolean" },
  head_hidden_size = { "count" },
  head_init_scale = { "number", 1 },
  norm_eps = { "amount", 1e-6 },
  act_layer = { parts.ACTIVATIONS, "gelu" },
}

local EXPANSION, KEEP = 4, { keep_dims = true }

-- Divides each pixel by the sample deviation of its channels, and subtracts no mean.
local SimpleNorm = nn.define("SimpleNorm", {
  init = function(self, channels, eps)
    self.weight, self.eps = blank.parameter(create.ones(channels)), eps
  end,
  forward = function(self, x)
    local wide = x:to "f32"
    local squares = ((wide - wide:mean(2, KEEP)) ^ 2):sum(2, KEEP)
    local y = wide
      / (squares / (#self.weight - 1) + self.eps):sqrt()
      * self.weight:reshape(-1, 1, 1)
    return y:to(x.dtype)
  end,
})

---@param channels integer
---@param plan dnn.ConvNeXtPlan
---@param eps? number in place of the plan's
---@return dnn.Module
local function norm(channels, plan, eps)
  if plan.simple_norm then return SimpleNorm(channels, plan.norm_eps) end
  return nn.LayerNorm(channels, { dims = 2, eps = eps or plan.norm_eps })
end

-- A Linear at every pixel. Its weight keeps the shape that timm's files have.
local PixelLinear = nn.define("PixelLinear", {
  init = function(self, inputs, outputs)
    self.weight = blank.parameter(create.zeros(outputs, inputs))
    self.bias = blank.parameter(create.zeros(outputs))
  end,
  forward = function(self, x)
    return ops.conv2d(x, self.weight:unsqueeze(3):unsqueeze(4), self.bias)
  end,
})

-- Scales each channel by its norm, in proportion to the other channels'.
local GlobalResponseNorm = nn.define("GlobalResponseNorm", {
  init = function(self, channels)
    self.weight = blank.parameter(create.zeros(channels))
    self.bias = blank.parameter(create.zeros(channels))
  end,
  forward = function(self, x)
    local norms = x:norm({ 3, 4 }, KEEP)
    local gain = norms / (norms:mean(2, KEEP) + 1e-6) * self.weight:reshape(-1, 1, 1)
    return x * (1 + gain) + self.bias:reshape(-1, 1, 1)
  end,
})

local Block = nn.define("ConvNeXtBlock", {
  is_residual = parts.always,
  init = function(self, width, plan, drop_path)
    local size, inner = plan.kernel_sizes, width * EXPANSION
    local function linear(inputs, outputs)
      return drawn(plan.conv_mlp and nn.Conv2d(inputs, outputs, 1) or PixelLinear(inputs, outputs))
    end
    if plan.ls_init_value then
      self.gamma = blank.parameter(create.full({ width }, plan.ls_init_value))
    end
    self.conv_dw = drawn(nn.Conv2d(width, width, size, { pad = size // 2, groups = width }))
    self.norm = norm(width, plan)
    self.mlp = nn.Sequential():add(linear(width, inner), "fc1")
    self.mlp:add(parts.activation(plan.act_layer), "act")
    if plan.use_grn then self.mlp:add(GlobalResponseNorm(inner), "grn") end
    self.mlp:add(linear(inner, width), "fc2")
    self.drop_path = parts.drop_path(drop_path)
  end,
  forward = function(self, x)
    local y = self.mlp(self.norm(self.conv_dw(x)))
    if self.gamma then y = y * self.gamma:reshape(-1, 1, 1) end
    if self.drop_path then y = self.drop_path(y) end
    return y + x
  end,
})

---@param plan dnn.ConvNeXtPlan
---@return dnn.Module
local function stem(plan)
  local width, patch, halving = plan.dims[1], plan.patch_size, { stride = 2, pad = 1 }
  if plan.stem_type == "patch" then
    local conv = drawn(nn.Conv2d(plan.in_chans, width, patch, { stride = patch }))
    return parts.numbered { conv, norm(width, plan) }
  end
  local first = plan.stem_type == "overlap_tiered" and parts.multiple_of_8(width // 2) or width
  local layers = {
    drawn(nn.Conv2d(plan.in_chans, first, 3, halving)),
    drawn(nn.Conv2d(first, width, 3, halving)),
    norm(width, plan),
  }
  if plan.stem_type == "overlap_act" then
    table.insert(layers, 2, parts.activation(plan.act_layer))
  end
  return parts.numbered(layers)
end

---@param plan dnn.ConvNeXtPlan
---@return dnn.Module
local function head(plan)
  local layers, features, hidden = nn.Sequential(), plan.dims[#plan.depths], plan.head_hidden_size
  layers:add(parts.global_pool(plan), "global_pool")
  if not plan.head_norm_first then layers:add(norm(features, plan, plan.head_norm_eps), "norm") end
  layers:add(nn.Flatten(), "flatten")
  if hidden then
    local fc = drawn(nn.Linear(features, hidden))
    layers:add(nn.Sequential():add(fc, "fc"):add(nn.GELU(), "act"), "pre_logits")
  end
  local start = parts.normal(0.02 * plan.head_init_scale)
  return parts.add_classifier(layers, "fc", hidden or features, plan, start)
end

---@param plan dnn.ConvNeXtPlan
---@return dnn.Module
local function build(plan)
  local net, stages = nn.Sequential():add(stem(plan), "stem"), {}
  local next_rate = parts.drop_path_rates(plan, plan.depths)
  for number, depth in ipairs(plan.depths) do
    local stage, blocks, width, before =
      nn.Sequential(), {}, plan.dims[number], plan.dims[number - 1]
    if before then
      local conv = drawn(nn.Conv2d(before, width, 2, { stride = 2 }))
      stage:add(parts.numbered { norm(before, plan), conv }, "downsample")
    end
    for i = 1, depth do
      blocks[i] = Block(width, plan, next_rate())
    end
    stages[number] = stage:add(parts.numbered(blocks), "blocks")
  end
  net:add(parts.numbered(stages), "stages")
  if plan.head_norm_first then net:add(norm(plan.dims[#plan.depths], plan), "norm_pre") end
  return net:add(head(plan), "head")
end

---@param width integer of the first stage; each further one doubles it
---@param depths integer[]
---@return table
local function sized(width, depths)
  local dims = { width, width * 2, width * 4, width * 8 }
  return { depths = depths, dims = dims, conv_mlp = depths[1] == 2 }
end

local SIZES = {
  zepto = sized(32, { 2, 2, 4, 2 }),
  atto = sized(40, { 2, 2, 6, 2 }),
  femto = sized(48, { 2, 2, 6, 2 }),
  pico = sized(64, { 2, 2, 6, 2 }),
  nano = sized(80, { 2, 2, 8, 2 }),
  tiny = sized(96, { 3, 3, 9, 3 }),
  small = sized(96, { 3, 3, 27, 3 }),
  base = sized(128, { 3, 3, 27, 3 }),
  large = sized(192, { 3, 3, 27, 3 }),
  xlarge = sized(256, { 3, 3, 27, 3 }),
  huge = sized(352, { 3, 3, 27, 3 }),
  xxlarge = sized(384, { 3, 4, 30, 3 }),
}

local variants = {}

---@param names string
---@param extras table
local function add(names, extras)
  for _, name in ipairs(parts.names(names)) do
    variants[name] = options.merge(SIZES[name:match "_(%a+)"], extras)
  end
end

local V2 = { use_grn = true, ls_init_value = false }

add("convnext_{atto,femto,pico,nano,tiny,small,base,large,xlarge}", {})
local ZEPTO = { simple_norm = true, colours = "symmetric" }
add("convnext_zepto_rms", ZEPTO)
add("convnext_zepto_rms_ols", options.merge(ZEPTO, { stem_type = "overlap_act" }))
add("convnext_xxlarge", { norm_eps = 1e-5, img_size = 256, colours = "clip" })
add("convnext_large_mlp", { head_hidden_size = 1536, img_size = 320, colours = "clip" })
add("convnext_{atto,femto,pico}_ols", { stem_type = "overlap_tiered" })
add("convnext_nano_ols", { stem_type = "overlap" })
add("convnext_tiny_hnf", { head_norm_first = true, conv_mlp = true })
add("convnextv2_{atto,femto,pico,nano,tiny,small,base,large}", V2)
add("convnextv2_huge", options.merge(V2, { img_size = 384 }))

---@type dnn.Family
return {
  options = OPTIONS,
  variants = variants,
  build = build,
  stems = { "stem.0" },
  recipe = { layer_decay = 0.85, drop_path = 0.1 },
  head = "head.fc",
}
