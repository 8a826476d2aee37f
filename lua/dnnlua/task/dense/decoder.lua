-- The rising half of a U-Net (Ronneberger and others, 2015), for masks and for boxes. From the
-- coarsest features on, it enlarges what it has and joins it with the next finer ones.
local nn = require "dnnlua.nn"
local rearrange = require "dnnlua.ops.rearrange"
local sample = require "dnnlua.ops.sample"

local decoder = {}

---A convolution, batch norm and ReLU.
---@param inputs integer
---@param outputs integer
---@param size integer
---@param stride? integer
---@return dnn.Module
function decoder.unit(inputs, outputs, size, stride)
  local conv = nn.Conv2d(inputs, outputs, size, { pad = size // 2, stride = stride, bias = false })
  return nn.Sequential():add(conv, "conv"):add(nn.BatchNorm(outputs), "norm"):add(nn.ReLU(), "act")
end

---@param x dnn.Tensor
---@param like dnn.Tensor
---@return dnn.Tensor x at the height and width of `like`
function decoder.resized(x, like)
  return sample.upsample(x, { size = { like:size(-2), like:size(-1) }, mode = "bilinear" })
end

local Stage = nn.define("DecoderStage", {
  init = function(self, coarse, fine, width)
    self.lateral = decoder.unit(fine, width, 1)
    self.mix =
      nn.Sequential { decoder.unit(coarse + width, width, 3), decoder.unit(width, width, 3) }
  end,
  forward = function(self, coarse, fine)
    return self.mix(rearrange.cat({ decoder.resized(coarse, fine), self.lateral(fine) }, 2))
  end,
})

-- A backbone that starts with large patches has no fine features. A few new layers then take them
-- from the image, with so many channels at the first level and twice as many at each next one.
local STEM_WIDTH = 16

local Decoder = {}

---@param taps dnn.Tap[] of the backbone
---@param inputs integer the image's channels
---@param finest integer the level of the result, unless the backbone has no higher one
---@param widths integer[] the channels at each level
function Decoder:init(taps, inputs, finest, widths)
  local maps = {}
  self.stem, self.stages, self.first_stem = {}, {}, finest
  if taps[1].level > finest then
    for level = 1, taps[1].level - 1 do
      local channels = STEM_WIDTH << level - 1
      self.stem[level], inputs = decoder.unit(inputs, channels, 3, 2), channels
      if level >= finest then table.insert(maps, { level = level, channels = channels }) end
    end
  end
  table.move(taps, 1, #taps, #maps + 1, maps)
  local function width_of(map) return widths[math.max(map.level, 1)] end
  self.top = decoder.unit(maps[#maps].channels, width_of(maps[#maps]), 1)
  for i = 1, #maps - 1 do
    self.stages[i] = Stage(width_of(maps[i + 1]), maps[i].channels, width_of(maps[i]))
  end
  self.widths = {}
  for i, map in ipairs(maps) do
    self.widths[i] = width_of(map)
  end
end

---@param images dnn.Tensor
---@param ... dnn.Tensor the backbone's features
---@return dnn.Tensor ... a map for each of its levels, the finest first
function Decoder:forward(images, ...)
  local maps, x = {}, images
  for level, layer in ipairs(self.stem) do
    x = layer(x)
    if level >= self.first_stem then table.insert(maps, x) end
  end
  table.move({ ... }, 1, select("#", ...), #maps + 1, maps)
  maps[#maps] = self.top(maps[#maps])
  for i = #self.stages, 1, -1 do
    maps[i] = self.stages[i](maps[i + 1], maps[i])
  end
  return table.unpack(maps)
end

---@type fun(taps: dnn.Tap[], inputs: integer, finest: integer, widths: integer[]): dnn.Module
decoder.new = nn.define("Decoder", Decoder)

return decoder
