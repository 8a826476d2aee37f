-- The fields that the caffe-augmentation fork adds to transform_param: a resize of the short side,
-- and in training a shift of the colours, a change of contrast and a blur.
local augment = require "dnnlua.data.transform.augment"
local create = require "dnnlua.ops.create"
local message = require "dnnlua.util.protobuf.message"
local rearrange = require "dnnlua.ops.rearrange"
local steps = require "dnnlua.data.transform.steps"

local augmentation = {}

local whole = message.whole

augmentation.FIELDS = {
  min_side = whole(0),
  min_side_min = whole(0),
  min_side_max = whole(0),
  max_rotation_angle = whole(0),
  max_color_shift = whole(0),
  contrast_brightness_adjustment = false,
  min_contrast = 0.8,
  max_contrast = 1.2,
  max_brightness_shift = whole(5),
  smooth_filtering = false,
  max_smooth = 6,
  apply_probability = 0.5,
  debug_params = false,
  min_scaling_factor = 0.75, -- the fork reads neither this nor the next
  max_scaling_factor = 1.5,
}

-- OpenCV's Gaussian kernels of the widths 1, 3, 5 and 7.
local GAUSSIANS = { { 1 }, { 1, 2, 1 }, { 1, 4, 6, 4, 1 }, { 2, 7, 14, 18, 14, 7, 2 } }
local BLURS = { "gaussian", "box", "median", "double box" }

---@param unit dnn.Tensor from 0 to 1
---@param count integer
---@return dnn.Tensor choice from 0 to count - 1
local function choose(unit, count) return (unit * count):floor():minimum(count - 1) end

---@param x dnn.Tensor
---@return dnn.Tensor
local function as_bytes(x) return x:round():clamp(0, 255) end

