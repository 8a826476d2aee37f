-- Reads a cfg's sections as layers, and works out their shapes. kinds.lua lists their kinds.
local KINDS = require "dnnlua.interop.darknet.kinds"
local options = require "dnnlua.util.options"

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
---@field yolo? dnn.YoloOptions if it is a head
---@field shares? dnn.darknet.Layer the convolution whose weights it uses

local OTHER_NAMES = {
  conv = "convolutional",
  conn = "connected",
  max = "maxpool",
  avg = "avgpool",
  local_avg = "local_avgpool",
  soft = "softmax",
  silence = "empty",
}

---What any layer may have.
---@type dnn.darknet.Schema
local COMMON = {
  keys = { learning_rate = { "amount", 1 }, stopbackward = { "whole", 0 } },
  ignored = "stream wait_stream",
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

---@param section dnn.darknet.Section
---@param index integer
---@return dnn.darknet.Layer layer without its shapes
local function read_layer(section, index)
  local name = OTHER_NAMES[section.name] or section.name
  local kind = KINDS[name]
  if not kind then
    local message = "[%s] is not supported; the layers are %s"
    section:reject(nil, message, name, table.concat(options.sorted_keys(KINDS), ", "))
  end
  ---@type table<string, any>
  local schema = { ignored = COMMON.ignored .. " " .. (kind.ignored or "") }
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

---Adds the sources that Darknet finds after a stray comma, as in "layers=-1 # was -1, 8". It
---cannot run with one of another size, so then the line holds as it was meant.
---@param layer dnn.darknet.Layer the last of them
---@param layers dnn.darknet.Layer[]
local function add_strays(layer, layers)
  local key, first, strays = layer.kind.sources_key, layer.inputs[1], {} ---@cast key string
  for i, given in ipairs(layer.section:strays(key, #layer.keys[key])) do
    local other = layers[(given < 0 and layer.index + given or given) + 1]
    local shape = other and other.shape
    if not shape or shape[2] ~= first[2] or shape[3] ~= first[3] then return end
    strays[i] = other
  end
  for _, other in ipairs(strays) do
    table.insert(layer.sources, other.index)
    table.insert(layer.inputs, other.shape)
    local message = "as in Darknet, every comma of this line counts, so layer %d is read too"
    layer.section:warn(key, message, other.index)
  end
end

---@param layer dnn.darknet.Layer
local function check_sizes(layer)
  local section = layer.section
  if math.min(table.unpack(layer.shape)) < 1 then
    local _, height, width = table.unpack(layer.inputs[1])
    section:reject("size", "the window is too large for its input of %dx%d", width, height)
  elseif math.max(layer.keys.size or 1, layer.keys.stride or 1) > LONGEST_WINDOW then
    section:reject(nil, "its size or stride is over the limit of %d", LONGEST_WINDOW)
  elseif 1.0 * layer.shape[1] * layer.shape[2] * layer.shape[3] > LARGEST_OUTPUT then
    section:reject(nil, "its output is over the limit of 2^36 elements")
  end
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
    if layer.name == "route" or layer.name == "shortcut" then add_strays(layer, layers) end
    local is_last = i == #list or i == #list - 1 and list[#list].name == "cost"
    layer.shape, layer.make = layer.kind.plan(
      layer.keys,
      layer.inputs[1],
      section,
      { layers = layers, input = input, is_last = is_last }
    )
    check_sizes(layer)
  end
  return layers
end
