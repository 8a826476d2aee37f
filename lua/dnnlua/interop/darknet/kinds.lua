-- What each section of a cfg means: its keys, its output's shape, and its module.
local DropBlock = require "dnnlua.interop.darknet.drop_block"
local heads = require "dnnlua.interop.darknet.heads"
local joins = require "dnnlua.interop.darknet.joins"
local modules = require "dnnlua.interop.darknet.modules"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local sections = require "dnnlua.interop.darknet.sections"
local shapes = require "dnnlua.graph.shape"
local weighted = require "dnnlua.interop.darknet.weighted"

---The net up to a layer, which is the last in the list.
---@class dnn.darknet.Context
---@field layers dnn.darknet.Layer[]
---@field input dnn.Shape
---@field is_last boolean nothing but a [cost] follows

---@alias dnn.darknet.Plan
---| fun(keys: table, input: dnn.Shape, section: dnn.darknet.Section, net: dnn.darknet.Context): ...

---@class dnn.darknet.Kind: dnn.darknet.Schema
---@field plan dnn.darknet.Plan gives the layer's `shape` and `make`
---@field tensors? fun(module: dnn.Module): dnn.Tensor[] in the order of a .weights file
---@field size_key? string sets the number of outputs, if the layer has filters
---@field is_head? boolean it ends one of a detector's heads
---@field sources_key? string lists the layers that it reads
---@field takes_vectors? boolean

---@type table<string, dnn.darknet.Kind>
local KINDS = options.merge(weighted.KINDS, joins, heads)

---@param shape dnn.Shape
---@return string
local function sides(shape) return ("%dx%d"):format(shape[3], shape[2]) end

local WINDOW = {
  stride = { "count", 1 },
  stride_x = { "count" },
  stride_y = { "count" },
  size = { "count" },
  padding = { "whole" },
}

---@param keys table of a WINDOW
---@return integer[] { down, across }
local function stride_of(keys) return { keys.stride_y or keys.stride, keys.stride_x or keys.stride } end

---@param keys table of a WINDOW
---@param input dnn.Shape
---@param stride integer[]
---@param Pool fun(size: integer, stride: integer[], padding: integer): dnn.Module
---@return dnn.Shape
---@return fun(): dnn.Module
local function plan_pool(keys, input, stride, Pool)
  local size = keys.size or keys.stride
  local padding, shape = keys.padding or size - 1, { input[1] }
  for axis = 1, 2 do
    shape[axis + 1] = (input[axis + 1] + padding - size) // stride[axis] + 1
  end
  return shape, function() return Pool(size, stride, padding) end
end

KINDS.maxpool = {
  keys = options.merge(WINDOW, {
    antialiasing = { "whole", 0 },
    maxpool_depth = { "boolean", false },
    out_channels = { "count", 1 },
  }),
  fixed = { maxpool_zero_nonmax = 0 },
  plan = function(keys, input, section)
    if keys.maxpool_depth then
      local channels = keys.out_channels
      if input[1] % channels ~= 0 then
        section:reject("out_channels", "out_channels must divide the input's %d", input[1])
      end
      return shapes.with(input, 1, channels), function() return modules.ChannelMax(channels) end
    end
    if keys.antialiasing == 0 then
      return plan_pool(keys, input, stride_of(keys), modules.MaxPool)
    end
    local dense, make = plan_pool(keys, input, { 1, 1 }, modules.MaxPool)
    local shape, make_blur = weighted.plan_blur(keys.antialiasing, dense, stride_of(keys))
    return shape, function() return nn.Sequential { make(), make_blur() } end
  end,
}

KINDS.local_avgpool = {
  keys = WINDOW,
  plan = function(keys, input) return plan_pool(keys, input, stride_of(keys), modules.LocalAvgPool) end,
}

KINDS.avgpool = {
  keys = {},
  plan = function(_, input) return { input[1], 1, 1 }, nn.GlobalAvgPool end,
}

KINDS.empty = {
  takes_vectors = true,
  keys = {},
  plan = function(_, input) return input, nn.Identity end,
}

KINDS.activation = {
  takes_vectors = true,
  keys = { activation = weighted.activation_key "linear" },
  plan = function(keys, input)
    return input,
      function() return weighted.activate(nn.Sequential { nn.Identity() }, keys.activation) end
  end,
}

---[reorg3d] moves each block of pixels into channels, or back. YOLOv2's [reorg] does the same to
---its input's numbers as if they had another shape, and the published weights depend on that.
---@param is_old boolean
---@return dnn.darknet.Kind
local function reorg(is_old)
  local function plan(keys, input, section)
    local stride, is_scrambled = keys.stride, is_old ~= keys.reverse
    local channels, height, width = table.unpack(input)
    local block = 1.0 * stride * stride -- as a float, it cannot overflow
    local divisor = (is_scrambled and block or 1) * (keys.reverse and block or 1)
    if
      channels % divisor ~= 0
      or not keys.reverse and (height % stride ~= 0 or width % stride ~= 0)
    then
      local message = "stride=%d does not fit an input of %s with %d channels"
      section:reject("stride", message, stride, sides(input), channels)
    end
    local shape = { channels * stride * stride, height // stride, width // stride }
    if keys.reverse then
      shape = { channels // (stride * stride), height * stride, width * stride }
    end
    return shape, function() return modules.Reorg(stride, keys.reverse, is_scrambled) end
  end
  return { keys = { stride = { "count", 1 }, reverse = { "boolean", false } }, plan = plan }
end

KINDS.reorg, KINDS.reorg3d = reorg(true), reorg(false)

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
  keys = {
    probability = { "fraction", 0.2 },
    dropblock = { "boolean", false },
    dropblock_size_abs = { "whole", 0 },
    dropblock_size_rel = { "amount", 0 },
  },
  plan = function(keys, input)
    return input,
      function()
        if not keys.dropblock then return nn.Dropout(keys.probability) end
        return DropBlock(keys.probability, keys.dropblock_size_abs, keys.dropblock_size_rel)
      end
  end,
}

KINDS.crop = {
  keys = {
    crop_height = { "count", 1 },
    crop_width = { "count", 1 },
    flip = { "boolean", false },
    noadjust = { "boolean", false },
    saturation = sections.COLOUR_FACTOR,
    exposure = sections.COLOUR_FACTOR,
    shift = { "amount", 0 },
  },
  fixed_in_training = { angle = 0 },
  plan = function(keys, input, section)
    local shape = { input[1], keys.crop_height, keys.crop_width }
    if shape[2] > input[2] or shape[3] > input[3] then
      section:reject(nil, "a crop of %s does not fit into %s", sides(shape), sides(input))
    end
    local colours = { saturation = keys.saturation, exposure = keys.exposure, shift = keys.shift }
    return shape,
      function() return modules.Crop({ shape[2], shape[3] }, keys.flip, not keys.noadjust, colours) end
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
  keys = {
    scale = { "number", 1 },
    type = { { "sse", "masked", "smooth" }, "sse", otherwise = "sse" },
  },
  ignored = "ratio",
  plan = function(_, input) return input, nn.Identity end,
}

return KINDS