---A blur's weights along one axis. A median has none, and leaves the pixels as they are here.
---@param blur string
---@param radius integer
---@param reach integer the largest offset
---@return number[] weights for the offsets from -reach to reach
local function kernel(blur, radius, reach)
  local weights, sum, width = {}, 0, 2 * radius + 1
  for offset = -reach, reach do
    local weight = offset == 0 and 1 or 0
    if blur == "gaussian" then
      weight = GAUSSIANS[radius + 1][offset + radius + 1] or 0
    elseif blur == "box" then
      weight = math.abs(offset) <= radius and 1 or 0
    elseif blur == "double box" then
      weight = offset >= -width and offset < width and 1 or 0
    end
    weights[#weights + 1], sum = weight, sum + weight
  end
  for i, weight in ipairs(weights) do
    weights[i] = weight / sum
  end
  return weights
end

---@param x dnn.Tensor
---@param weights dnn.Tensor [N, width], a kernel for each image
---@return dnn.Tensor
local function filter(x, weights)
  local reach = weights:size(2) // 2
  for dim = 3, 4 do
    local padded, sum = x:pad(dim, reach, reach, "reflect"), nil
    for i = 1, weights:size(2) do
      local term = padded:slice(dim, i, i + x:size(dim) - 1)
        * weights:select(2, i):reshape(#x, 1, 1, 1)
      sum = sum and sum + term or term
    end
    x = sum
  end
  return x
end

---The median is the highest level that at most half of a window lies below. Finding it bit by bit
---needs no sorted copy of the windows.
---@param x dnn.Tensor bytes
---@param radius integer
---@return dnn.Tensor
local function median(x, radius)
  local padded = x:pad(3, radius, radius, "replicate"):pad(4, radius, radius, "replicate")
  local width, level = 2 * radius + 1, x * 0
  for bit = 7, 0, -1 do
    local trial, below = level + (1 << bit), x * 0
    for row = 1, width do
      local rows = padded:slice(3, row, row + x:size(3) - 1)
      for column = 1, width do
        below = below + rows:slice(4, column, column + x:size(4) - 1):lt(trial):to "f32"
      end
    end
    level = below:le(width * width // 2):where(trial, level)
  end
  return level
end

---@param param dnn.proto.Message
---@param x dnn.Tensor
---@param draw dnn.Draw
---@return dnn.Tensor
local function smooth(param, x, draw)
  local radii, kernels = math.max(math.floor(param.max_smooth / 2), 1), {}
  for _, blur in ipairs(BLURS) do
    for radius = 0, radii - 1 do
      kernels[#kernels + 1] = kernel(blur, radius, 2 * radii - 1)
    end
  end
  local row = choose(draw(2), #kernels) + 1
  local weights = create.tensor(kernels, { device = x.device })
  local y = filter(x, weights:index_select(1, row:flatten():to "i32", { checked = false }))
  for radius = 1, radii - 1 do
    y = row:eq(2 * radii + radius + 1):where(median(x, radius), y)
  end
  return y
end

---@param param dnn.proto.Message
---@param x dnn.Tensor
---@param draw dnn.Draw
---@return dnn.Tensor
local function shift_colours(param, x, draw)
  local shifts = {}
  for channel = 1, x:size(2) do
    shifts[channel] = channel <= 3 and choose(draw(2 + channel), param.max_color_shift + 1)
      or draw(2) * 0
  end
  return x + draw(2):lt(0.5):where(1, -1) * rearrange.cat(shifts, 2)
end

---@param param dnn.proto.Message
---@param x dnn.Tensor
---@param draw dnn.Draw
---@return dnn.Tensor
local function change_contrast(param, x, draw)
  local factor = param.min_contrast + (param.max_contrast - param.min_contrast) * draw(2)
  local most = param.max_brightness_shift
  return x * factor + choose(draw(3), 2 * most + 1) - most
end

local EFFECTS = { colours = shift_colours, contrast = change_contrast, blur = smooth }

-- The first draw says whether an image is changed at all.
steps.KINDS.caffe_augmentation = {
  options = { param = { "table", required = true }, effect = { "string", required = true } },
  stage = "stored",
  draws = function() return { 1, 1, 1, 1, 1 } end,
  effect = function(step, x, labels, draw)
    local changed = as_bytes(EFFECTS[step.effect](step.param, as_bytes(x), draw))
    return draw(1):lt(step.param.apply_probability):where(changed, x), labels
  end,
}

---@param param dnn.proto.Message
---@return string? name of a field that shows the layer to be this fork's
function augmentation.telling_field(param)
  local first
  for name in pairs(augmentation.FIELDS) do
    if message.given(param, name) ~= nil and (not first or name < first) then first = name end
  end
  return first
end

---@param param dnn.proto.Message
---@return dnn.AugmentStep? resize which comes before the crop, in both phases
function augmentation.resize(param)
  local low, high = param.min_side_min, param.min_side_max
  if low == 0 or high == 0 then
    low, high = param.min_side, param.min_side
  end
  if low > high then message.reject(param, "min_side_min", "min_side_min is above min_side_max") end
  if low > 0 and (param.mean_file or param.crop_size == 0) then
    message.reject(param, nil, "min_side needs a crop_size, and a mean_value, not a mean_file")
  end
  return low > 0 and augment.resize { short_side = { low, high } } or nil
end

---@param param dnn.proto.Message
---@param list dnn.AugmentStep[] gets the steps of training
function augmentation.add_effects(param, list)
  if param.max_rotation_angle > 0 then
    message.reject(param, "max_rotation_angle", "max_rotation_angle is not supported; delete it")
  elseif param.smooth_filtering and param.max_smooth >= 2 * #GAUSSIANS + 2 then
    message.reject(param, "max_smooth", "max_smooth must be below %d", 2 * #GAUSSIANS + 2)
  end
  local function add(effect)
    table.insert(list, steps.new("caffe_augmentation", { param = param, effect = effect }))
  end
  if param.max_color_shift > 0 then add "colours" end
  if param.contrast_brightness_adjustment then add "contrast" end
  if param.smooth_filtering and param.max_smooth > 1 then add "blur" end
end

return augmentation
