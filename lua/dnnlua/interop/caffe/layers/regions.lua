-- The layers of region-based detectors, which pool a grid of bins from each region of a map.
-- A region is five numbers: its image in the batch, from 0, then its left, top, right and bottom.
local checks = require "dnnlua.tensor.checks"
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local rearrange = require "dnnlua.ops.rearrange"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

---@type table<string, dnn.caffe.LayerType>
local types = {}

---The bins of all regions along one axis. Each field is [regions, bins].
---@class dnn.caffe.Bins
---@field first dnn.Tensor the place of a bin's first pixel, from 0
---@field length dnn.Tensor which is 0 for a bin outside the map

---@param map dnn.Shape
---@param regions dnn.Shape
local function expect_regions(map, regions)
  if #map ~= 4 or shapes.count(regions, 2) ~= 5 then
    local problem = "its bottoms must be N x C x H x W and R x 5, not %s and %s"
    errors.raise(problem, log.shape(map), log.shape(regions))
  end
end

---@param layer dnn.proto.Message
---@param regions dnn.Tensor
---@param count integer of the batch's images
---@return dnn.Tensor images [regions, 1]
---@return dnn.Tensor corners [regions, 4]
local function split(layer, regions, count)
  regions = regions:detach():to("f32"):reshape(-1, 5)
  local images = regions:slice(2, 1, 1):trunc()
  local valid = images:isnan():where(0, images:clamp(0, count - 1))
  checks.reject(state.value(images), state.value(valid:ne(images)), function(image)
    local problem = '%s: layer "%s": a region is in image %s, but the batch has images 0 to %d'
    return problem:format(message.place(layer), layer.name, image, count - 1)
  end)
  return valid, regions:slice(2, 2, 5)
end

---C rounds a half away from 0.
---@param x dnn.Tensor
---@return dnn.Tensor
local function rounded(x) return (x + x:sign() / 2):trunc() end

---@param span dnn.Tensor [regions, 1]
---@param count integer of bins
---@return dnn.Tensor edges [regions, count + 1], from 0 to the span
local function divided(span, count)
  return create.range(0, count, 1, { device = span.device }):to "f32" * (span / count)
end

---@param edges dnn.Tensor between the bins; a bin has every pixel that it touches
---@param start dnn.Tensor|integer whole pixels to add
---@param size integer of the map
---@return dnn.caffe.Bins
local function bins_between(edges, start, size)
  local count = edges:size(2) - 1
  local first = (edges:slice(2, 1, count):floor() + start):clamp(0, size)
  local after = (edges:slice(2, 2, count + 1):ceil() + start):clamp(0, size)
  return { first = first:minimum(size - 1), length = after - first }
end

---Of two equal numbers, the first gets the whole gradient.
---@param a dnn.Tensor
---@param b dnn.Tensor
---@return dnn.Tensor
local function larger(a, b) return a:ge(b):where(a, b) end

