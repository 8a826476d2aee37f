-- The augmentations that are ordinary tensor ops, and so fuse with normalisation. All take f32
-- images [N, C, H, W].
local Value = require "dnnlua.graph.value"
local errors = require "dnnlua.util.errors"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

local effects = {}

---0, 1, 2 and so on along one dimension, and broadcast along the others.
---@param like dnn.Tensor
---@param dim integer
---@param size? integer
---@return dnn.Tensor f32
local function places(like, dim, size)
  local shape = shapes.with(shapes.filled(like:dim(), 1), dim, size or like.shape[dim])
  return state.wrap(Value.index(shape, dim):cast "f32", like.device)
end
effects.places = places

---@param unit dnn.Tensor from 0 to 1
---@param low number
---@param high number
---@return dnn.Tensor
local function between(unit, low, high) return unit * (high - low) + low end

---@param x dnn.Tensor
---@param is_bgr? boolean
---@return dnn.Tensor red, dnn.Tensor green, dnn.Tensor blue
local function colours(x, is_bgr)
  local function channel(c) return x:slice(2, c, c) end
  return channel(is_bgr and 3 or 1), channel(2), channel(is_bgr and 1 or 3)
end

---@param x dnn.Tensor
---@param is_bgr? boolean
---@return dnn.Tensor
local function luma(x, is_bgr)
  if x.shape[2] == 1 then return x end
  local red, green, blue = colours(x, is_bgr)
  return 0.299 * red + 0.587 * green + 0.114 * blue
end

---Turns colours about the axis of greys, so that a third of a circle takes red to green.
---@param x dnn.Tensor
---@param angle dnn.Tensor
---@param is_bgr? boolean
---@return dnn.Tensor
local function turn_hue(x, angle, is_bgr)
  local a, b, c = colours(x)
  local grey, channel = (a + b + c) / 3, places(x, 2)
  local across = channel:eq(0):where(c - b, channel:eq(1):where(a - c, b - a))
  return grey
    + (x - grey) * angle:cos()
    + across * angle:sin() * ((is_bgr and -1 or 1) / math.sqrt(3))
end

---@class dnn.JitterOptions
---@field brightness? number
---@field contrast? number
---@field saturation? number
---@field hue? number

---@param x dnn.Tensor from 0 to 255
---@param draw dnn.Draw
---@param settings dnn.JitterOptions|dnn.AugmentStep
---@param is_bgr? boolean
---@return dnn.Tensor
function effects.jitter(x, draw, settings, is_bgr)
  local function away_from(base, i, strength)
    return (base + (x - base) * between(draw(i), 1 - strength, 1 + strength)):clamp(0, 255)
  end
  if settings.brightness > 0 then x = away_from(0, 1, settings.brightness) end
  if settings.contrast > 0 then
    x = away_from(luma(x, is_bgr):mean({ 3, 4 }, { keep_dims = true }), 2, settings.contrast)
  end
  if x.shape[2] == 1 then return x end
  if settings.saturation > 0 then x = away_from(luma(x, is_bgr), 3, settings.saturation) end
  if settings.hue == 0 then return x end
  local most = 2 * math.pi * settings.hue
  return turn_hue(x, between(draw(4), -most, most), is_bgr):clamp(0, 255)
end

---@class dnn.HsvOptions
---@field hue? number
---@field saturation? number
---@field exposure? number

---A factor between 1 and `most`, or its inverse.
---@param unit dnn.Tensor
---@param most number
---@return dnn.Tensor
local function factor(unit, most)
  local size = between((2 * unit - 1):abs(), 1, most)
  return unit:lt(0.5):where(1 / size, size)
end

---@param x dnn.Tensor colours
---@param is_bgr? boolean
---@return dnn.Tensor hue in sixths of a circle, from -1 to 5: red is 0, green 2 and blue 4
---@return dnn.Tensor value the largest of the three
---@return dnn.Tensor chroma that less the smallest
function effects.to_hsv(x, is_bgr)
  local red, green, blue = colours(x, is_bgr)
  local value = red:maximum(green):maximum(blue)
  local chroma = value - red:minimum(green):minimum(blue)
  local from_others = green:eq(value):where(blue - red + 2 * chroma, red - green + 4 * chroma)
  return red:eq(value):where(green - blue, from_others) / chroma:maximum(1e-6), value, chroma
end

