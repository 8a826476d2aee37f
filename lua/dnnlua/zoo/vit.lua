-- The Vision Transformers by name: ViT, DeiT, DINOv2, AIMv2, and CLIP's and SigLIP's image towers.
-- A name says the size, the patch, the registers and, at its end, the side of the images.
local options = require "dnnlua.util.options"
local parts = require "dnnlua.zoo.parts"
local transformer = require "dnnlua.zoo.vision_transformer"

-- Each is the features, the blocks, the heads, and the MLP's ratio unless that is 4.
-- stylua: ignore
local SIZES = {
  tiny = { 192, 12, 3 }, xsmall = { 256, 10, 4 }, wee = { 256, 14, 4, 5 },
  little = { 320, 14, 5, 5.6 }, small = { 384, 12, 6 }, medium = { 512, 12, 8 },
  mediumd = { 512, 20, 8 }, betwixt = { 640, 12, 10 }, base = { 768, 12, 12 },
  so150m = { 896, 18, 14, 2.572 }, so150m2 = { 832, 21, 13, 34 / 13 }, large = { 1024, 24, 16 },
  so400m = { 1152, 27, 16, 3.7362 }, huge = { 1280, 32, 16 }, giant = { 1408, 40, 16, 48 / 11 },
  giantopt = { 1536, 40, 16 }, gigantic = { 1664, 48, 16, 64 / 13 },
  ["1b"] = { 2048, 24, 16 }, ["3b"] = { 3072, 24, 24 },
}

local variants = {}

---@param names string
---@param ... table further settings
local function add(names, ...)
  for _, name in ipairs(parts.names(names)) do
    local own = {
      patch_size = tonumber(name:match "_patch(%d+)" or 16),
      reg_tokens = tonumber(name:match "_reg(%d)" or 0),
      img_size = tonumber(name:match "_(%d%d%d)" or 224),
    }
    own.embed_dim, own.depth, own.num_heads, own.mlp_ratio =
      table.unpack(SIZES[name:match "_(%w+)"])
    variants[name] = options.merge(own, ...)
  end
end

local SYMMETRIC = { colours = "symmetric" }
local SWIGLU =
  { embed_dim = 1536, num_heads = 24, mlp_ratio = 16 / 3, gating = "packed", act_layer = "silu" }
local PATCHES_ONLY, TANH = { no_embed_class = true }, { act_layer = "gelu_tanh" }
local MEAN = { class_token = false, global_pool = "avg" }
local GAP = options.merge(MEAN, { fc_norm = false })

add(
  "vit_{tiny,small,base,large}_patch16_{224,384} vit_{small,base,large}_patch32_{224,384}",
  SYMMETRIC
)
add("vit_base_patch8_224 vit_{large,huge,giant,gigantic}_patch14_224", SYMMETRIC)
add "vit_small_patch8_224"
add("vit_base_patch16_224_miil", { qkv_bias = false, colours = "unit" })
add("flexivit_{small,base,large}", SYMMETRIC, PATCHES_ONLY, { img_size = 240 })
add("eva_large_patch14_{196,336}", { global_pool = "avg", colours = "clip" })

add "deit_{tiny,small,base}_patch16_224 deit_base_patch16_384"
add(
  "deit_{tiny,small,base}_distilled_patch16_224 deit_base_distilled_patch16_384",
  { distilled = true }
)
local DEIT3 = { no_embed_class = true, init_values = 1e-6 }
add(
  "deit3_{small,base,large}_patch16_{224,384} deit3_medium_patch16_224 deit3_huge_patch14_224",
  DEIT3
)

local DINOV2 = { init_values = 1e-5, img_size = 518 }
add("vit_{small,base,large}_patch14_dinov2", DINOV2)
add("vit_{small,base,large}_patch14_reg4_dinov2", DINOV2, PATCHES_ONLY)
add("vit_giant_patch14_dinov2", DINOV2, SWIGLU)
add("vit_giant_patch14_reg4_dinov2", DINOV2, SWIGLU, PATCHES_ONLY)

