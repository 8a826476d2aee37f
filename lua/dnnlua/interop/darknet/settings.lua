-- The [net] section: the input's size, the solver and the augmentation.
local sections = require "dnnlua.interop.darknet.sections"

local POLICIES = { "constant", "steps", "step", "poly", "exp", "sigmoid", "sgdr", "random" }
local LARGEST_SIDE = 1 << 15 -- that an image can be resized to

---@type dnn.darknet.Schema
local SCHEMA = {
  keys = {
    width = { "count", required = true },
    height = { "count", required = true },
    channels = { "count", required = true },
    letter_box = { "boolean", false },

    batch = { "count", 1 },
    subdivisions = { "count", 1 },
    max_batches = { "whole", 0 },
    momentum = { "fraction", 0.9 },
    decay = { "amount", 0.0001 },
    adam = { "boolean", false },
    B1 = { "fraction", 0.9 },
    B2 = { "fraction", 0.999 },
    eps = { "amount", 0.000001 },
    ema_alpha = { "fraction", 0 },
    dynamic_minibatch = { "boolean", false },

    learning_rate = { "amount", 0.001 },
    policy = { POLICIES, "constant", otherwise = "constant" },
    burn_in = { "whole", 0 },
    power = { "number", 4 },
    steps = { "number", is_list = true }, -- scripts write 0.8 * max_batches as it comes
    scales = { "amount", is_list = true },
    step = { "count", 1 },
    scale = { "amount", 1 },
    gamma = { "number", 1 },
    learning_rate_min = { "amount", 0.00001 },
    sgdr_cycle = { "count" },
    sgdr_mult = { "count", 2 },

    flip = { "boolean", true },
    hue = { "number", 0 },
    saturation = sections.COLOUR_FACTOR,
    exposure = sections.COLOUR_FACTOR,
    mosaic = { "boolean", false },
    cutmix = { "boolean", false },
    mixup = { "whole", 0 },
    blur = { "whole", 0 },
    gaussian_noise = { "whole", 0 },
    adversarial_lr = { "number", 0 },
    resize_step = { "count", 32 },
    angle = { "number", 0 },
    aspect = { "positive", 1 },
    min_crop = { "count" },
    max_crop = { "count" },
    label_smooth_eps = { "fraction", 0 },
  },
  ignored = [[inputs loss_scale use_cuda_graph optimized_memory workspace_size_limit_MB try_fix_nan
    max_chart_loss show_receptive_field mosaic_bound augment_speed seq_scales
    sequential_subdivisions contrastive_jit_flip contrastive_color attention]],
  fixed = { time_steps = 1 },
  -- stylua: ignore
  fixed_in_training = {
    track = 0, contrastive = 0, unsupervised = 0, weights_reject_freq = 0, equidistant_point = 0,
    badlabels_rejection_percentage = 0, num_sigmas_reject_badlabels = 0,
  },
}

---@class dnn.darknet.Settings: { [string]: any } The values of SCHEMA's keys.
---@field section dnn.darknet.Section

---@param section dnn.darknet.Section
---@return dnn.darknet.Settings
return function(section)
  local settings = section:read(SCHEMA)
  for _, side in ipairs { "width", "height" } do
    if settings[side] > LARGEST_SIDE then
      section:reject(side, "%s=%d is over the limit of %d", side, settings[side], LARGEST_SIDE)
    end
  end
  -- Darknet draws from minus to plus these, and a hue of 1 is the whole circle.
  settings.hue, settings.angle = math.min(math.abs(settings.hue), 1), math.abs(settings.angle)
  settings.section = section
  return settings
end
