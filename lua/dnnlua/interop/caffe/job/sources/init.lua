-- Connects a net's input layers to their data.
local create = require "dnnlua.ops.create"
local geometry = require "dnnlua.interop.caffe.layers.geometry"
local images = require "dnnlua.interop.caffe.job.sources.images"
local label_maps = require "dnnlua.interop.caffe.job.sources.label_maps"
local layers = require "dnnlua.interop.caffe.layers"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local supplied = require "dnnlua.interop.caffe.job.sources.supplied"

local sources = {}

---@class dnn.caffe.LabelRange What the net can take, so that a bad label is named by its record.
---@field classes? integer
---@field ignore? integer
---@field background? integer a label that no box may have

---Gives raw batches without end. With each may come a function that names a sample's record.
---@alias dnn.caffe.Reader fun(): any, (fun(place: integer): string)?

---@class dnn.caffe.Source
---@field shapes dnn.Shape[] of the layer's tops
---@field records? integer
---@field classes? string[] if its database names them
---@field varies? boolean its batches differ in shape
---@field start fun(batches: integer, labels: dnn.caffe.LabelRange): dnn.caffe.Reader after so many
---@field prepare fun(raw: any): dnn.Tensor ... it can be traced

---@alias dnn.caffe.Opener fun(layer: table, phase: string, settings: table): dnn.caffe.Source

---@class dnn.caffe.SourceOptions
---@field seed? integer
---@field shares? integer the GPUs that divide batch_size among them
---@field is_read? table<string, true> the blobs that some layer makes use of

---The tops of an Input or MemoryData layer.
---@param layer dnn.proto.Message
---@return dnn.Shape[]
function sources.declared_shapes(layer)
  if layer.type ~= "MemoryData" then return geometry.top_shapes(layer, layer.input_param.shape) end
  local shape = {}
  for axis, name in ipairs { "batch_size", "channels", "height", "width" } do
    shape[axis] = message.need(layer.memory_data_param, name)
  end
  return { shape, layer.top[2] and { shape[1] } }
end

---As in Caffe, an Input layer that nobody fills holds zeros.
---@param layer dnn.proto.Message
---@return dnn.caffe.Source
local function zeros(layer)
  local shapes, tops = sources.declared_shapes(layer), {}
  for i, shape in ipairs(shapes) do
    tops[i] = create.zeros(shape)
  end
  local problem = '%s: the %s layer "%s" reads no data; it is all zeros'
  log.warn(problem, message.place(layer), layer.type, layer.name)
  local function nothing() return false end
  return {
    shapes = shapes,
    start = function() return nothing end,
    prepare = function() return table.unpack(tops) end,
  }
end

---@type table<string, dnn.caffe.Opener>
local OPENERS = {
  Input = zeros,
  MemoryData = zeros,
  Data = images.open,
  ImageData = images.open,
  MultilabelImageData = images.open,
  ImageDataMultilabel = images.open,
  HDF5Data = require "dnnlua.interop.caffe.job.sources.hdf5",
  WindowData = require "dnnlua.interop.caffe.job.sources.windows",
  ImageSegData = label_maps.open,
  ImageLabelmapData = label_maps.open,
  DenseImageData = label_maps.open,
}

---@param layer dnn.proto.Message
---@param phase "TRAIN"|"TEST"
---@param settings dnn.caffe.SourceOptions
---@return dnn.caffe.Source
function sources.open(layer, phase, settings)
  local kind = layers.find(layer)
  return (kind.data and supplied or kind.open or OPENERS[layer.type])(layer, phase, settings)
end

return sources
