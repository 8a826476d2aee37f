-- A data layer's transform_param, as the loader's augmentation and normalisation.
local augment = require "dnnlua.data.transform.augment"
local augmentation = require "dnnlua.interop.caffe.job.augmentation"
local blobs = require "dnnlua.interop.caffe.blobs"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local options = require "dnnlua.util.options"
local paths = require "dnnlua.interop.caffe.read.paths"
local shapes = require "dnnlua.graph.shape"
local ssd_fields = require "dnnlua.interop.caffe.ssd.fields"

local transform = {}

local given = message.given

local OLD_FIELDS = { "scale", "mirror", "crop_size", "mean_file", "crop_height", "crop_width" }

-- The old fields that a type reads from its own block in any format.
local OWN_FIELDS = {
  DenseImageData = { mirror = true, crop_height = true, crop_width = true },
  WindowData = { scale = true },
}
local AUGMENTS = { Data = true, ImageData = true }
local IGNORED_ELSEWHERE = { distort_param = true, expand_param = true, emit_constraint = true }
local RANGES = { "img_rand_resize", "rand_resize_ratio", "vertical_stretch", "horizontal_stretch" }

local BLOCKS = {
  Data = "data_param",
  ImageData = "image_data_param",
  MultilabelImageData = "image_data_param",
  ImageDataMultilabel = "image_data_param",
  ImageSegData = "image_data_param",
  ImageLabelmapData = "image_data_param",
  DenseImageData = "dense_image_data_param",
  WindowData = "window_data_param",
}

---@param layer dnn.proto.Message
---@return boolean
function transform.reads_images(layer) return BLOCKS[layer.type] ~= nil end

---The block of a layer of images that names its source.
---@param layer dnn.proto.Message
---@return dnn.proto.Message
function transform.source_of(layer) return layer[BLOCKS[layer.type] or "data_param"] end

---A layer's transform_param. The same fields beside the source count only among V1 `layers`.
---@param layer dnn.proto.Message
---@return dnn.proto.Message
function transform.of(layer)
  local param, source = layer.transform_param, transform.source_of(layer)
  for _, name in ipairs(OLD_FIELDS) do
    local counts = layer.is_v1 or (OWN_FIELDS[layer.type] or {})[name]
    if given(source, name) ~= nil and counts then
      message.adopt(param, source, name)
    elseif given(source, name) then
      local note = "%s: as in Caffe, %s has no effect here; move it into transform_param"
      log.warn(note, message.place(source, name), name)
      source[name] = nil
    end
  end
  for name in pairs(ssd_fields.TRANSFORM) do
    if given(param, name) and layer.type ~= "AnnotatedData" and IGNORED_ELSEWHERE[name] then
      log.warn("%s: as in SSD's fork, only AnnotatedData uses %s", message.place(param, name), name)
      param[name] = nil
    elseif given(param, name) and layer.type ~= "AnnotatedData" then
      message.reject(param, name, "%s is for AnnotatedData; delete it", name)
    end
  end
  local telling = augmentation.telling_field(param)
  if telling and not AUGMENTS[layer.type] then
    message.reject(param, telling, "%s is for ImageData and Data; delete it", telling)
  elseif param.scale_factors[1] and layer.type ~= "ImageSegData" then
    message.reject(param, "scale_factors", "scale_factors is for ImageSegData; delete it")
  elseif param.mean_file and #param.mean_value > 0 then
    message.reject(param, "mean_value", "give mean_file or mean_value, not both")
  end
  return param
end

---@param param dnn.proto.Message
---@return integer[]? size { height, width }
function transform.crop(param)
  if param.crop_h > 0 and param.crop_w > 0 then return { param.crop_h, param.crop_w } end
  if param.crop_height > 0 and param.crop_width > 0 then
    return { param.crop_height, param.crop_width }
  end
  return param.crop_size > 0 and { param.crop_size, param.crop_size } or nil
end

---@param param dnn.proto.Message
---@return boolean
local function resizes(param)
  for _, name in ipairs(RANGES) do
    for _, field in ipairs { name .. "_lower", name .. "_upper" } do
      if (given(param, field) or 0) ~= 0 then return true end
    end
  end
  return false
