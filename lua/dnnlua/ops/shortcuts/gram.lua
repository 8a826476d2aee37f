-- Batch norm after a widening 1x1 convolution, y = a W', without ever storing y or its gradient.
--
-- With G = a'a and s the column sums of the narrow input a, y's sums are W s and rowsum(W G * W).
-- So the scale is known beforehand, and goes into the filters. Backward, with P = dz'a and
-- dy = dz * scale - (y * slope + offset):
--
--   sum(dz * y) = rowsum(P * W)
--   dW = scale * P - slope * W G - offset s'
--   da = dz (scale * W) - a (W' (slope * W)), less its mean over the pixels
--
-- Tensor cores truncate as they add, which would spoil the variance of a y whose mean is far from
-- 0. So all this is done for a less its centre, the mean of a sample. Batch norm cannot tell.
local Value = require "dnnlua.graph.value"
local centres = require "dnnlua.ops.shortcuts.centre"
local convolve = require "dnnlua.ops.shortcuts.convolve"
local switches = require "dnnlua.compile.switches"
local trace = require "dnnlua.graph.trace"

local gram = {}

local ROUNDINGS = { bf16 = "round_bf16", f16 = "round_f16" }

-- The work on a and on the filters has to be small beside a pass over y.
local LEAST_WIDENING, LEAST_PIXELS_PER_CHANNEL = 4, 64

---@class dnn.Gram: dnn.BatchNormInput
---@field y dnn.Value
---@field a dnn.Value less its centre
---@field base dnn.Value y at that centre
---@field weight dnn.Value [outputs, inputs, 1, 1]; this and all that follows is f32
---@field input_sums dnn.Value s
---@field weighted_gram dnn.Value W G
---@field scaled dnn.Value scale * W, in the dtype of a
---@field gradient_sums dnn.Value of dz
---@field correlation dnn.Value P
local Gram = {}
Gram.__index = Gram

local matrix, product = convolve.matrix, convolve.product

---Turns one number for each channel into one for each filter, and back.
---@param value dnn.Value
---@return dnn.Value
local function turned(value) return value:transpose(1, 2) end

---@param y dnn.Value
---@param origin { a: dnn.Value, weight: dnn.Value }
---@return dnn.Gram
function Gram.new(y, origin)
  local whole, weight = origin.a, origin.weight:widened():dense()
  local centre = centres.of_images(whole)
  local a = (whole - centre):cast(whole.dtype)
  -- Without this rounding, s would see more digits than G does.
  if ROUNDINGS[a.dtype] then a = Value.map(ROUNDINGS[a.dtype], a) end
  local share, pixels = a.shape[2] / a:count(), matrix(a)
  local input_sums = a:sum { 1, 3, 4 }
  local weighted_gram =
    product(matrix(weight), product(turned(pixels), pixels, nil, weight.dtype), weight.shape)
  local squares = (weight * weighted_gram):sum { 2 }
  local sum, base = (weight * input_sums):sum { 2 }, turned((weight * centre):sum { 2 })
  local mean = turned(sum) * share
  return setmetatable({
    y = y,
    a = a,
    base = base,
    weight = weight,
    input_sums = input_sums,
    weighted_gram = weighted_gram,
    mean = mean + base,
    variance = (turned(squares) * share - mean * mean):maximum(0),
  }, Gram)
end

---@param scale dnn.Value
---@param shift dnn.Value
---@return dnn.Value
function Gram:affine(scale, shift)
  self.scaled = (self.weight * turned(scale)):cast(self.a.dtype)
  return product(matrix(self.a), turned(matrix(self.scaled)), self.y.shape)
    + (shift + self.base * scale)
end

---@param dz dnn.Value
---@param factor dnn.Value
---@return dnn.Value, dnn.Value
function Gram:sums(dz, factor)
  self.gradient_sums = dz:sum { 1, 3, 4 }
  self.correlation =
    product(turned(matrix(dz)), matrix(self.a), self.weight.shape, self.weight.dtype)
  local moment = turned((self.correlation * self.weight):sum { 2 })
  return self.gradient_sums, (moment - (self.mean - self.base) * self.gradient_sums) * factor
end

---W' (slope * W) would underflow in f16, so it is counted in a unit near its trace, which bounds
---it.
---@param weight dnn.Value
---@param slope dnn.Value
---@return dnn.Value
local function mixing_unit(weight, slope)
  local bound = (slope:abs() * weight * weight):sum { 1, 2 }
  return bound:maximum(1e-30) * (1 / 16)
end

---The result is y's true gradient. The convolution, if it gets just that, does not evaluate it.
---@param dz dnn.Value
---@param terms dnn.GradientTerms
---@return dnn.Value
function Gram:gradient(dz, terms)
  local dy = (dz * terms.scale - (self.y * terms.slope + terms.offset)):cast(self.y.dtype)
  local scale, slope, offset =
    turned(terms.scale), turned(terms.slope), turned(terms.offset + self.base * terms.slope)
  local a, weight = self.a, self.weight
  local dw = self.correlation * scale - self.weighted_gram * slope - offset * self.input_sums
  local factor = a.dtype ~= "bf16" and mixing_unit(weight, slope) or nil
  local unit = factor or 1
  local sloped, rounded = (weight * (-slope / unit)):cast(a.dtype), weight:copy(nil, a.dtype)
  local inputs = a.shape[2]
  local mixing = product(turned(matrix(rounded)), matrix(sloped), { inputs, inputs, 1, 1 })
  -- The mean comes from the rounded matrices, or their errors would add up over all pixels.
  local total = (self.scaled:widened() * turned(self.gradient_sums)):sum { 1 }
    + (mixing:widened() * turned(self.input_sums)):sum { 1 } * unit
  local matrices = { matrix(a), matrix(mixing), matrix(dz), matrix(self.scaled) }
  local da = convolve.sum_of_products(matrices, factor, a.shape) - total * (inputs / a:count())
  dy:note { gram_gradients = { of = self.y, da = da, dw = dw } }
  return dy
end

---Notes the input and the weight on a convolution's result, if a batch norm of it would gain by
---them.
---@param y dnn.Value
---@param a dnn.Value
---@param weight dnn.Value before any conversion to the dtype of `a`
---@param window dnn.Window
---@param backward dnn.ConvBackward
---@return dnn.ConvBackward
function gram.offer(y, a, weight, window, backward)
  local inputs = a.shape[2]
  local pays = y.shape[2] >= LEAST_WIDENING * inputs
    and a:count() >= LEAST_PIXELS_PER_CHANNEL * inputs * inputs
  local is_coarse = ROUNDINGS[y.dtype] or y.dtype == "f64" and switches.restates_f64
  if not (trace.active and is_coarse and convolve.is_pointwise(window) and pays) then
    return backward
  end
  y:note { widening = { a = a:dense(), weight = weight } }
  return function(dy)
    local known = dy:noted().gram_gradients
    if known and known.of == y then return known.da, known.dw end
    return backward(dy)
  end
end

---@param y dnn.Value
---@return dnn.BatchNormInput?
function gram.as_input(y)
  local origin = y:noted().widening
  if not origin then return nil end
  local is_current = not (origin.a:root().superseded or origin.weight:root().superseded)
  return is_current and Gram.new(y, origin) or nil
end

return gram
