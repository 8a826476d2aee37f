-- Cuts, scales and turns a batch of images, for augmentation. No gradient flows through it.
local define = require "dnnlua.ops.define"
local primitive = require "dnnlua.ops.primitive"

---@class dnn.Resampling
---@field fill number for what lies outside an image
---@field is_shared? boolean `x` is one image [1, C, H, W], which every view reads

---`views` has a row for each image of the f32 result; see core/tensor/resample.h.
---@type fun(x: dnn.Tensor, views: dnn.Tensor, shape: dnn.Shape, how: dnn.Resampling): dnn.Tensor
return define("resample", { "tensor", "tensor" }, function(pixels, views, shape, settings)
  local step = { kind = "resample", fill = settings.fill, is_shared = settings.is_shared }
  local images = { shape = { views.shape[1], table.unpack(shape) }, dtype = "f32" }
  return (primitive.call(step, { pixels, views }, { images }))
end)