---Follows the pixels along `dim` with the maxima of the runs of 2 that start at each, then those of
---the runs of 4, and so on. Two such runs cover any bin, so the work is the same for any regions.
---@param x dnn.Tensor
---@param dim integer
---@param bins dnn.caffe.Bins
---@return dnn.Tensor maxima
---@return dnn.Tensor[] places in them of each bin's two runs, from 0
local function runs_along(x, dim, bins)
  local size, run, levels = x:size(dim), 1, { x }
  local early, late, offset = bins.first, bins.first, 0
  while 2 * run <= size do
    local shorter = levels[#levels]
    local count = shorter:size(dim)
    levels[#levels + 1] =
      larger(shorter:slice(dim, 1, count - run), shorter:slice(dim, run + 1, count))
    run, offset = 2 * run, offset + count
    local fits = bins.length:ge(run)
    early = fits:where(bins.first + offset, early)
    late = fits:where(bins.first + bins.length + (offset - run), late)
  end
  return rearrange.cat(levels, dim), { early, late }
end

---@param x dnn.Tensor
---@param images dnn.Tensor
---@param rows dnn.caffe.Bins
---@param columns dnn.caffe.Bins
---@return dnn.Tensor maxima [regions, channels, rows, columns]
local function bin_maxima(x, images, rows, columns)
  local tall, downs = runs_along(x:permute(1, 3, 4, 2), 2, rows)
  local maxima, acrosses = runs_along(tall, 3, columns)
  local _, height, width, channels = table.unpack(maxima.shape)
  local pixels, best = maxima:reshape(-1, channels), nil
  for _, down in ipairs(downs) do
    for _, across in ipairs(acrosses) do
      local line = (images * height + down):to("i32"):unsqueeze(3)
      local places = line * width + across:to("i32"):unsqueeze(2) + 1
      local corner = pixels:index_select(1, places:flatten(), { checked = false })
      best = best and larger(best, corner) or corner
    end
  end
  local has_pixels = (rows.length:unsqueeze(3) * columns.length:unsqueeze(2)):gt(0):unsqueeze(4)
  return has_pixels
    :where(best:reshape(shapes.with(has_pixels.shape, 4, channels)), 0)
    :permute(1, 4, 2, 3)
end

-- Fast R-CNN's.
types.ROIPooling = {
  fields = {
    roi_pooling_param = {
      pooled_h = message.count(),
      pooled_w = message.count(),
      spatial_scale = 1,
    },
  },
  bottoms = 2,
  build = function(layer, map_shape, regions_shape)
    expect_regions(map_shape, regions_shape)
    local param = layer.roi_pooling_param
    local height, width = message.need(param, "pooled_h"), message.need(param, "pooled_w")
    return function(x, regions)
      local images, corners = split(layer, regions, #x)
      corners = rounded(corners * param.spatial_scale)
      local function bins(side, count, size)
        local start, last = corners:slice(2, side, side), corners:slice(2, side + 2, side + 2)
        return bins_between(divided((last - start + 1):maximum(1), count), start, size)
      end
      return bin_maxima(x, images, bins(2, height, x:size(3)), bins(1, width, x:size(4)))
    end
  end,
}

---@param bins dnn.caffe.Bins
---@param size integer of the axis
---@return dnn.Tensor shares [regions, bins, size] that each pixel has in a bin's mean
local function shares_of(bins, size)
  local length = bins.length:unsqueeze(3)
  local places = create.range(0, size - 1, 1, { device = length.device }) - bins.first:unsqueeze(3)
  return (places:ge(0) & places:lt(length)):where(1 / length:maximum(1), 0)
end

-- R-FCN's. Each bin is the mean of channels of its own.
types.PSROIPooling = {
  fields = {
    psroi_pooling_param = {
      spatial_scale = message.number(),
      output_dim = message.count(),
      group_size = message.count(),
    },
  },
  bottoms = 2,
  build = function(layer, map_shape, regions_shape)
    expect_regions(map_shape, regions_shape)
    local param = layer.psroi_pooling_param
    local outputs, count = message.need(param, "output_dim"), message.need(param, "group_size")
    local scale = message.need(param, "spatial_scale")
    if map_shape[2] ~= outputs * count * count then
      local problem = "its map needs output_dim x group_size x group_size channels, %d, and has %d"
      errors.raise(problem, outputs * count * count, map_shape[2])
    end
    return function(x, regions)
      local batch, _, height, width = table.unpack(x.shape)
      local images, corners = split(layer, regions, batch)
      corners = rounded(corners)
      local function bins(side, size)
        local start = corners:slice(2, side, side) * scale
        local span = (corners:slice(2, side + 2, side + 2) + 1) * scale - start
        return bins_between(divided(span:maximum(0.1), count) + start, 0, size)
      end
      -- The images lie below one another, so that one product averages the rows of all regions.
      local rows = bins(2, height)
      rows.first = rows.first + images * height
      local stacked = x:reshape(batch, outputs, count, count, height, width)
        :permute(3, 1, 5, 2, 4, 6)
      local lines = shares_of(rows, batch * height)
        :transpose(1, 2)
        :matmul(stacked:reshape(count, batch * height, -1))
      local across = shares_of(bins(1, width), width):unsqueeze(2)
      return (lines:reshape(count, -1, outputs, count, width) * across):sum(5):permute(2, 3, 1, 4)
    end
  end,
}

return types
