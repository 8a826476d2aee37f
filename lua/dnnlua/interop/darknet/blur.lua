-- `blur` and `gaussian_noise`, which Darknet has when it is built with OpenCV.
local boxes = require "dnnlua.data.transform.boxes"
local create = require "dnnlua.ops.create"
local effects = require "dnnlua.data.transform.effects"
local steps = require "dnnlua.data.transform.steps"

local places = effects.places

local blur = {}

local KEEP = { keep_dims = true }

-- The windows that `blur=1` stands for, in pixels.
local CLASSIFIER_WINDOW, BACKGROUND_WINDOW = 15, 17

-- A detector's window is at most this share of the shortest side of the image's boxes.
local SHARE_OF_BOX = 1 / 8

local MOST_NOISE = 127

---OpenCV's Gaussian filter as a matrix for each image, so that each can have a window of its own.
---The image is mirrored at its first and last pixels.
---@param x dnn.Tensor
---@param length integer
---@param radius dnn.Tensor [N, 1, 1, 1]
---@return dnn.Tensor [N, 1, length, length]
local function filters(x, length, radius)
  local deviation = 0.3 * radius + 0.5
  local function weight(offset)
    local distance = offset / deviation
    return offset:abs():le(radius):where((-distance * distance / 2):exp(), 0)
  end
  local to, from, last = places(x, 3, length), places(x, 4, length), length - 1
  local weights = weight(to - from)
    + from:gt(0):where(weight(to + from), 0)
    + from:lt(last):where(weight(2 * last - to - from), 0)
  return weights / weights:sum(4, KEEP)
end

---@param x dnn.Tensor
---@param window dnn.Tensor [N, 1, 1, 1], in pixels; below 2, the image stays as it is
---@return dnn.Tensor
function blur.gaussian(x, window)
  local radius = (window / 2):floor()
  local blurred = filters(x, x:size(3), radius):matmul(x)
  blurred = blurred:matmul(filters(x, x:size(4), radius):transpose(3, 4))
  return radius:gt(0):where(blurred:to "f32", x)
end

---@param x dnn.Tensor
---@param labels dnn.Boxes
---@return dnn.Tensor is_in_a_box [N, 1, H, W]
local function foreground(x, labels)
  local _, across, down, w, h = boxes.columns(labels)
  local function band(centre, size, length)
    local place = places(labels, 3, length) - ((centre - size / 2) * length):floor()
    return (place:ge(0) * place:lt((size * length):floor())):to "f32"
  end
  local rows, columns = band(down, h, x:size(3)), band(across, w, x:size(4))
  return rows:transpose():matmul(columns):gt(0):unsqueeze(2)
end

---A third of the images stay sharp, a third keep only their boxes sharp, and the rest get `size`,
---for which 1 means the same as that.
---@param size integer
---@param x dnn.Tensor
---@param labels dnn.Boxes
---@param unit dnn.Tensor
---@return dnn.Tensor
local function blur_for_detector(size, x, labels, unit)
  local class, _, _, w, h = boxes.columns(labels)
  local sides = class:gt(0):where((w * x:size(4)):minimum(h * x:size(3)), size / SHARE_OF_BOX)
  local window = (sides:min(2, KEEP) * SHARE_OF_BOX):floor():minimum(size):unsqueeze(4)
  window = unit:lt(1 / 3):where(0, unit:lt(2 / 3):where(1, size == 1 and 1 or window))
  local spares_boxes = window:eq(1)
  local blurred = blur.gaussian(x, spares_boxes:where(BACKGROUND_WINDOW, window))
  return (spares_boxes * foreground(x, labels)):where(x, blurred)
end

steps.KINDS.darknet_blur = {
  options = { size = { "count", required = true }, has_boxes = { "boolean", false } },
  stage = "stored",
  draws = function() return { 1 } end,
  effect = function(step, x, labels, draw)
    if step.has_boxes then return blur_for_detector(step.size, x, labels, draw(1)), labels end
    local window = step.size == 1 and CLASSIFIER_WINDOW or step.size
    return blur.gaussian(x, draw(1):lt(1 / 4):to "f32" * window), labels
  end,
}

-- Darknet draws the noise as bytes, so it can only brighten.
steps.KINDS.darknet_noise = {
  options = { deviation = { "count", required = true } },
  stage = "stored",
  draws = function() return { 1 } end,
  effect = function(step, x, labels, draw)
    local noise = create.randn(x.shape, { device = x.device })
      * math.min(step.deviation, MOST_NOISE)
    return draw(1):lt(0.5):where((x + noise:maximum(0)):minimum(255), x), labels
  end,
}

---@param settings dnn.darknet.Settings
---@param has_boxes boolean
---@return dnn.AugmentStep?
function blur.step(settings, has_boxes)
  if settings.blur == 0 then return nil end
  return steps.new("darknet_blur", { size = settings.blur, has_boxes = has_boxes })
end

---@param settings dnn.darknet.Settings
---@return dnn.AugmentStep?
function blur.noise_step(settings)
  if settings.gaussian_noise == 0 then return nil end
  return steps.new("darknet_noise", { deviation = settings.gaussian_noise })
end

return blur