end

---@param param dnn.proto.Message
---@param name string
---@return number[]? range unless it is switched off
local function range_of(param, name)
  local low, high = param[name .. "_lower"], param[name .. "_upper"]
  if low <= 0 or high <= 0 then return nil end
  if low > high then
    message.reject(param, name .. "_lower", "%s_lower is above its upper", name)
  end
  return { low, high }
end

---One of the moves in core/loader/pipeline.h that only NVCaffe asks for.
---@param kind string
---@param range? number[]
---@param ratio? number[]
---@param size? integer[]
---@return dnn.AugmentStep
local function move(kind, range, ratio, size)
  local fields = { kind = kind }
  fields.low, fields.high = table.unpack(range or { 1, 1 })
  fields.narrowest, fields.widest = table.unpack(ratio or { 1, 1 })
  fields.height, fields.width = table.unpack(size or { 0, 0 })
  return { name = "move", move = fields }
end

---NVCaffe's random resize, which it applies in both phases.
---@param param dnn.proto.Message
---@param steps dnn.AugmentStep[]
local function add_random_resize(param, steps)
  local side, ratio = range_of(param, "img_rand_resize"), range_of(param, "rand_resize_ratio")
  local crop = transform.crop(param)
  if not crop then message.reject(param, nil, "a random resize needs a crop_size") end
  if side then table.insert(steps, augment.resize { short_side = side }) end
  if ratio and ratio[1] >= 1 and ratio[2] > 1 then table.insert(steps, move("elongate", ratio)) end
  local down, across = range_of(param, "vertical_stretch"), range_of(param, "horizontal_stretch")
  table.insert(steps, move("distort", down, across, crop))
  if not param.allow_upscale then table.insert(steps, move "cap") end
  log.info("%s: resizing is bilinear, whatever interpolation_algo says", message.place(param))
end

---@param param dnn.proto.Message
---@param phase "TRAIN"|"TEST"
---@return dnn.AugmentList
function transform.steps(param, phase)
  local steps, crop = { antialias = false }, transform.crop(param)
  steps[1] = augmentation.resize(param)
  if resizes(param) then add_random_resize(param, steps) end
  if crop and phase == "TRAIN" then
    table.insert(steps, augment.random_crop { size = crop })
  elseif crop then
    table.insert(steps, augment.center_crop { size = crop, round = "down" })
  end
  if phase == "TRAIN" then augmentation.add_effects(param, steps) end
  -- Unlike Caffe, the caffe-augmentation fork mirrors only in training.
  local may_mirror = phase == "TRAIN" or not augmentation.telling_field(param)
  if param.mirror and may_mirror then table.insert(steps, augment.flip()) end
  return steps
end

---@param image dnn.Tensor [C, H, W]
---@param size integer[]
---@return dnn.Tensor
local function middle(image, size)
  for axis = 1, 2 do
    local first = math.max(image:size(axis + 1) - size[axis], 0) // 2 + 1
    image = image:slice(axis + 1, first, math.min(first + size[axis] - 1, image:size(axis + 1)))
  end
  return image
end

---@param param dnn.proto.Message
---@param stored dnn.Shape of a record
---@return dnn.Levels
function transform.mean(param, stored)
  local values = param.mean_value
  if #values > 1 and #values ~= stored[1] then
    message.reject(param, "mean_value", "give one mean_value or %d, not %d", stored[1], #values)
  end
  if not param.mean_file then return #values > 1 and values or values[1] or 0 end
  local mean, wanted = blobs.read_mean(paths.find(param, "mean_file")), stored
  if resizes(param) then
    local size = options.pair(transform.crop(param) or 0)
    mean, wanted = middle(mean, size), { stored[1], size[1], size[2] }
  end
  if not shapes.equal(mean.shape, wanted) then
    local problem = "the mean image is %s, but the data is %s; make one with `dnnlua dataset mean`"
    message.reject(param, "mean_file", problem, log.shape(mean.shape), log.shape(wanted))
  end
  return mean
end

return transform
