-- The layers of Darknet that dnn.nn does not have. They are made of public ops alone.
local blank = require "dnnlua.nn.blank"
local create = require "dnnlua.ops.create"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local options = require "dnnlua.util.options"
local rearrange = require "dnnlua.ops.rearrange"
local shapes = require "dnnlua.graph.shape"

local modules = {}

-- Any number wins against it, and unlike infinity it can be stored in JSON.
local LOWEST = -3e38

---`padding` is the total of both sides. What is odd about it goes after the image.
---@type fun(size: integer, stride: integer[], padding: integer): dnn.Module
modules.MaxPool = nn.define("MaxPool", {
  init = function(self, size, stride, padding)
    self.size, self.stride, self.padding = size, stride, padding
  end,
  forward = function(self, x)
    local size, padding, pad = self.size, self.padding, {}
    for axis = 1, 2 do
      local length, stride, before = x:size(axis + 2), self.stride[axis], padding // 2
      local is_even = (length + padding - size) // stride == (length + 2 * before - size) // stride
      pad[axis] = is_even and before < size and before or 0
      if not is_even or before >= size then
        x = x:pad(axis + 2, before, padding - before, LOWEST)
      end
    end
    return ops.max_pool2d(x, size, { stride = self.stride, pad = pad })
  end,
  describe = function(self) return ("%d, stride = %d"):format(self.size, self.stride[2]) end,
})

---The mean of the part of each window that lies in the image. It pads as MaxPool does.
---@type fun(size: integer, stride: integer[], padding: integer): dnn.Module
modules.LocalAvgPool = nn.define("LocalAvgPool", {
  init = function(self, size, stride, padding)
    self.size, self.stride, self.padding = size, stride, padding
  end,
  forward = function(self, x)
    local before, after = self.padding // 2, self.padding - self.padding // 2
    local function pooled(images)
      local padded = images:pad(3, before, after):pad(4, before, after)
      return ops.avg_pool2d(padded, self.size, { stride = self.stride })
    end
    return pooled(x) / pooled(x:slice(2, 1, 1):detach() * 0 + 1)
  end,
})

---Antialiasing: a binomial filter of 2 or 3 taps, which takes the stride of the layer before it.
---@type fun(taps: integer, stride: integer[]): dnn.Module
modules.BlurPool = nn.define("BlurPool", {
  init = function(self, taps, stride)
    self.taps, self.stride = taps, stride
  end,
  forward = function(self, x)
    if self.taps == 3 then x = ops.avg_pool2d(x, 2, { stride = 1, pad = 1 }) end
    return ops.avg_pool2d(x, 2, { stride = self.stride })
  end,
})

