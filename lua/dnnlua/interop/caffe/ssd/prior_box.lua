-- PriorBox: the default boxes of each cell of a feature map, and under them their variances.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local message = require "dnnlua.util.protobuf.message"
local rearrange = require "dnnlua.ops.rearrange"

local list, number = message.list, message.number

local SAME_RATIO = 1e-6

---Caffe computes in floats, and what rounds differently would break ties between priors otherwise.
---@param value number
---@return number
local function single(value) return (("f"):unpack(("f"):pack(value))) end

---@param param dnn.proto.Message
---@return number[] ratios other than 1
local function aspect_ratios(param)
  local ratios = { 1 }
  for _, ratio in ipairs(param.aspect_ratio) do
    if ratio <= 0 then message.reject(param, "aspect_ratio", "an aspect_ratio must be above 0") end
    local is_new = true
    for _, earlier in ipairs(ratios) do
      is_new = is_new and math.abs(ratio - earlier) >= SAME_RATIO
    end
    if is_new then table.insert(ratios, ratio) end
    if is_new and param.flip then table.insert(ratios, 1 / single(ratio)) end
  end
  return { table.unpack(ratios, 2) }
end

---Caffe cuts the sizes to whole pixels.
---@param param dnn.proto.Message
---@return number[][] sizes { width, height } of a cell's priors
local function prior_sizes(param)
  local sizes, ratios = {}, aspect_ratios(param)
  if #param.min_size == 0 or #param.max_size > 0 and #param.max_size ~= #param.min_size then
    message.reject(param, "min_size", "give a min_size, and a max_size for each or for none")
  end
  for i, least in ipairs(param.min_size) do
    local side, most = least // 1, param.max_size[i]
    if side < 1 or most and most <= least then
      message.reject(param, "min_size", "a min_size must be 1 or more, and below its max_size")
    end
    table.insert(sizes, { side, side })
    if most then
      local mean = math.sqrt(side * (most // 1))
      table.insert(sizes, { mean, mean })
    end
    for _, ratio in ipairs(ratios) do
      local root = single(math.sqrt(single(ratio)))
      table.insert(sizes, { side * root, side / root })
    end
  end
  return sizes
end

---@param param dnn.proto.Message
---@param sizes number[][]
---@param cells integer[] { columns, rows }
---@param image integer[] { width, height }
---@return number[] corners of all priors
local function lay_out(param, sizes, cells, image)
  local corners = {}
  local steps = { param.step_w or param.step, param.step_h or param.step }
  for cell = 0, cells[1] * cells[2] - 1 do
    local place = { cell % cells[1], cell // cells[1] }
    for _, size in ipairs(sizes) do
      for i = 0, 3 do
        local axis, sign = i % 2 + 1, i < 2 and -1 or 1
        local step = single(steps[axis] or image[axis] / cells[axis])
        local centre = single((place[axis] + param.offset) * step)
        local corner = (centre + sign * single(size[axis]) / 2) / image[axis]
        corners[#corners + 1] = param.clip and math.min(math.max(corner, 0), 1) or corner
      end
    end
  end
  return corners
end

local MOST_PRIORS = 1 << 22

---@type dnn.caffe.LayerType
return {
  bottoms = 2,
  fields = {
    prior_box_param = {
      min_size = list(number()),
      max_size = list(number()),
      aspect_ratio = list(number()),
      flip = true,
      clip = false,
      variance = list(number()),
      img_size = message.count(),
      img_h = message.count(),
      img_w = message.count(),
      step = number(),
      step_h = number(),
      step_w = number(),
      offset = 0.5,
    },
  },
  build = function(layer)
    local param = layer.prior_box_param
    local sizes, variances = prior_sizes(param), param.variance
    if #variances ~= 4 then
      if #variances > 1 then message.reject(param, "variance", "give one variance or four") end
      local all = variances[1] or 0.1
      variances = { all, all, all, all }
    end
    return function(features, images)
      if features:dim() ~= 4 or images:dim() ~= 4 then
        errors.raise "both bottoms must be images"
      end
      local cells, here = { features:size(4), features:size(3) }, { device = features.device }
      local count = cells[1] * cells[2] * #sizes
      if count > MOST_PRIORS then errors.raise("%d priors are over the limit of 2^22", count) end
      local width = param.img_w or param.img_size or images:size(4)
      local height = param.img_h or param.img_size or images:size(3)
      local corners = create.tensor(lay_out(param, sizes, cells, { width, height }), here)
      local spread = create.tensor(variances, here):expand(count, 4):flatten()
      return rearrange.stack({ corners, spread }):unsqueeze(1)
    end
  end,
}
