-- A Caffe net's preprocessing: what its data layer would do to an image in a test.
local augmentation = require "dnnlua.interop.caffe.job.augmentation"
local blobs = require "dnnlua.interop.caffe.blobs"
local lmdb = require "dnnlua.data.read.lmdb"
local options = require "dnnlua.util.options"
local paths = require "dnnlua.interop.caffe.read.paths"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local transform = require "dnnlua.interop.caffe.job.transform"

local reading = {}

---The size that images have before the crop, if the layer or its database tells.
---@param layer dnn.proto.Message
---@return integer[]?
local function stored_size(layer)
  local param = transform.source_of(layer)
  if layer.type == "WindowData" then return transform.crop(transform.of(layer)) end
  if layer.type ~= "Data" then
    return param.new_height > 0 and { param.new_height, param.new_width } or nil
  end
  local path = param.source and paths.search(param.source, paths.home(param))
  if not (path and lmdb.recognises(path)) then return nil end
  return { table.unpack(lmdb.open(path, { raw_labels = true }).shape, 2) }
end

---@param channels integer
---@param changes dnn.proto.Message a transform_param
---@param geometry table the fields that say how an image is resized and cut, and any mean image
---@return dnn.Preprocessing
function reading.with_levels(channels, changes, geometry)
  local values = changes.mean_value
  return preprocessing.new(options.merge(geometry, {
    channels = channels,
    bgr = channels == 3,
    antialias = false,
    mean = values[2] and { table.unpack(values) } or values[1],
    std = 1 / changes.scale,
  }))
end

---@param net dnn.caffe.Net
---@param mean_image? dnn.Tensor
---@param layer? dnn.proto.Message
---@param known_size? integer[] before the crop
---@return dnn.Preprocessing? preprocessing if the net takes images
local function combine(net, mean_image, layer, known_size)
  local channels, height, width = table.unpack(net.input_shape or {})
  if not width or channels ~= 1 and channels ~= 3 then return nil end
  local changes = layer and transform.of(layer) or { mean_value = {}, scale = 1 }
  local size = mean_image and { table.unpack(mean_image.shape, 2) }
    or known_size
    or layer and stored_size(layer)
  local steps = { { name = "center_crop", size = { height, width } } }
  local resize = layer and augmentation.resize(changes)
  if resize then
    table.insert(steps, 1, { name = "resize", short_side = resize.short_side[1] })
  elseif not size and layer and transform.crop(changes) then
    steps = preprocessing.centre({ height, width }, preprocessing.USUAL_CROP)
  elseif not size then
    size = { height, width }
  end
  return reading.with_levels(channels, changes, { size = size, steps = steps, mean = mean_image })
end

---@param net dnn.caffe.Net
---@param layer dnn.proto.Message its Data or ImageData layer
---@return dnn.Preprocessing? preprocessing nil if the mean image is missing
function reading.of_layer(net, layer)
  local changes = transform.of(layer)
  local mean_file = changes.mean_file and paths.search(changes.mean_file, paths.home(changes))
  if changes.mean_file and not mean_file then return nil end
  return combine(net, mean_file and blobs.read_mean(mean_file), layer)
end

---DIGITS reads images with Pillow, and lays them on white. A job has a mean image even if it was
---trained with the mean pixel, or with none.
---@param net dnn.caffe.Net
---@param mean_image? dnn.Tensor
---@param layer? dnn.proto.Message the data layer of its training net
---@param resizing { mode: string?, size: integer[]? }
---@return dnn.Preprocessing?
function reading.of_job(net, mean_image, layer, resizing)
  layer = layer and layer.type == "Data" and layer or nil
  local found = combine(net, mean_image, layer, resizing.size)
  if not found then return nil end
  local changes, own = layer and transform.of(layer), { antialias = true, alpha = "white" }
  if found.size and resizing.mode ~= "squash" then own.resize_mode = resizing.mode end
  if changes and not changes.mean_file and #changes.mean_value == 0 then own.mean = 0 end
  return preprocessing.new(options.merge(found, own))
end

return reading
