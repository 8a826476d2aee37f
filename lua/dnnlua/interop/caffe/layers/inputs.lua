-- Layers without bottoms. Those that read data are opened by job/sources.
local augmentation = require "dnnlua.interop.caffe.job.augmentation"
local create = require "dnnlua.ops.create"
local fill = require "dnnlua.interop.caffe.fill"
local geometry = require "dnnlua.interop.caffe.layers.geometry"
local message = require "dnnlua.util.protobuf.message"
local options = require "dnnlua.util.options"
local schema = require "dnnlua.interop.caffe.schema"
local ssd_fields = require "dnnlua.interop.caffe.ssd.fields"

local count, list, whole = message.count, message.list, message.whole

---@type table<string, dnn.caffe.LayerType>
local types = {}

---V1 nets have these in the data's own block.
local OLD_TRANSFORM =
  { scale = 1, mirror = false, crop_size = whole(0), mean_file = message.text() }

local FILTERS = { "INTER_NEAREST", "INTER_LINEAR", "INTER_CUBIC", "INTER_AREA" }

local TRANSFORM = options.merge(OLD_TRANSFORM, ssd_fields.TRANSFORM, augmentation.FIELDS, {
  mean_value = list(message.number()),
  force_color = false,
  force_gray = false,

  scale_factors = list(message.number()),
  crop_height = whole(0),
  crop_width = whole(0),

  crop_h = whole(0),
  crop_w = whole(0),
  img_rand_resize_lower = whole(0),
  img_rand_resize_upper = whole(0),
  rand_resize_ratio_lower = 0,
  rand_resize_ratio_upper = 0,
  vertical_stretch_lower = 1,
  vertical_stretch_upper = 1,
  horizontal_stretch_lower = 1,
  horizontal_stretch_upper = 1,
  allow_upscale = false,
  interpolation_algo_down = schema.enum("INTER_NEAREST", FILTERS),
  interpolation_algo_up = schema.enum("INTER_CUBIC", FILTERS),
  random_seed = message.integer(-1),
  use_gpu_transform = false,
  forward_packing = schema.enum("NCHW", { "NCHW", "NHWC" }),
  display = false,
  num_labels = message.refused "delete it",
})

local SOURCE = options.merge(OLD_TRANSFORM, {
  source = message.text(),
  rand_skip = whole(0),
  shuffle = false,
  cache = false,
  precache = false,
  threads = whole(),
})

types.Data = {
  bottoms = 0,
  is_input = true,
  fields = {
    transform_param = TRANSFORM,
    data_param = options.merge(SOURCE, {
      batch_size = count(),
      backend = schema.enum("LEVELDB", { "LEVELDB", "LMDB" }),
      force_encoded_color = false,
      prefetch = whole(),
      parser_threads = whole(),
    }),
  },
}

types.ImageData = {
  bottoms = 0,
  is_input = true,
  fields = {
    image_data_param = options.merge(SOURCE, {
      batch_size = count(1),
      root_folder = "",
      new_height = whole(0),
      new_width = whole(0),
      short_side = whole(0),
      is_color = true,
      dataset_share_per_node = message.refused "it is for several machines; delete it",
      label_type = schema.enum("IMAGE", { "NONE", "IMAGE", "PIXEL" }),
      ignore_label = message.integer(255),
      label_dim = count(), -- with the next two, the forks' names for the labels on a line
      label_size = count(),
      multilabel_num = count(),
    }),
  },
}

---@param block string
---@param fields dnn.proto.Schema
---@return dnn.caffe.LayerType
local function input(block, fields)
  return { bottoms = 0, is_input = true, fields = { [block] = fields } }
end

types.ImageSegData, types.ImageLabelmapData = types.ImageData, types.ImageData
types.MultilabelImageData, types.ImageDataMultilabel = types.ImageData, types.ImageData

types.DenseImageData = input(
  "dense_image_data_param",
  options.merge(
    types.ImageData.fields.image_data_param,
    { crop_height = whole(0), crop_width = whole(0) }
  )
)

types.HDF5Data =
  input("hdf5_data_param", { source = message.text(), batch_size = count(), shuffle = false })

types.WindowData = input(
  "window_data_param",
  options.merge(OLD_TRANSFORM, {
    source = message.text(),
    root_folder = "",
    batch_size = count(),
    fg_threshold = 0.5,
    bg_threshold = 0.5,
    fg_fraction = 0.25,
    context_pad = whole(0),
    crop_mode = "warp",
    cache_images = false,
  })
)

types.MemoryData = input(
  "memory_data_param",
  { batch_size = count(), channels = count(), height = count(), width = count() }
)

types.Input = input("input_param", { shape = list(schema.SHAPE) })

---@param layer dnn.proto.Message
---@return dnn.Shape[]
local function dummy_shapes(layer)
  local param = layer.dummy_data_param
  local listed = param.shape
  if #param.num == 0 then return geometry.top_shapes(layer, listed) end
  for i = 1, #layer.top do
    listed[i] = { dim = {} }
    for axis, name in ipairs { "num", "channels", "height", "width" } do
      listed[i].dim[axis] = param[name][i] or param[name][1] or 0
    end
  end
  return geometry.top_shapes(layer, listed)
end

types.DummyData = {
  bottoms = 0,
  fields = {
    dummy_data_param = {
      shape = list(schema.SHAPE),
      data_filler = list(schema.FILLER),
      num = list(count()),
      channels = list(count()),
      height = list(count()),
      width = list(count()),
    },
  },
  build = function(layer)
    local top_shapes, fillers = dummy_shapes(layer), layer.dummy_data_param.data_filler
    return function()
      local tops = {}
      for i, shape in ipairs(top_shapes) do
        tops[i] = create.zeros(shape)
        if fillers[1] then fill.blob(tops[i], fillers[i] or fillers[1]) end
      end
      return table.unpack(tops)
    end
  end,
}

return types
