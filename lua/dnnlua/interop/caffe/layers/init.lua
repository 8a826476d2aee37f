-- The layer types that a prototxt can name.
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local schema = require "dnnlua.interop.caffe.schema"
local skeleton = require "dnnlua.interop.caffe.layers.skeleton"

local layers = {}

---Gets the shapes of the layer's bottoms. A second result, `function(module, ...)`, says how the
---module is called on them.
---@alias dnn.caffe.Builder fun(layer: dnn.proto.Message, ...: dnn.Shape): any, function?

---@class dnn.caffe.LayerType
---@field build? dnn.caffe.Builder gives a module, or a function of tensors
---@field fields? dnn.proto.Schema the blocks that it adds to a layer
---@field bottoms? integer|integer[] how many it takes, or the least and the most
---@field is_loss? boolean its first top counts in the loss unless the file says otherwise
---@field is_registered? boolean it is a user's own
---@field is_input? boolean its tops come from outside the net
---@field open? dnn.caffe.Opener of an input's data, unless job/sources knows the type
---@field data? fun(layer: dnn.proto.Message, phase: string): function, integer? a user's input
---@field eager? boolean its tops' shapes or its work depend on numbers, so it cannot be compiled

---@type table<string, dnn.caffe.LayerType>
local TYPES = {}

schema.LAYER.python_param = { module = "", layer = "", param_str = "", share_in_parallel = false }

---@param name string
---@param kind dnn.caffe.LayerType
local function add(name, kind)
  TYPES[name] = kind
  for block, fields in pairs(kind.fields or {}) do
    schema.LAYER[block] = fields
  end
end

-- stylua: ignore
local GROUPS = {
  "inputs", "weighted", "norms", "pooling", "pointwise", "shaping", "resizing", "recurrent", "losses",
  "fork_losses", "margins", "regions", "tiles", "flat_lstm", "crf", "accuracy", "ssd",
}
for _, group in ipairs(GROUPS) do
  for name, kind in pairs(require("dnnlua.interop.caffe.layers." .. group)) do
    add(name, kind)
  end
end
add("HDF5Output", require("dnnlua.interop.caffe.layers.hdf5_output").layer)

---@class dnn.caffe.OwnLayer Give either `build` or `data`.
---@field build? function gets the layer and its bottoms' shapes, and gives a function or a module
---@field data? function gets the layer and the phase, and gives a function that makes each batch
---@field fields? table the blocks that it adds to a layer, with their fields' defaults
---@field is_loss? boolean its first top has a loss_weight of 1 by default
---@field eager? boolean it reads its bottoms' numbers in Lua, so its net cannot be compiled

local OWN_LAYER = {
  build = { "function" },
  data = { "function" },
  fields = { "table" },
  is_loss = { "boolean" },
  eager = { "boolean" },
}

---Adds a layer type, or replaces one. A Python layer's name is "module.Layer".
---@param name string
---@param given dnn.caffe.OwnLayer
function layers.register(name, given)
  local owner = "dnn.caffe.register"
  local kind = options.read(owner, given, OWN_LAYER)
  if (kind.build == nil) == (kind.data == nil) then
    errors.raise('%s needs either the option "build" or "data"', owner)
  end
  kind.is_registered, kind.is_input = true, kind.data ~= nil
  kind.bottoms = kind.is_input and 0 or { 0, math.maxinteger }
  add(options.check(owner, "the type's name", name, "string"), kind)
end

---The name under which a layer's type is registered.
---@param layer dnn.proto.Message
---@return string
function layers.name_of(layer)
  local python = layer.python_param
  if layer.type ~= "Python" or TYPES.Python then return layer.type end
  return python.module .. "." .. python.layer
end

---@param layer dnn.proto.Message
---@return boolean
function layers.is_known(layer) return TYPES[layers.name_of(layer)] ~= nil end

---A type that differs by more than a slip of the pen is another fork's, however alike they sound.
---@param name string
---@return string?
local function misspelt(name)
  local function plain(word) return (word:lower():gsub("_", "")) end
  for _, known in ipairs(options.sorted_keys(TYPES)) do
    if errors.distance(plain(name), plain(known)) <= (#name > 5 and 1 or 0) then return known end
  end
end

---@param missing dnn.proto.Message[] layers whose types are not known; the first is named
function layers.refuse(missing)
  local layer = missing[1]
  local problem = ('has the type "%s", which is not supported'):format(layer.type)
  local meant = layer.type ~= "Python" and misspelt(layer.type)
  if layer.type == "Python" then
    problem = ('is the Python layer "%s", which cannot run here'):format(layers.name_of(layer))
  elseif meant then
    problem = ('%s; did you mean "%s"? If not'):format(problem, meant)
  end
  skeleton.raise(missing, layers.name_of, problem .. (meant and "," or ";"))
end

---@param layer dnn.proto.Message
---@return dnn.caffe.LayerType
function layers.find(layer)
  if not layers.is_known(layer) then layers.refuse { layer } end
  return TYPES[layers.name_of(layer)]
end

return layers
