-- The forks' layers that make images larger or smaller.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local geometry = require "dnnlua.interop.caffe.layers.geometry"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local ops = require "dnnlua.ops"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"

local count, integer = message.count, message.integer

---@type table<string, dnn.caffe.LayerType>
local types = {}

---@param param dnn.proto.Message
---@param size integer after cropping
---@param wanted? integer
---@return integer
local function interpolated_size(param, size, wanted)
  if not (param.shrink_factor or param.zoom_factor) then
    if wanted then return wanted end
    message.reject(param, nil, "give a zoom_factor, a shrink_factor, or height and width")
  end
  return (size - 1) // (param.shrink_factor or 1) * (param.zoom_factor or 1) + 1
end

-- DeepLab's bilinear resize keeps the corner pixels in place. A second bottom gives the size.
types.Interp = {
  fields = {
    interp_param = {
      height = count(),
      width = count(),
      zoom_factor = count(),
      shrink_factor = count(),
      pad_beg = integer(0),
      pad_end = integer(0),
    },
  },
  bottoms = { 1, 2 },
  build = function(layer)
    local param = layer.interp_param
    if param.pad_beg > 0 or param.pad_end > 0 then
      message.reject(param, "pad_beg", "pad_beg and pad_end can only crop, so they are 0 or less")
    end
    return function(x, like)
      local size = {}
      for axis, name in ipairs { "height", "width" } do
        local dim = axis + 2
        if param.pad_beg + param.pad_end < 0 then
          x = x:slice(dim, 1 - param.pad_beg, x:size(dim) + param.pad_end)
        end
        size[axis] = like and like:size(dim) or interpolated_size(param, x:size(dim), param[name])
      end
      return ops.upsample(x, { size = size, mode = "bilinear", align_corners = true })
    end
  end,
}

---The side of windows that tile their image, if those of a Pooling layer do.
---@param pooling? dnn.proto.Message
---@return integer[]?
local function tile_of(pooling)
  if not pooling or pooling.global_pooling or geometry.pair(pooling, "pad", "pad", 0) ~= 0 then
    return nil
  end
  local size = options.pair(geometry.pair(pooling, "kernel_size", "kernel"))
  return shapes.equal(size, options.pair(geometry.pair(pooling, "stride", "stride", 1))) and size
    or nil
end

---Each place looks at its own window, which is much faster than to scatter. But that is right only
---if the places are counted in rows as wide as the result's.
---@param x dnn.Tensor
---@param mask dnn.Tensor
---@param size integer[]
---@param tile integer[]
---@return dnn.Tensor
local function unpool_tiles(x, mask, size, tile)
  local function spread(small)
    local large = ops.upsample(small, { scale = tile })
    for axis, side in ipairs(size) do
      large =
        large:pad(axis + 2, 0, math.max(side - large:size(axis + 2), 0)):slice(axis + 2, 1, side)
    end
    return large
  end
  local places = create.range(0, size[1] * size[2] - 1, 1, { device = x.device })
  return spread(mask):eq(places:reshape(1, 1, size[1], size[2])):where(spread(x), 0)
end

---Where windows overlap, the last to name a place wins it, and all of them get its gradient.
---@param x dnn.Tensor
---@param mask dnn.Tensor
---@param size integer[]
---@return dnn.Tensor
local function unpool(x, mask, size)
  local values, places = x:flatten(3), (mask:flatten(3) + 1):to "i32"
  local zeros = create.zeros(
    { #x, x:size(2), size[1] * size[2] },
    { dtype = x.dtype, device = x.device }
  )
  local slope = zeros:scatter_add(3, places, values - values:detach())
  return (zeros:scatter(3, places, values:detach()) + slope):reshape(
    #x,
    x:size(2),
    size[1],
    size[2]
  )
end

-- With a Pooling layer's mask it is SegNet's, which puts each maximum back where it was. Without
-- one, it repeats pixels, as in the forks that run YOLO.
types.Upsample = {
  fields = {
    upsample_param = {
      scale = count(2),
      scale_h = count(),
      scale_w = count(),
      pad_out_h = false,
      pad_out_w = false,
      upsample_h = count(),
      upsample_w = count(),
    },
  },
  bottoms = { 1, 2 },
  build = function(layer, shape, mask_shape)
    local param, tile = layer.upsample_param, tile_of(layer.pooling)
    local scale = { param.scale_h or param.scale, param.scale_w or param.scale }
    if not mask_shape then
      return function(x) return ops.upsample(x, { scale = scale }) end
    elseif #shape ~= 4 or not shapes.equal(shape, mask_shape) then
      errors.raise("its mask is %s, but its images are %s", log.shape(mask_shape), log.shape(shape))
    end
    return function(x, mask)
      local size = {
        param.upsample_h or x:size(3) * scale[1] - (param.pad_out_h and 1 or 0),
        param.upsample_w or x:size(4) * scale[2] - (param.pad_out_w and 1 or 0),
      }
      local plane = layer.pooling and layer.pooling.plane
      local is_as_built = x:size(3) == shape[3] and x:size(4) == shape[4]
      if tile and is_as_built and plane[1] <= size[1] and plane[2] == size[2] then
        return unpool_tiles(x, mask:detach(), size, tile)
      end
      return unpool(x, mask:detach(), size)
    end
  end,
}

return types
