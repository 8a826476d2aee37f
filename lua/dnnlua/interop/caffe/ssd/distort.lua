-- distort_param: random changes of brightness, contrast, saturation, hue and the order of colours.
local effects = require "dnnlua.data.transform.effects"
local steps = require "dnnlua.data.transform.steps"

local distort = {}

-- The pixels that padding adds have this level, which the distortions leave alone.
distort.PADDING = -1

-- OpenCV's hues go from 0 to 180, so this many lie between red and yellow.
local HUES_IN_A_SIXTH = 30

---@param x dnn.Tensor BGR
---@param saturation dnn.Tensor a factor
---@param turn dnn.Tensor in OpenCV's hues; as there, a hue stops at 0 but wraps around at the top
---@return dnn.Tensor
local function change_hsv(x, saturation, turn)
  local hue, value, chroma = effects.to_hsv(x, true)
  hue = (hue:lt(0):where(hue + 6, hue) + turn / HUES_IN_A_SIXTH):maximum(0)
  return effects.from_hsv(hue, value, (chroma * saturation):minimum(value), true)
end

---@param x dnn.Tensor
---@param unit dnn.Tensor picks one of the six orders; 0 keeps the given one
---@return dnn.Tensor
local function reorder(x, unit)
  local order = (6 * unit):floor()
  local source = (order:lt(3):where(1, -1) * effects.places(x, 2) + order + 3) % 3
  return source
    :eq(0)
    :where(x:slice(2, 1, 1), source:eq(1):where(x:slice(2, 2, 2), x:slice(2, 3, 3)))
end

---@param param dnn.proto.Message
---@param x dnn.Tensor
---@param draw dnn.Draw
---@return dnn.Tensor
local function apply(param, x, draw)
  -- A draw below the probability, divided by that, is again uniform, so one draw serves for both.
  local function amount(i, probability, low, high, otherwise)
    local unit = draw(i) / math.max(math.min(probability, 1), 1e-30)
    return unit:lt(1):where(low + (high - low) * unit, otherwise)
  end
  local delta, turn = param.brightness_delta, param.hue_delta
  local contrast = amount(1, param.contrast_prob, param.contrast_lower, param.contrast_upper, 1)
  local is_early = draw(2):lt(0.5)
  x = (x + amount(3, param.brightness_prob, -delta, delta, 0)):clamp(0, 255)
  x = (x * is_early:where(contrast, 1)):minimum(255)
  if x:size(2) == 3 then
    local saturation =
      amount(4, param.saturation_prob, param.saturation_lower, param.saturation_upper, 1)
    x = change_hsv(x, saturation, amount(5, param.hue_prob, -turn, turn, 0))
    if param.random_order_prob > 0 then
      x = reorder(x, amount(6, param.random_order_prob, 0, 1, 0))
    end
  end
  return (x * is_early:where(1, contrast)):minimum(255)
end

steps.KINDS.ssd_distort = {
  options = { param = { "table", required = true } },
  stage = "stored",
  draws = function() return { 1, 1, 1, 1, 1, 1 } end,
  effect = function(step, x, labels, draw)
    return x:lt(0):where(x, apply(step.param, x, draw)), labels
  end,
}

---@param param dnn.proto.Message
---@return dnn.AugmentStep
function distort.step(param) return steps.new("ssd_distort", { param = param }) end

return distort
