-- Convolution and deconvolution along any number of axes, by way of one along two. The taps along
-- each further axis become channels, and its places become samples.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local geometry = require "dnnlua.interop.caffe.layers.geometry"
local message = require "dnnlua.util.protobuf.message"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local rearrange = require "dnnlua.ops.rearrange"
local shapes = require "dnnlua.graph.shape"

local PLAIN = { size = 1, stride = 1, pad = 0, dilation = 1 }

---@param axes dnn.caffe.Axis[] two
---@param groups integer
---@return table
local function settings_of(axes, groups)
  local settings = { groups = groups } ---@type table<string, any>
  for _, key in ipairs { "stride", "pad", "dilation" } do
    settings[key] = { axes[1][key], axes[2][key] }
  end
  return settings
end

---Joins dimensions `first` and `first + 1`.
---@param x dnn.Tensor
---@param first integer
---@return dnn.Tensor
local function joined(x, first)
  local shape = shapes.with(x.shape, first, -1)
  table.remove(shape, first + 1)
  return x:reshape(shape)
end

---@param x dnn.Tensor [N, C, ...]
---@param weight dnn.Tensor
---@param axes dnn.caffe.Axis[] two or more
---@param groups integer
---@return dnn.Tensor
local function convolve(x, weight, axes, groups)
  if #axes == 2 then return ops.conv2d(x, weight, nil, settings_of(axes, groups)) end
  local axis, taps = axes[1], {}
  x = x:pad(3, axis.pad, axis.pad)
  local reach = x:size(3) - (axis.size - 1) * axis.dilation - 1
  if reach < 0 then errors.raise("its kernel is too large for the bottom") end
  for i = 1, axis.size do
    local first = (i - 1) * axis.dilation + 1
    taps[i] = x:slice(3, first, first + reach, axis.stride)
  end
  local samples = joined(joined(rearrange.stack(taps, 3), 2):transpose(2, 3), 1)
  local y = convolve(samples, joined(weight, 2), { table.unpack(axes, 2) }, groups)
  return y:reshape({ #x, -1, table.unpack(y.shape, 2) }):transpose(2, 3)
end

---@param x dnn.Tensor [N, C, ...]
---@param weight dnn.Tensor
---@param axes dnn.caffe.Axis[] two or more
---@param groups integer
---@return dnn.Tensor
local function deconvolve(x, weight, axes, groups)
  if #axes == 2 then return ops.conv_transpose2d(x, weight, nil, settings_of(axes, groups)) end
  local axis, length = axes[1], x:size(3)
  local taps =
    deconvolve(joined(x:transpose(2, 3), 1), joined(weight, 2), { table.unpack(axes, 2) }, groups)
  taps = taps:reshape({ #x, length, -1, axis.size, table.unpack(taps.shape, 3) }):transpose(2, 3)
  local spread, y = (length - 1) * axis.stride + 1, nil
  for i = 1, axis.size do
    local tap = joined(taps:slice(4, i, i):pad(4, 0, axis.stride - 1), 3):slice(3, 1, spread)
    tap = tap:pad(3, (i - 1) * axis.dilation, (axis.size - i) * axis.dilation)
    y = y and y + tap or tap
  end
  return y:slice(3, axis.pad + 1, y:size(3) - axis.pad)
end

return nn.define("ConvNd", {
  init = function(self, param, shape, groups, is_transposed)
    self.dim, self.groups, self.is_transposed = geometry.dim(param, shape), groups, is_transposed
    self.axes = geometry.axes(param, #shape - self.dim)
    local inputs, outputs = shape[self.dim], message.need(param, "num_output")
    if inputs % groups ~= 0 or outputs % groups ~= 0 then
      errors.raise("%d groups must divide both %d inputs and %d outputs", groups, inputs, outputs)
    end
    local sizes = is_transposed and { inputs, outputs // groups } or { outputs, inputs // groups }
    for i, axis in ipairs(self.axes) do
      sizes[i + 2] = axis.size
    end
    self.weight = create.parameter(create.zeros(sizes))
    self.bias = param.bias_term and create.parameter(create.zeros(outputs)) or nil
  end,
  forward = function(self, x)
    local weight, axes = self.weight, { table.unpack(self.axes) }
    local y = x:reshape { -1, table.unpack(x.shape, self.dim) }
    while #axes < 2 do
      y, weight, axes[#axes + 1] =
        y:unsqueeze(y:dim() + 1), weight:unsqueeze(weight:dim() + 1), PLAIN
    end
    y = (self.is_transposed and deconvolve or convolve)(y, weight, axes, self.groups)
    if self.bias then y = y + self.bias:reshape(shapes.with(shapes.filled(y:dim(), 1), 2, -1)) end
    local shape = { table.unpack(x.shape, 1, self.dim - 1) }
    return y:reshape(table.move(y.shape, 2, #self.axes + 2, self.dim, shape))
  end,
})
