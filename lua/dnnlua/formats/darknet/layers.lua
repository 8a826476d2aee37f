-- What each section of a cfg means: its keys, its output's shape, and its module.
local modules = require "dnnlua.formats.darknet.modules"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.compile.shape"
local weighted = require "dnnlua.formats.darknet.weighted"
local yolo = require "dnnlua.detection.yolo"

---A layer of a cfg. Shapes are { C, H, W }, also those of vectors.
---@class dnn.darknet.Layer
---@field index integer from 0
---@field name string its kind's
---@field kind dnn.darknet.Kind
---@field section dnn.darknet.Section
---@field keys table
---@field sources integer[] the layers that it reads; -1 is the net's input
---@field inputs dnn.Shape[] theirs
---@field shape dnn.Shape
---@field make fun(): dnn.Module

---The net up to a layer, which is the last in the list.
---@class dnn.darknet.Context
---@field layers dnn.darknet.Layer[]
---@field input dnn.Shape
---@field is_last boolean nothing but a [cost] follows

---@alias dnn.darknet.Plan
---| fun(keys: table, input: dnn.Shape, section: dnn.darknet.Section, net: dnn.darknet.Context): ...

---@class dnn.darknet.Kind: dnn.darknet.Schema
---@field plan dnn.darknet.Plan gives the layer's `shape` and `make`
---@field size_key? string sets the number of outputs, if the layer has weights
---@field sources_key? string lists the layers that it reads
---@field takes_vectors? boolean

---@type table<string, dnn.darknet.Kind>
local KINDS = { convolutional = weighted.convolutional, connected = weighted.connected }

local SHORT_NAMES =
  { conv = "convolutional", conn = "connected", max = "maxpool", avg = "avgpool", soft = "softmax" }

---What any layer may have.
---@type dnn.darknet.Schema
local COMMON = {
  keys = { learning_rate = { "amount", 1 }, stopbackward = { "whole", 0 } },
  idle = "stream wait_stream",
  fixed = { dontload = 0, dontloadscales = 0 },
  fixed_in_training = {
    clip = 0,
    onlyforward = 0,
    dont_update = 0,
    burnin_update = 0,
    train_only_bn = 0,
  },
}

local LONGEST_WINDOW, LARGEST_OUTPUT = 1 << 24, 1 << 36

local SOURCES = { "integer", required = true, is_list = true }

---@param shape dnn.Shape
---@return string
local function sides(shape) return ("%dx%d"):format(shape[3], shape[2]) end

---@param layer dnn.darknet.Layer
---@return string? mismatch between the sizes of its inputs
local function find_mismatch(layer)
  local first = sides(layer.inputs[1])
  for i, shape in ipairs(layer.inputs) do
    if sides(shape) ~= first then
      local message = "layer %d is %s, but layer %d is %s"
      return message:format(layer.sources[1], first, layer.sources[i], sides(shape))
    end
  end
  return nil
end

KINDS.maxpool = {
  keys = {
    stride = { "count", 1 },
    stride_x = { "count" },
    stride_y = { "count" },
    size = { "count" },
    padding = { "whole" },
  },
  idle = "out_channels",
  fixed = { maxpool_depth = 0, antialiasing = 0, maxpool_zero_nonmax = 0 },
  plan = function(keys, input)
    local size, stride =
      keys.size or keys.stride, { keys.stride_y or keys.stride, keys.stride_x or keys.stride }
    local padding, shape = keys.padding or size - 1, { input[1] }
    for axis = 1, 2 do
      shape[axis + 1] = (input[axis + 1] + padding - size) // stride[axis] + 1
    end
    return shape, function() return modules.MaxPool(size, stride, padding) end
  end,
}

KINDS.avgpool = {
  keys = {},
  plan = function(_, input) return { input[1], 1, 1 }, nn.GlobalAvgPool end,
}

