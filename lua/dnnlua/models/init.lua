-- dnn.models: the zoo, and the nets of other tools.
local caffe = require "dnnlua.formats.caffe.model"
local cifar10_convnet = require "dnnlua.models.cifar10_convnet"
local errors = require "dnnlua.util.errors"
local mobilenetv2 = require "dnnlua.models.mobilenetv2"
local options = require "dnnlua.util.options"
local resnet = require "dnnlua.models.resnet"
local vgg = require "dnnlua.models.vgg"

local models = {}

---@class dnn.Model: dnn.Module
---@field input_shape dnn.Shape of one image
---@field class_count integer

---@type table<string, fun(classes?: integer): dnn.Model>
local ZOO = {
  cifar10_convnet = cifar10_convnet,
  mobilenetv2_100 = mobilenetv2,
  resnet18 = function(classes) return resnet { depths = { 2, 2, 2, 2 }, classes = classes } end,
  resnet50 = function(classes)
    return resnet { depths = { 3, 4, 6, 3 }, bottleneck = true, classes = classes }
  end,
  senet154 = function(classes)
    return resnet {
      depths = { 3, 8, 36, 3 },
      bottleneck = true,
      groups = 64,
      widen = 4,
      narrow_first = 2,
      squeeze_excite = true,
      deep_stem = true,
      shortcut_size = 3,
      classes = classes,
    }
  end,
  seresnext50_32x4d = function(classes)
    return resnet {
      depths = { 3, 4, 6, 3 },
      bottleneck = true,
      groups = 32,
      widen = 2,
      squeeze_excite = true,
      classes = classes,
    }
  end,
  vgg16 = function(classes) return vgg({ 2, 2, 3, 3, 3 }, classes) end,
}

---@return string[] names in alphabetical order
function models.list() return options.sorted_keys(ZOO) end

---A model on the default device: a new one from the zoo, a Caffe net or a DIGITS job.
---@param name string
---@param weights? string|table a caffemodel; it may be left out before the options
---@param given? { classes: integer? } by default those of the data set that it was designed for
---@return dnn.Model
function models.load(name, weights, given)
  local owner = "dnn.models.load"
  options.check(owner, "the name", name, "string")
  if type(weights) ~= "string" then
    weights, given = nil, weights or given
  end
  if not ZOO[name] and caffe.recognises(name) then
    return caffe.load(name, weights, options.read(owner, given, caffe.OPTIONS))
  end
  local settings = options.read(owner, given, { classes = { "count" } })
  if not ZOO[name] then
    errors.raise('there is no model "%s"; choose from %s', name, table.concat(models.list(), ", "))
  elseif weights then
    errors.raise("%s: %s takes no weights; a caffemodel goes with its prototxt", owner, name)
  end
  return ZOO[name](settings.classes)
end

return models
