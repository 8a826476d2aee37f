-- Darknet's files as models.
local Definition = require "dnnlua.interop.darknet.definition"
local Net = require "dnnlua.interop.darknet.net"
local console = require "dnnlua.util.console"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local shapes = require "dnnlua.graph.shape"
local weights = require "dnnlua.interop.darknet.weights"

local model = {}

---@class dnn.darknet.LoadOptions
---@field classes? integer replaces the head, if it has another number
---@field quiet? boolean
---@field any_classes? boolean the weights may be of the same net with another number of classes

model.OPTIONS = { classes = { "count" }, quiet = { "boolean", false } }

---@param path string
---@return boolean
function model.recognises(path)
  return path:lower():find "%.cfg$" ~= nil or path:lower():find "%.weights$" ~= nil
end

---The cfg of NAME.weights, or of a training's NAME_final.weights, if it lies beside that.
---@param path string
---@return string
local function cfg_beside(path)
  local stem = path:gsub("%.%a+$", "")
  for _, name in ipairs { stem, (stem:gsub("_%w+$", "")) } do
    if files.kind(name .. ".cfg") then return name .. ".cfg" end
  end
  return errors.raise(
    "%s does not describe its net; give the .cfg first, and then the weights",
    path
  ) --[[@as string]]
end

---@param path string a cfg, or weights that have one beside them
---@param weights_path? string
---@param settings dnn.darknet.LoadOptions
---@return dnn.darknet.Net
function model.load(path, weights_path, settings)
  if not weights_path and path:lower():find "%.weights$" then
    path, weights_path = cfg_beside(path), path
  end
  local definition = Definition.new(files.head(path), path)
  definition:print_warnings()
  local net = Net(definition)
  local count, others
  if weights_path then
    count, others = weights.load(net, weights_path, settings.any_classes)
  end
  if others then
    local message =
      "%s is for %d classes, and %s has %d; the layers that give them are newly initialised"
    console.tell(message, weights_path, others, path, net.class_count)
  elseif count and count < #definition.layers and not settings.quiet then
    local message = "%s has layers 0 to %d; those from %d on are newly initialised"
    console.tell(message, weights_path, count - 1, count)
  end
  if (settings.classes or net.class_count) ~= net.class_count then
    net:replace_head(settings.classes)
  end
  local beside = path:gsub("%.%a+$", ".names")
  local names = files.kind(beside) == "file" and delimited.names(beside) or {}
  if #names == net.class_count then net.classes = names end
  return net
end

---A net from a model file gets its methods back, if it still is what its cfg says.
---@param stored dnn.Model
---@return dnn.Model
function model.revive(stored)
  if stored.kind ~= "Darknet" or type(stored.cfg) ~= "string" then return stored end
  local net = Net(Definition.new(stored.cfg, "the model's cfg"))
  local own, paths = net:tensors()
  local given = stored:tensors(paths)
  for i, tensor in ipairs(own) do
    if not (given[i] and shapes.equal(given[i].shape, tensor.shape)) then return stored end
  end
  for _, layer in ipairs(net.definition.layers) do
    if layer.kind.tensors then net[layer.index] = stored[layer.index] end
  end
  net.classes, net.preprocessing = stored.classes, stored.preprocessing or net.preprocessing
  net.input_shape, net.task = stored.input_shape or net.input_shape, stored.task
  net.seen = math.tointeger(stored.seen) or 0
  return net
end

return model