---The largest of every so-manyth channel.
---@type fun(channels: integer): dnn.Module
modules.ChannelMax = nn.define("ChannelMax", {
  init = function(self, channels) self.channels = channels end,
  forward = function(self, x)
    return x:reshape(-1, x:size(2) // self.channels, self.channels, x:size(3), x:size(4)):max(2)
  end,
})

---Moves blocks of pixels into channels, or back. If it is scrambled, it takes an image's numbers
---for those of one with fewer channels and longer sides.
---@type fun(stride: integer, is_reverse: boolean, is_scrambled: boolean): dnn.Module
modules.Reorg = nn.define("Reorg", {
  init = function(self, stride, is_reverse, is_scrambled)
    self.stride, self.is_reverse, self.is_scrambled = stride, is_reverse, is_scrambled
  end,
  forward = function(self, x)
    local stride, block = self.stride, self.stride * self.stride
    local _, channels, height, width = table.unpack(x.shape)
    local seen = { channels, height, width }
    if self.is_scrambled then seen = { channels // block, height * stride, width * stride } end
    if self.is_reverse then
      x = x:reshape(-1, stride, stride, seen[1] // block, seen[2], seen[3])
        :permute(1, 4, 5, 2, 6, 3)
      return x:reshape(-1, channels // block, height * stride, width * stride)
    end
    x = x:reshape(-1, seen[1], seen[2] // stride, stride, seen[3] // stride, stride)
    return x:permute(1, 4, 6, 2, 3, 5)
      :reshape(-1, channels * block, height // stride, width // stride)
  end,
})

---1 above 0, and else -1.
---@param x dnn.Tensor
---@return dnn.Tensor
local function signs(x) return 2 * x:detach():gt(0):to(x.dtype) - 1 end

---An XNOR convolution. It sees only the signs of its input and weights, and scales each filter by
---its mean magnitude. Gradients pass straight through, but only to inputs between -1 and 1.
---@type fun(plain: dnn.Module): dnn.Module
modules.BinaryConv = nn.define("BinaryConv", {
  init = function(self, plain)
    self.weight, self.bias, self.options = plain.weight, plain.bias, plain.options
    self.outputs = plain.outputs
  end,
  forward = function(self, x)
    local weight, clipped = self.weight, x:clamp(-1, 1)
    local binary = signs(weight) * weight:detach():abs():mean({ 2, 3, 4 }, { keep_dims = true })
    if not self.training then -- Darknet then packs the signs into bits, and its padding reads as -1
      local pad = self.options.pad
      local padded = signs(x:pad(3, pad, pad):pad(4, pad, pad))
      return ops.conv2d(padded, binary, self.bias, options.merge(self.options, { pad = 0 }))
    end
    x, weight = signs(x) + (clipped - clipped:detach()), binary + (weight - weight:detach())
    return ops.conv2d(x, weight, self.bias, self.options)
  end,
})

---Joins one of `groups` equal parts of each input's channels. `group` counts from 0.
---@type fun(groups: integer, group: integer): dnn.Module
modules.Route = nn.define("Route", {
  init = function(self, groups, group)
    self.groups, self.group = groups, group
  end,
  forward = function(self, ...)
    local parts = { ... }
    if self.groups > 1 then
      for i, part in ipairs(parts) do
        local channels = part:size(2) // self.groups
        parts[i] = part:slice(2, self.group * channels + 1, (self.group + 1) * channels)
      end
    end
    return parts[2] and rearrange.cat(parts, 2) or parts[1]
  end,
})

---Cuts or zero-pads the end of a dimension.
---@param x dnn.Tensor
---@param dim integer
---@param size integer
---@return dnn.Tensor
local function fit(x, dim, size)
  local lack = size - x:size(dim)
  if lack > 0 then return x:pad(dim, 0, lack) end
  return lack < 0 and x:slice(dim, 1, size) or x
end

---Brings an image's side to `size`: it takes every so many pixels, or puts zeros between them.
---@param x dnn.Tensor
---@param dim integer
---@param size integer
---@return dnn.Tensor
local function respace(x, dim, size)
  local own = x:size(dim)
  if own >= 2 * size then
    x = x:slice(dim, 1, own, own // size)
  elseif size >= 2 * own then
    local shape = shapes.with(shapes.with(x.shape, dim, size // own * own), 1, -1)
    x = fit(x:unsqueeze(dim + 1), dim + 1, size // own):reshape(shape)
  end
  return fit(x, dim, size)
end

---@param x dnn.Tensor
---@param like dnn.Tensor
---@return dnn.Tensor x in the channels and pixels that it shares with `like`
local function matched(x, like)
  return respace(respace(fit(x, 2, like:size(2)), 3, like:size(3)), 4, like:size(4))
end

---Adds the others to the first input.
---@type fun(): dnn.Module
modules.Add = nn.define("Add", {
  forward = function(_, sum, ...)
    for _, x in ipairs { ... } do
      sum = sum + matched(x, sum)
    end
    return sum
  end,
})

-- Darknet adds this to the sum that it divides a shortcut's weights by.
local SHARES_EPSILON = 1e-4

---Adds its inputs with learnt weights: one for each, or one for each of its channels.
---@type fun(inputs: integer, channels: integer, normalization: string): dnn.Module
modules.WeightedAdd = nn.define("WeightedAdd", {
  init = function(self, inputs, channels, normalization)
    self.weight = blank.parameter(create.zeros(inputs, channels, 1, 1)):fill_(1)
    self.normalization = normalization
  end,
  forward = function(self, first, ...)
    local weights, keep = self.weight, { keep_dims = true }
    if self.normalization ~= "none" then
      local is_softmax = self.normalization == "softmax"
      weights = is_softmax and (weights - weights:max(1, keep)):exp() or weights:relu()
      weights = weights / (weights:sum(1, keep) + SHARES_EPSILON)
    end
    local sum = first * weights:slice(1, 1, 1)
    for i, x in ipairs { ... } do
      sum = sum + matched(x, first) * weights:slice(1, i + 1, i + 1)
    end
    return sum
  end,
})

---@type fun(): dnn.Module
modules.Multiply = nn.define("Multiply", { forward = function(_, gate, x) return x * gate end })

---@alias dnn.darknet.CropColours { saturation: number, exposure: number, shift: number }

---@param x dnn.Tensor
---@param colours dnn.darknet.CropColours
---@return dnn.Tensor x with another saturation and exposure for each image
local function recolour(x, colours)
  local function factor(most)
    local unit = 2 * create.rand(#x, 1, 1, 1, { device = x.device }) - 1
    return (1 + (most - 1) * unit:abs()):pow(unit:sign())
  end
  if colours.saturation ~= 1 then
    local value = x:max(2, { keep_dims = true })
    x = value - (value - x) * factor(colours.saturation)
  end
  return colours.exposure == 1 and x or x * factor(colours.exposure)
end

---Cuts out the middle or, in training, one random window of the whole batch.
---@type fun(size: integer[], flips: boolean, rescales: boolean, colours: table): dnn.Module
modules.Crop = nn.define("Crop", {
  init = function(self, size, flips, rescales, colours)
    self.size, self.flips, self.rescales, self.colours = size, flips, rescales, colours
  end,
  forward = function(self, x)
    local here = { device = x.device }
    for axis, length in ipairs(self.size) do
      local dim, room = axis + 2, x:size(axis + 2) - length
      if self.training then
        local places = create.range(1, length, here) + (create.rand(1, here) * (room + 1)):floor()
        if self.flips and dim == 4 then
          places = create.rand(1, here):lt(0.5):where(x:size(dim) + 1 - places, places)
        end
        x = x:index_select(dim, places, { checked = false })
      else
        x = x:slice(dim, room // 2 + 1, room // 2 + length)
      end
    end
    if self.training then x = recolour(x, self.colours) end
    if self.rescales then x = 2 * x - 1 end
    if not self.training or self.colours.shift == 0 then return x end
    return x + (create.rand(1, x:size(2), 1, 1, here) - 0.5) * self.colours.shift
  end,
})

---At the end of a net it leaves the logits to the loss while training, as dnn.nn's losses expect.
---@type fun(groups: integer, temperature: number, is_last: boolean): dnn.Module
modules.Softmax = nn.define("Softmax", {
  init = function(self, groups, temperature, is_last)
    self.groups, self.temperature, self.is_last = groups, temperature, is_last
  end,
  forward = function(self, x)
    x = x:flatten(2)
    if self.temperature ~= 1 then x = x / self.temperature end
    if self.training and self.is_last then return x end
    local count = x:size(2)
    x = x.dtype == "f64" and x or x:to "f32"
    if self.groups == 1 then return x:softmax(2) end
    return x:reshape(-1, self.groups, count // self.groups):softmax(3):flatten(2)
  end,
})

return modules