KINDS.route = {
  sources_key = "layers",
  keys = { layers = SOURCES, groups = { "count", 1 }, group_id = { "whole", 0 } },
  plan = function(keys, input, section, context)
    local layer, groups, channels = context.layers[#context.layers], keys.groups, 0
    local mismatch = find_mismatch(layer)
    if mismatch then
      section:reject(
        "layers",
        "%s, and they must match; are width and height multiples of 32?",
        mismatch
      )
    elseif keys.group_id >= groups then
      section:reject("group_id", "group_id must be below groups, which is %d", groups)
    end
    for _, shape in ipairs(layer.inputs) do
      if shape[1] % groups ~= 0 then
        section:reject("groups", "%d groups must divide %d channels", groups, shape[1])
      end
      channels = channels + shape[1] // groups
    end
    return shapes.with(input, 1, channels),
      function() return modules.Route(groups, keys.group_id) end
  end,
}

KINDS.shortcut = {
  sources_key = "from",
  keys = { from = SOURCES, activation = { weighted.ACTIVATIONS, "linear" } },
  idle = "weights_normalization",
  fixed = { weights_type = "none" },
  plan = function(keys, input, section, context)
    local mismatch = find_mismatch(context.layers[#context.layers])
    if mismatch then
      local message = "%s: %s; their pixels are matched by a stride, as in the first Darknet"
      table.insert(section.warnings, message:format(section:place "from", mismatch))
    end
    return input,
      function()
        return weighted.activate(nn.Sequential():add(modules.Add(), "sum"), keys.activation)
      end
  end,
}

-- A negative stride shrinks, by summing each block.
KINDS.upsample = {
  keys = { stride = { "integer", 2 }, scale = { "number", 1 } },
  plan = function(keys, input, section)
    local stride, shrinks = math.abs(keys.stride), keys.stride < 0
    if stride == 0 or shrinks and (input[2] % stride ~= 0 or input[3] % stride ~= 0) then
      section:reject("stride", "stride=%d does not fit an input of %s", keys.stride, sides(input))
    end
    local function resized(side) return shrinks and side // stride or side * stride end
    local scale = keys.scale * (shrinks and stride * stride or 1)
    return { input[1], resized(input[2]), resized(input[3]) }, function()
      local layer = shrinks and nn.AvgPool2d(stride) or nn.Upsample(stride)
      return scale == 1 and layer or nn.Sequential { function(x) return x * scale end, layer }
    end
  end,
}

KINDS.dropout = {
  takes_vectors = true,
  keys = { probability = { "fraction", 0.2 } },
  idle = "dropblock_size_rel dropblock_size_abs",
  fixed_in_training = { dropblock = 0 },
  plan = function(keys, input)
    return input, function() return nn.Dropout(keys.probability) end
  end,
}

KINDS.crop = {
  keys = {
    crop_height = { "count", 1 },
    crop_width = { "count", 1 },
    flip = { "boolean", false },
    noadjust = { "boolean", false },
  },
  fixed_in_training = { angle = 0, saturation = 1, exposure = 1, shift = 0 },
  plan = function(keys, input, section)
    local shape = { input[1], keys.crop_height, keys.crop_width }
    if shape[2] > input[2] or shape[3] > input[3] then
      section:reject(nil, "a crop of %s does not fit into %s", sides(shape), sides(input))
    end
    return shape,
      function() return modules.Crop({ shape[2], shape[3] }, keys.flip, not keys.noadjust) end
  end,
}

KINDS.softmax = {
  takes_vectors = true,
  keys = { groups = { "count", 1 }, temperature = { "positive", 1 } },
  fixed = { tree = false, spatial = 0 },
  fixed_in_training = { groups = 1, noloss = 0 },
  plan = function(keys, input, section, context)
    local count, is_last = shapes.count(input), context.is_last
    if count % keys.groups ~= 0 then
      section:reject("groups", "%d groups must divide %d inputs", keys.groups, count)
    end
    if not is_last then
      section.obstacle = section:place() .. ": a [softmax] can be trained only at the end of a net"
    end
    return { count, 1, 1 }, function()
      return modules.Softmax(keys.groups, keys.temperature, is_last)
    end
  end,
}

KINDS.cost = {
  takes_vectors = true,
  keys = { scale = { "number", 1 } },
  fixed_in_training = { type = "sse", ratio = 0 },
  plan = function(_, input) return input, nn.Identity end,
}

---@param keys table
---@param section dnn.darknet.Section
---@return number[][] anchors
---@return integer[] mask from 1
local function read_anchors(keys, section)
  local numbers, anchors, mask = keys.anchors, {}, {}
  if #numbers < 2 * keys.num then
    section:reject(
      "anchors",
      "num=%d needs %d numbers in anchors=, not %d",
      keys.num,
      2 * keys.num,
      #numbers
    )
  end
  for i = 1, keys.num do
    anchors[i] = { numbers[2 * i - 1], numbers[2 * i] }
  end
  for i = 1, keys.mask and #keys.mask or keys.num do
    mask[i] = keys.mask and keys.mask[i] + 1 or i
    if mask[i] > keys.num then
      section:reject(
        "mask",
        "the mask has %d, but num=%d allows 0 to %d",
        mask[i] - 1,
        keys.num,
        keys.num - 1
      )
    end
  end
  return anchors, mask
end

---@param head dnn.YoloOptions
---@param input dnn.Shape
---@param layers dnn.darknet.Layer[]
local function check_filters(head, input, layers)
  local needed, own = yolo.channels(head, head.classes), layers[#layers].section
  if input[1] == needed then return end
  local before = layers[#layers - 1] or layers[#layers]
  local message =
    "%d channels go into the [yolo] at line %d, which needs (%d classes + 5) x %d anchors; set filters=%d"
  before.section:reject("filters", message, input[1], own.line, head.classes, #head.mask, needed)
end

KINDS.yolo = {
  keys = options.merge(yolo.OPTIONS, {
    classes = { "count", 20 },
    num = { "count", 1 },
    anchors = { "positive", required = true, is_list = true },
    mask = { "whole", is_list = true },
    max = { "count", 200 },
    jitter = { "fraction", 0.2 },
    resize = { "positive", 1 },
    random = { "amount", 0 },
    nms_kind = { { "default", "greedynms", "diounms" }, "default" },
    beta_nms = { "positive", 0.6 },
  }),
  idle = [[cls_normalizer show_details track_history_size sim_thresh dets_for_track dets_for_show
    track_ciou_norm embedding_layer]],
  fixed_in_training = {
    truth_thresh = 1,
    focal_loss = 0,
    iou_thresh_kind = "iou",
    counters_per_class = false,
    map = false,
  },
  plan = function(keys, input, section, context)
    local head = {}
    for name in pairs(yolo.OPTIONS) do
      head[name] = keys[name]
    end
    head.anchors, head.mask = read_anchors(keys, section)
    keys.mask = head.mask
    head.stride = { context.input[2] / input[2], context.input[3] / input[3] }
    head.nms_beta = ({ greedynms = 0.6, diounms = keys.beta_nms })[keys.nms_kind]
    check_filters(head, input, context.layers)
    return input, function() return yolo.Layer(head) end
  end,
}
KINDS.yolo.keys.stride, KINDS.yolo.keys.nms_beta = nil, nil -- they follow from the others

---@param section dnn.darknet.Section
---@param index integer
---@return dnn.darknet.Layer layer without its shapes
local function read_layer(section, index)
  local name = SHORT_NAMES[section.name] or section.name
  local kind = KINDS[name]
  if not kind then
    section:reject(
      nil,
      "[%s] is not supported; the layers are %s",
      name,
      table.concat(options.sorted_keys(KINDS), ", ")
    )
  end
  ---@type table<string, any>
  local schema = { idle = COMMON.idle .. " " .. (kind.idle or "") }
  for _, part in ipairs { "keys", "fixed", "fixed_in_training" } do
    schema[part] = options.merge(COMMON[part] --[[@as table]], kind[part] --[[@as table?]] or {})
  end
  local keys, sources = section:read(schema), { name ~= "route" and index - 1 or nil }
  for _, given in ipairs(keys[kind.sources_key] or {}) do
    local source = given < 0 and index + given or given
    if source < 0 or source >= index then
      section:reject(kind.sources_key, "%d names no earlier layer; this is layer %d", given, index)
    end
    sources[#sources + 1] = source
  end
  return {
    index = index,
    name = name,
    kind = kind,
    section = section,
    keys = keys,
    sources = sources,
  }
end

---@param list dnn.darknet.Section[] all after [net]
---@param input dnn.Shape
---@return dnn.darknet.Layer[]
return function(list, input)
  local layers = {}
  for i, section in ipairs(list) do
    local layer = read_layer(section, i - 1)
    layers[i], layer.inputs = layer, {}
    for j, source in ipairs(layer.sources) do
      layer.inputs[j] = source < 0 and input or layers[source + 1].shape
    end
    local is_last = i == #list or i == #list - 1 and list[#list].name == "cost"
    layer.shape, layer.make = layer.kind.plan(
      layer.keys,
      layer.inputs[1],
      section,
      { layers = layers, input = input, is_last = is_last }
    )
    if math.min(table.unpack(layer.shape)) < 1 then
      section:reject("size", "the window is too large for its input of %s", sides(layer.inputs[1]))
    elseif math.max(layer.keys.size or 1, layer.keys.stride or 1) > LONGEST_WINDOW then
      section:reject(nil, "its size or stride is over the limit of %d", LONGEST_WINDOW)
    elseif 1.0 * layer.shape[1] * layer.shape[2] * layer.shape[3] > LARGEST_OUTPUT then
      section:reject(nil, "its output is over the limit of 2^36 elements")
    end
  end
  return layers
end
