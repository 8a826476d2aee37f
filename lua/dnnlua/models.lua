-- dnn.models: the zoo, pretrained weights, and the nets of other tools.
local adapt = require "dnnlua.task.adapt"
local cache_features = require "dnnlua.task.cached_features"
local caffe = require "dnnlua.interop.caffe.read.model"
local classify = require "dnnlua.task.classify.classify"
local darknet = require "dnnlua.interop.darknet.model"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local export = require "dnnlua.interop.export"
local files = require "dnnlua.util.files"
local hub = require "dnnlua.zoo.hub"
local labels = require "dnnlua.data.labels"
local lora = require "dnnlua.nn.lora"
local model_file = require "dnnlua.model"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local pretrained = require "dnnlua.interop.pretrained"
local sets = require "dnnlua.task.sets"
local state_dict = require "dnnlua.interop.pretrained.state_dict"
local stored_caffe = require "dnnlua.interop.caffe.stored"
local torch = require "dnnlua.io.torch"
local weights = require "dnnlua.zoo.weights"
local zoo = require "dnnlua.zoo"

local models = {}

---@class dnn.Model: dnn.Module
---@field input_shape dnn.Shape of one image
---@field input_shapes? dnn.Shape[] of each input, if it has several
---@field class_count integer it is missing if the model has no head, and gives features
---@field classes? string[]
---@field preprocessing? dnn.Preprocessing
---@field task_of_loss? string|false the task that its own tool's loss shows; internal
---@field usual_preprocessing? fun(self, levels: table): table internal: its own tool's rules

---@class dnn.LoadOptions
---@field classes? integer|string[]|string a number for a new head, or names: a list or a file
---@field reinitialize? string[] layers that take nothing from a state dict or a caffemodel
---@field drop_path? number the rate of stochastic depth in the last block of a model of the zoo
---@field quiet? boolean do not say what was loaded
---@field dialect? "bvlc"|"nvcaffe" a prototxt's
---@field stages? string[] likewise
---@field level? integer likewise

local LOAD = "dnn.models.load"

local WEIGHT_OPTIONS = { reinitialize = { "table" }, quiet = { "boolean", false } }
local OPTIONS = options.merge(WEIGHT_OPTIONS, { classes = { "count" }, drop_path = { "fraction" } })
local STORED_OPTIONS = { classes = OPTIONS.classes, quiet = OPTIONS.quiet }

models.list = zoo.list
models.add_lora = lora.add
models.save = model_file.save
models.export = export.write
models.open_data = sets.open
models.adapt = adapt
models.set_drop_path = zoo.set_drop_path
models.recipe = zoo.recipe
models.cache_features = cache_features
models.classify = classify.files
models.classifier = classify.new

---@param path string
local function refuse_export(path)
  if path:lower():find "%.onnx$" then
    errors.raise("%s is for other runtimes; give the model that it was exported from", path)
  elseif path:lower():find "%.lua$" then
    errors.raise("%s is code, and no model file; dnn.models.save makes one of the net in it", path)
  end
end

---@param name string
---@param path? string of its weights
---@param settings dnn.LoadOptions
---@return dnn.Model
local function from_zoo(name, path, settings)
  if not path then
    return zoo.build(name, { num_classes = settings.classes, drop_path_rate = settings.drop_path })
  elseif not state_dict.has_extension(path) then
    errors.raise(
      "%s: %s takes .safetensors or .pth; a caffemodel goes with its prototxt",
      LOAD,
      name
    )
  end
  return pretrained.from_file(path, settings, name)
end

---@param name string
---@param settings dnn.LoadOptions
---@return dnn.Model
local function from_hub(name, settings)
  local tagged = name:match "^([%w_]+)%."
  local repository = hub.repository(zoo.has(tagged) and "timm/" .. name or name)
  local owner = repository and repository.id:match "^[^/]+"
  if not repository or owner ~= "timm" and files.kind(name:match "^[^/]+") then
    if name:find "/" then errors.raise("%s: no such file or folder", name) end
    errors.raise('there is no model, file or folder "%s"; %s', name, zoo.advice(name))
  end
  return pretrained.from_hub(repository --[[@as dnn.hub.Repository]], settings)
end

---@param file string
---@param path? string of other weights
---@param settings { classes: integer? }
---@return dnn.Model
local function from_model_file(file, path, settings)
  if path then errors.raise("%s: %s has its own weights; leave out %s", LOAD, file, path) end
  local net = darknet.revive(stored_caffe.revive(model_file.load(file)))
  if (settings.classes or net.class_count) ~= net.class_count then
    net:replace_head(settings.classes)
  end
  return net
end

---@param name string
---@param path? string
---@param given table
---@return dnn.Model
local function from_anywhere(name, path, given)
  if path then torch.refuse_t7(path) end
  if zoo.has(name) then return from_zoo(name, path, options.read(LOAD, given, OPTIONS)) end
  torch.refuse_t7(name)
  if files.kind(name) == "file" then refuse_export(name) end
  if darknet.recognises(name) then
    return darknet.load(name, path, options.read(LOAD, given, darknet.OPTIONS))
  end
  local stored = model_file.find(name)
  if stored then return from_model_file(stored, path, options.read(LOAD, given, STORED_OPTIONS)) end
  local file = pretrained.find(name)
  if not file and caffe.recognises(name) then
    return caffe.load(name, path, options.read(LOAD, given, caffe.OPTIONS))
  end
  if path then errors.raise("%s: %s has its own weights; leave out %s", LOAD, name, path) end
  local settings = options.read(LOAD, given, OPTIONS)
  return file and pretrained.from_file(file, settings) or from_hub(name, settings)
end

---A model on the default device.
---@param name string in the zoo or on the hub; or a file or folder
---@param path? string|table of weights, for the zoo, a prototxt or a cfg; it may be left out
---@param given? dnn.LoadOptions
---@return dnn.Model
function models.load(name, path, given)
  options.check(LOAD, "the name", name, "string")
  if type(path) ~= "string" then
    path, given = nil, path or given
  end
  local settings = options.merge(options.check(LOAD, "its options", given or {}, "table"))
  local names = settings.classes
  if type(names) == "string" then names = delimited.names(names) end
  if type(names) ~= "table" then return from_anywhere(name, path, settings) end
  settings.classes = nil
  local net = from_anywhere(name, path, settings)
  if net.architecture and not net.class_count then
    errors.raise("%s has no head, so it has no classes to name; fine-tune it first", name)
  end
  net.class_count = net.class_count or #names
  labels.expect_names(names, net.class_count, name)
  model_file.expect_class_order(net, names)
  net.classes = labels.names(LOAD, names, 0)
  return net
end

---Copies the tensors of a state dict into any net, by their paths.
---@param net dnn.Module
---@param path string
---@param given? { reinitialize: string[]?, quiet: boolean? }
---@return dnn.LoadReport
function models.load_weights(net, path, given)
  local owner = "dnn.models.load_weights"
  local settings = options.read(owner, given, WEIGHT_OPTIONS)
  if not nn.is_module(net) then errors.raise("%s takes a net, and then a file", owner) end
  torch.refuse_t7(options.check(owner, "the path", path, "string"))
  if not state_dict.has_extension(path) then
    errors.raise("%s: %s must end in .safetensors, .pth, .pt or .bin", owner, path)
  end
  local stored = state_dict.load(path)
  stored = #net:modules "module" == 0 and weights.plain_names(stored) or stored
  local report = weights.copy(net, stored, path, settings.reinitialize)
  if not settings.quiet then weights.print(report, path) end
  return report
end

return models