---The inverse, for any hue.
---@param hue dnn.Tensor
---@param value dnn.Tensor
---@param chroma dnn.Tensor
---@param is_bgr? boolean
---@return dnn.Tensor
function effects.from_hsv(hue, value, chroma, is_bgr)
  local channel = places(hue, 2, 3)
  local turn = hue - (is_bgr and 4 - 2 * channel or 2 * channel)
  local distance = (turn - 6 * (turn / 6 + 0.5):floor()):abs()
  return value - chroma * (distance - 1):clamp(0, 1)
end

---@param x dnn.Tensor from 0 to 255
---@param draw dnn.Draw
---@param settings dnn.HsvOptions|dnn.AugmentStep
---@param is_bgr? boolean
---@return dnn.Tensor
function effects.hsv(x, draw, settings, is_bgr)
  local exposure = factor(draw(3), settings.exposure)
  if x.shape[2] == 1 then return (x * exposure):minimum(255) end
  local hue, value, chroma = effects.to_hsv(x, is_bgr)
  hue = hue + between(draw(1), -6 * settings.hue, 6 * settings.hue)
  chroma = chroma * factor(draw(2), settings.saturation)
  return (effects.from_hsv(hue, value, chroma, is_bgr) * exposure):clamp(0, 255)
end

---1 for the places from `first` to before `last` along a dimension, and 0 for the others.
---@param x dnn.Tensor
---@param dim integer
---@param first dnn.Tensor
---@param last dnn.Tensor
---@return dnn.Tensor
local function band(x, dim, first, last)
  local place = places(x, dim)
  return place:ge(first) * place:lt(last)
end

---@param x dnn.Tensor
---@param draw dnn.Draw
---@param probability number
---@param patch dnn.Move its ranges of area and aspect
---@return dnn.Tensor
function effects.erase(x, draw, probability, patch)
  local area = between(draw(2), patch.low, patch.high) * (x.shape[3] * x.shape[4])
  local aspect = between(draw(3), math.log(patch.narrowest), math.log(patch.widest)):exp()
  local function anywhere(dim, square, unit)
    local length = (square:sqrt() + 0.5):floor():minimum(x.shape[dim])
    local first = (unit * (x.shape[dim] + 1 - length)):floor()
    return band(x, dim, first, first + length)
  end
  local inside = anywhere(3, area / aspect, draw(4)) * anywhere(4, area * aspect, draw(5))
  return (inside * draw(1):lt(probability)):where(0, x)
end

---Class labels as rows of probabilities. Other targets stay as they are.
---@param labels dnn.Tensor
---@param classes? string[]
---@return dnn.Tensor
function effects.probabilities(labels, classes)
  if not classes or labels.dtype ~= "i32" then return labels end
  if labels:dim() > 1 then errors.raise "mixup and cutmix need one class for each example" end
  local column = labels:reshape(#labels, 1):to "f32"
  return column:eq(places(column, 2, #classes) + 1):to "f32"
end

---Each sample's partner is the next of the batch.
---@param x dnn.Tensor
---@return dnn.Tensor
local function partners(x)
  local following = places(x, 1):reshape(#x) + 2
  return x:index_select(1, following:gt(#x):where(1, following):to "i32", { checked = false })
end
effects.partners = partners

---@param x dnn.Tensor
---@param share dnn.Tensor of the partner, for each sample
---@return dnn.Tensor
local function blend(x, share)
  return x + (partners(x) - x) * share:reshape(shapes.with(shapes.filled(x:dim(), 1), 1, #x))
end

---@param x dnn.Tensor
---@param targets dnn.Tensor
---@param share dnn.Tensor
---@return dnn.Tensor x, dnn.Tensor targets
function effects.mixup(x, targets, share) return blend(x, share), blend(targets, share) end

---The patch may reach over the edge, so the targets are mixed by what is left of it.
---@param x dnn.Tensor
---@param targets dnn.Tensor
---@param share dnn.Tensor
---@param draw dnn.Draw
---@return dnn.Tensor x, dnn.Tensor targets
function effects.cutmix(x, targets, share, draw)
  local function around(dim)
    local size = x.shape[dim]
    local centre, reach = draw(dim) * size, share:sqrt() * (size / 2)
    local first, last =
      (centre - reach + 0.5):floor():maximum(0), (centre + reach + 0.5):floor():minimum(size)
    return band(x, dim, first, last), (last - first) / size
  end
  local rows, height = around(3)
  local columns, width = around(4)
  return (rows * columns):where(partners(x), x), blend(targets, height * width)
end

return effects
