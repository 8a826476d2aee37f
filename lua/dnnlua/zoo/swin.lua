-- The Swin Transformer (Liu et al., 2021). Structure, names and initialisation are timm's, but
-- blocks pass images [N, C, H, W] to one another, as the zoo's other nets do.
local blank = require "dnnlua.nn.blank"
local create = require "dnnlua.ops.create"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local options = require "dnnlua.util.options"
local parts = require "dnnlua.zoo.parts"
local transformer = require "dnnlua.zoo.vision_transformer"

local OPTIONS = {
  patch_size = { "count", 4 },
  embed_dim = { "count", 96 },
  depths = { "table" },
  num_heads = { "table" },
  window_size = { "count", 7 },
  mlp_ratio = { "positive", 4 },
  qkv_bias = { "boolean", true },
  drop_path_rate = { "fraction", 0.1 },
  proj_drop_rate = { { 0 }, 0 },
  act_layer = { { "gelu" }, "gelu" },
  strict_img_size = { "boolean" }, -- never so
}

local Block = { is_residual = parts.always }

function Block:init(features, heads, window, shifts, plan, drop_path)
  local offsets = (2 * window[1] - 1) * (2 * window[2] - 1)
  self.window, self.shifts, self.pads_first = window, shifts, plan.pads_first
  self.norm1 = nn.LayerNorm(features, { eps = plan.norm_eps })
  self.attn = nn.MultiHeadAttention(features, heads, { qkv_bias = plan.qkv_bias })
  parts.drawn(self.attn.qkv)
  parts.drawn(self.attn.proj)
  self.attn.relative_position_bias_table = blank.parameter(create.zeros(offsets, heads))
  self.attn.relative_position_bias_table:normal_(0, 0.02)
  self.norm2 = nn.LayerNorm(features, { eps = plan.norm_eps })
  self.mlp = transformer.MLP(features, plan)
  self.drop_path = parts.drop_path(drop_path)
end

function Block:forward(images)
  local windows = {
    grid = { images:size(3), images:size(4) },
    size = self.window,
    shift = self.shifts,
    pads_first = self.pads_first,
  }
  local bias = ops.window_bias(self.attn.relative_position_bias_table, windows)
  local function dropped(y) return self.drop_path and self.drop_path(y) or y end
  local x = parts.as_tokens(images)
  local attended = self.attn(ops.to_windows(self.norm1(x), windows), { bias = bias })
  x = x + dropped(ops.from_windows(attended, windows))
  return parts.as_images(x + dropped(self.mlp(self.norm2(x))), images)
end

local SwinBlock = nn.define("SwinBlock", Block)

-- Joins each 2x2 of tokens into one of twice the features.
local PatchMerging = nn.define("PatchMerging", {
  init = function(self, features, plan)
    self.norm = nn.LayerNorm(4 * features, { eps = plan.norm_eps })
    self.reduction = parts.drawn(nn.Linear(4 * features, 2 * features, { bias = false }))
  end,
  forward = function(self, x)
    x = x:pad(3, 0, x:size(3) % 2):pad(4, 0, x:size(4) % 2)
    local batch, rows, columns = #x, x:size(3) // 2, x:size(4) // 2
    local cells = x:reshape(batch, -1, rows, 2, columns, 2):permute(1, 3, 5, 6, 4, 2)
    local tokens = self.reduction(self.norm(cells:reshape(batch, rows * columns, -1)))
    return tokens:transpose(2, 3):reshape(batch, -1, rows, columns)
  end,
})

---@param plan dnn.Plan
---@return dnn.Module
local function build(plan)
  local features, patch, size = plan.embed_dim, plan.patch_size, options.pair(plan.img_size)
  local function image_norm() return nn.LayerNorm(features, { dims = 2, eps = plan.norm_eps }) end
  local projection = nn.Conv2d(plan.in_chans, features, patch, { stride = patch })
  local embedding = nn.Sequential():add(projection, "proj"):add(image_norm(), "norm")
  local stages, grid = {}, { size[1] // patch, size[2] // patch }
  local next_rate = parts.drop_path_rates(plan, plan.depths)
  for number, depth in ipairs(plan.depths) do
    local stage, blocks = nn.Sequential(), {}
    if number > 1 then
      stage:add(PatchMerging(features, plan), "downsample")
      features, grid = 2 * features, { (grid[1] + 1) // 2, (grid[2] + 1) // 2 }
    end
    local side = plan.windows and plan.windows[number] or plan.window_size
    local window = { math.min(side, grid[1]), math.min(side, grid[2]) }
    for i = 1, depth do
      blocks[i] = SwinBlock(features, plan.num_heads[number], window, i % 2 == 0, plan, next_rate())
    end
    stages[number] = stage:add(parts.numbered(blocks), "blocks")
  end
  local net = nn.Sequential():add(embedding, "patch_embed"):add(parts.numbered(stages), "layers")
  local head = parts.add_head(nn.Sequential(), "fc", features, plan, parts.normal(0.02))
  return net:add(image_norm(), "norm"):add(head, "head")
end

---@param features integer
---@param depth integer of the third stage
---@param extras? table
---@return table
local function sized(features, depth, extras)
  local heads = { features // 32, features // 16, features // 8, features // 4 }
  return options.merge(
    { embed_dim = features, depths = { 2, 2, depth, 2 }, num_heads = heads },
    extras
  )
end

local LARGE_IMAGES = { window_size = 12, img_size = 384 }

---@type dnn.Family
return {
  options = OPTIONS,
  variants = {
    swin_tiny_patch4_window7_224 = sized(96, 6),
    swin_small_patch4_window7_224 = sized(96, 18),
    swin_base_patch4_window7_224 = sized(128, 18),
    swin_large_patch4_window7_224 = sized(192, 18),
    swin_base_patch4_window12_384 = sized(128, 18, LARGE_IMAGES),
    swin_large_patch4_window12_384 = sized(192, 18, LARGE_IMAGES),
    swin_s3_tiny_224 = sized(96, 6, { windows = { 7, 7, 14, 7 } }),
    swin_s3_small_224 = sized(96, 18, { windows = { 14, 14, 14, 7 } }),
    swin_s3_base_224 = sized(96, 30, { windows = { 7, 7, 14, 7 } }),
  },
  build = build,
  stems = { "patch_embed.proj" },
  recipe = transformer.RECIPE,
  head = "head.fc",
}
