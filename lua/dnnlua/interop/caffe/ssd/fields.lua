-- The blocks that the SSD fork adds to transform_param.
local message = require "dnnlua.util.protobuf.message"
local schema = require "dnnlua.interop.caffe.schema"

local enum, list, whole = schema.enum, message.list, message.whole

local fields = {}

fields.RESIZE = {
  prob = 1, -- the fork does not read it
  resize_mode = enum("WARP", { "WARP", "FIT_SMALL_SIZE", "FIT_LARGE_SIZE_AND_PAD" }, 1),
  height = whole(0),
  width = whole(0),
  height_scale = whole(0),
  width_scale = whole(0),
  pad_mode = enum("CONSTANT", { "CONSTANT", "MIRRORED", "REPEAT_NEAREST" }, 1),
  pad_value = list(message.number()),
  interp_mode = list(enum(nil, { "LINEAR", "AREA", "NEAREST", "CUBIC", "LANCZOS4" }, 1)),
}

fields.TRANSFORM = {
  resize_param = fields.RESIZE,
  expand_param = { prob = 1, max_expand_ratio = 1 },
  emit_constraint = { emit_type = enum("CENTER", { "CENTER", "MIN_OVERLAP" }), emit_overlap = 0 },
  distort_param = {
    brightness_prob = 0,
    brightness_delta = 0,
    contrast_prob = 0,
    contrast_lower = 0,
    contrast_upper = 0,
    hue_prob = 0,
    hue_delta = 0,
    saturation_prob = 0,
    saturation_lower = 0,
    saturation_upper = 0,
    random_order_prob = 0,
  },
  noise_param = message.refused "delete it",
}

return fields