local CLIP = { pre_norm = true, norm_eps = 1e-5, colours = "clip" }
add(
  [[vit_{xsmall,medium}_patch16_clip_224 vit_{medium,betwixt}_patch32_clip_224
  vit_base_patch16_clip_{224,384} vit_base_patch32_clip_{224,256,384,448}
  vit_huge_patch14_clip_{224,336,378} vit_large_patch14_clip_336 vit_giant_patch14_clip_224
  vit_gigantic_patch14_clip_{224,378}]],
  CLIP
)
add("vit_large_patch14_clip_224", CLIP, SYMMETRIC)
add("vit_base_patch16_plus_clip_240", CLIP, { embed_dim = 896, num_heads = 14 })
add(
  [[vit_base_patch{16,32}_clip_quickgelu_224 vit_large_patch14_clip_quickgelu_{224,336}
  vit_huge_patch14_clip_quickgelu_{224,378} vit_gigantic_patch14_clip_quickgelu_224]],
  CLIP,
  { act_layer = "quick_gelu" }
)

for word, pool in pairs { siglip = { class_token = false, global_pool = "map" }, siglip_gap = GAP } do
  local function add_siglip(names, ...) add(names:gsub("siglip", word), pool, SYMMETRIC, ...) end
  add_siglip [[vit_base_patch16_siglip_{224,256,384,512} vit_large_patch16_siglip_{256,384}
    vit_so400m_patch14_siglip_{224,378,384}]]
  add_siglip(
    [[vit_base_patch32_siglip_256 vit_large_patch16_siglip_512
    vit_so400m_patch16_siglip_{256,384,512} vit_giantopt_patch16_siglip_{256,384}]],
    TANH
  )
end
add("vit_so400m_patch14_siglip_gap_{448,896}", GAP, SYMMETRIC)

add("vit_huge_patch14_gap_224 vit_huge_patch16_gap_448 vit_giant_patch16_gap_224", GAP)
add(
  "vit_medium_patch16_gap_{240,256,384}",
  GAP,
  SYMMETRIC,
  { qkv_bias = false, init_values = 1e-6 }
)
add("vit_so150m_patch16_reg4_gap_{256,384}", GAP, SYMMETRIC)
add(
  "vit_so150m2_patch16_reg1_gap_{256,384,448}",
  MEAN,
  SYMMETRIC,
  { qkv_bias = false, init_values = 1e-5 }
)
add(
  [[vit_{wee,little,medium,betwixt}_patch16_reg1_gap_256 vit_{little,medium}_patch16_reg4_gap_256
  vit_{mediumd,betwixt}_patch16_reg4_gap_{256,384}]],
  MEAN,
  SYMMETRIC,
  PATCHES_ONLY,
  { init_values = 1e-5 }
)

-- stylua: ignore
local AIMV2 = options.merge(GAP, {
  qkv_bias = false, proj_bias = false, gating = "split", act_layer = "silu", rms = true,
  embed_norm = true, norm_eps = 1e-5, colours = "clip",
})
add("aimv2_large_patch14_{224,336,448}", AIMV2, { num_heads = 8, mlp_ratio = 2.75 })
add("aimv2_1b_patch14_{224,336,448}", AIMV2, { mlp_ratio = 2.75 })
add("aimv2_3b_patch14_{224,336,448}", AIMV2, { mlp_ratio = 8 / 3 })
add(
  "aimv2_huge_patch14_{224,336,448}",
  AIMV2,
  { embed_dim = 1536, depth = 24, num_heads = 12, mlp_ratio = 8 / 3 }
)

---@type dnn.Family
return {
  options = transformer.OPTIONS,
  variants = variants,
  build = transformer.build,
  stems = { "patch_embed.proj" },
  recipe = transformer.RECIPE,
  head = "head",
}
