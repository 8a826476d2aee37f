-- The Swin Transformer (Liu et al., 2021). Structure, names and initialisation are timm's, but
-- blocks pass images [N, C, H, W] to one another, as the zoo's other nets do.
local blank = require "dnnlua.nn.blank"
local create = require "dnnlua.ops.create"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local parts = require "dnnlua.zoo.parts"
local rearrange = require "dnnlua.ops.rearrange"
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

-- What is added to the score of a key that a shift has brought round from the other edge.
local FAR = -100.0

---The tokens of a grid in windows, which may start some tokens in.
---@class dnn.Windows Each is { rows, columns }.
---@field grid integer[]
---@field size integer[]
---@field shift integer[]
---@field count integer[]
---@field pads_first? boolean and then shifts, as all but timm do where the windows overhang

---@param x dnn.Tensor [N, rows, 1, columns, features]
---@param dim 2|4
---@param count integer of entries that go from the start to the end
---@return dnn.Tensor
local function rolled(x, dim, count)
  if count == 0 then return x end
  return rearrange.cat({ x:slice(dim, count + 1), x:slice(dim, 1, count) }, dim)
end

---@param x dnn.Tensor [N, tokens, features]
---@param windows dnn.Windows
---@return dnn.Tensor windows [N * windows, tokens of one, features]
local function partition(x, windows)
  local grid, size, count, features = windows.grid, windows.size, windows.count, x:size(3)
  x = x:reshape(-1, grid[1], 1, grid[2], features) -- five dimensions are not laid out as an image
  for axis = 1, 2 do
    local lack = count[axis] * size[axis] - grid[axis]
    if not windows.pads_first then x = rolled(x, 2 * axis, windows.shift[axis]) end
    if lack > 0 then x = x:pad(2 * axis, 0, lack) end
    if windows.pads_first then x = rolled(x, 2 * axis, windows.shift[axis]) end
  end
  x = x:reshape(-1, size[1], count[2], size[2], features):transpose(2, 3)
  return x:reshape(-1, size[1] * size[2], features)
end

---Undoes `partition`.
---@param x dnn.Tensor
---@param windows dnn.Windows
---@return dnn.Tensor
local function unite(x, windows)
  local grid, size, count, features = windows.grid, windows.size, windows.count, x:size(3)
  x = x:reshape(-1, count[2], size[1], size[2], features):transpose(2, 3)
  x = x:reshape(-1, count[1] * size[1], 1, count[2] * size[2], features)
  for axis = 1, 2 do
    local padded, shift = count[axis] * size[axis], windows.shift[axis]
    if windows.pads_first then x = rolled(x, 2 * axis, -shift % padded) end
    if padded > grid[axis] then x = x:slice(2 * axis, 1, grid[axis]) end
    if not windows.pads_first then x = rolled(x, 2 * axis, -shift % grid[axis]) end
  end
  return x:reshape(-1, grid[1] * grid[2], features)
end

---A shift takes several passes over the tokens. So where no window overhangs, their numbers are
---moved instead, and the tokens are then picked in that order in one pass.
---@param move fun(x: dnn.Tensor, windows: dnn.Windows): dnn.Tensor `partition` or `unite`
---@param x dnn.Tensor
---@param windows dnn.Windows
---@return dnn.Tensor
local function moved(move, x, windows)
  local tokens, size, count = windows.grid[1] * windows.grid[2], windows.size, windows.count
  local overhangs = count[1] * size[1] * count[2] * size[2] > tokens
  if overhangs or windows.shift[1] + windows.shift[2] == 0 then return move(x, windows) end
  local numbers = create.range(1, tokens, { dtype = "i32", device = x.device })
  local order, features = move(numbers:reshape(-1, x:size(2), 1), windows), x:size(3)
  local picked = x:reshape(-1, tokens, features)
    :index_select(2, order:flatten(), { checked = false })
  return picked:reshape(-1, order:size(2), features)
end

---@param rows dnn.Tensor a number for each row
---@param columns dnn.Tensor and for each column
---@return dnn.Tensor sums for each token
local function on_grid(rows, columns) return (rows:unsqueeze(2) + columns):flatten() end

---@param windows dnn.Windows
---@param device dnn.Device
---@return dnn.Tensor bias [windows, 1, tokens, tokens] that keeps the edges of a shifted grid apart
local function edge_bias(windows, device)
  local sides, whole = {}, options.merge(windows, { grid = {}, shift = { 0, 0 } })
  for axis = 1, 2 do
    whole.grid[axis] = windows.count[axis] * windows.size[axis]
    local places = create.range(1, whole.grid[axis], { device = device })
    sides[axis] = places:gt(whole.grid[axis] - windows.shift[axis]):where(1.0 * axis, 0.0)
  end
  local regions = partition(on_grid(sides[1], sides[2]):reshape(1, -1, 1), whole)
  return regions:eq(regions:transpose()):where(0.0, FAR):unsqueeze(2)
end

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

---@param size integer[] of a window, which may be smaller than the block's own
---@return dnn.Tensor bias [heads, tokens, tokens] for where each key lies from each query
function Block:position_bias(size)
  local learned, span = self.attn.relative_position_bias_table, 2 * self.window[2] - 1
  local whole = { dtype = "i32", device = learned.device }
  local places = on_grid(create.range(1, size[1], whole) * span, create.range(1, size[2], whole))
  local offsets = places:unsqueeze(2) - places + ((self.window[1] - 1) * span + self.window[2])
  local bias = learned:index_select(1, offsets:flatten(), { checked = false })
  return bias:transpose():reshape(-1, size[1] * size[2], size[1] * size[2])
end

function Block:forward(images)
  local windows = { grid = { images:size(3), images:size(4) }, size = {}, shift = {}, count = {} }
  windows.pads_first = self.pads_first
  for axis, length in ipairs(windows.grid) do
    local size = math.min(length, self.window[axis])
    windows.size[axis], windows.count[axis] = size, (length + size - 1) // size
    windows.shift[axis] = self.shifts and length > size and size // 2 or 0
  end
  local bias = self:position_bias(windows.size)
  if windows.shift[1] + windows.shift[2] > 0 then
    bias = bias + edge_bias(windows, images.device)
  end
  local function dropped(y) return self.drop_path and self.drop_path(y) or y end
  local x = parts.as_tokens(images)
  local attended = self.attn(moved(partition, self.norm1(x), windows), { bias = bias })
  x = x + dropped(moved(unite, attended, windows))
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
    for dim = 3, 4 do
      if x:size(dim) % 2 == 1 then x = x:pad(dim, 0, 1) end
    end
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
