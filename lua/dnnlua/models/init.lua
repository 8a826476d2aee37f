-- dnn.models: the zoo.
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

---A newly initialised model, on the default device.
---@param name string
---@param given? { classes: integer? } by default those of the data set that it was designed for
---@return dnn.Model
function models.load(name, given)
  options.check("dnn.models.load", "the name", name, "string")
  local settings = options.read("dnn.models.load", given, { classes = { "count" } })
  if not ZOO[name] then
    errors.raise('there is no model "%s"; choose from %s', name, table.concat(models.list(), ", "))
  end
  return ZOO[name](settings.classes)
end

return models
