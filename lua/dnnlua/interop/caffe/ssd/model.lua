-- An SSD net as a model: a detector with the classes and the preprocessing that its file tells.
local detect = require "dnnlua.task.detect.detect"
local message = require "dnnlua.util.protobuf.message"
local moves = require "dnnlua.interop.caffe.ssd.moves"
local paths = require "dnnlua.interop.caffe.read.paths"
local reading = require "dnnlua.interop.caffe.read.preprocessing"
local syntax = require "dnnlua.util.protobuf.syntax"

local model = {}

local LABEL_MAP = {
  item = message.list { name = "", label = message.integer(), display_name = message.text() },
}

---The shape that a layer's images will have, if its data is missing and it resizes that.
---@param layer dnn.proto.Message an AnnotatedData layer
---@return dnn.Shape[]?
function model.input_shapes(layer)
  local changes = layer.transform_param
  local resize = moves.resize(changes)
  if not resize or changes.crop_size > 0 then return nil end
  if paths.search(layer.data_param.source or "", paths.home(layer.data_param)) then return nil end
  return {
    { layer.data_param.batch_size or 1, changes.force_gray and 1 or 3, table.unpack(resize.size) },
  }
end

---@param block? dnn.proto.Message that may name a label_map_file
---@param count integer the classes without the background
---@return string[]? names if that file is there
local function read_names(block, count)
  local path = block
    and block.label_map_file
    and paths.search(block.label_map_file, paths.home(block))
  if not path then return nil end
  local by_label, names = {}, {}
  for _, item in ipairs(message.read(syntax.read(path), LABEL_MAP).item) do
    by_label[message.need(item, "label")] = item.display_name or item.name
  end
  for label = 1, count do
    names[label] = by_label[label] or tostring(label)
  end
  return names
end

---@param net dnn.caffe.Net
---@param layer dnn.proto.Message its AnnotatedData layer
---@return dnn.Preprocessing?
local function preprocessing_of(net, layer)
  local changes, channels = layer.transform_param, net.input_shape[1]
  local resize = moves.resize(changes)
  if not resize or changes.mean_file then return nil end
  local size, steps = nil, { resize }
  if resize.name == "resize" then
    size, steps = resize.size, {}
  end
  if changes.crop_size > 0 then
    table.insert(steps, { name = "center_crop", size = changes.crop_size })
  end
  local fill = changes.resize_param.pad_value[1]
  return reading.with_levels(channels, changes, { size = size, steps = steps, fill = fill })
end

---Does nothing unless the net ends in DetectionOutput, with the usual background of 0.
---@param net dnn.caffe.Net
function model.complete(net)
  local steps, outputs = net.graph.steps, net.graph.outputs
  local first, last = steps[1].layer, steps[#steps].layer
  if last.type ~= "DetectionOutput" or #outputs ~= 1 then return end
  local param = last.detection_output_param
  if param.background_label_id ~= 0 then return end
  net.task, net.detect, net.class_count = "detect", detect.run, param.num_classes - 1
  net.classes = read_names(param.save_output_param, net.class_count)
    or read_names(first.annotated_data_param, net.class_count)
  if first.type == "AnnotatedData" then net.preprocessing = preprocessing_of(net, first) end
end

return model
