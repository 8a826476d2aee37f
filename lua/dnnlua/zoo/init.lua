-- The architectures that are known by name. But for SINGA's net, the names are timm's.
local blank = require "dnnlua.nn.blank"
local errors = require "dnnlua.util.errors"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local parts = require "dnnlua.zoo.parts"
local shapes = require "dnnlua.graph.shape"

local zoo = {}

---@type dnn.Family[]
local FAMILIES = {
  require "dnnlua.zoo.cifar10_convnet",
  require "dnnlua.zoo.convnext",
  require "dnnlua.zoo.densenet",
  require "dnnlua.zoo.efficientnet",
  require "dnnlua.zoo.mobilenet",
  require "dnnlua.zoo.regnet",
  require "dnnlua.zoo.resnet",
  require "dnnlua.zoo.swin",
  require "dnnlua.zoo.vgg",
  (require "dnnlua.zoo.vit"),
}

---@type table<string, dnn.Family>
local FAMILY_OF = {}
for _, family in ipairs(FAMILIES) do
  for name in pairs(family.variants) do
    FAMILY_OF[name] = family
  end
end

---@return string[] names in alphabetical order
function zoo.list() return options.sorted_keys(FAMILY_OF) end

---@param name? string
---@return boolean
function zoo.has(name) return FAMILY_OF[name] ~= nil end

---@param name string that is not in the zoo
---@return string advice
function zoo.advice(name)
  local meant = errors.nearest(name, zoo.list())
  return ('the nearest name in the zoo is "%s", and dnn.models.list() gives all'):format(meant)
end

---@param name string
---@return table<string, dnn.OptionSpec> spec of what a config may change
function zoo.options(name) return options.merge(parts.OPTIONS, FAMILY_OF[name].options) end

---@param name string
---@param changes? table
---@return dnn.Plan
function zoo.plan(name, changes)
  local defaults = options.read(name, {}, zoo.options(name))
  return options.merge(defaults, FAMILY_OF[name].variants[name], changes or {})
end

---@param name string
---@param changes? table to its plan
---@return dnn.Model
function zoo.build(name, changes)
  local plan = zoo.plan(name, changes)
  local net = FAMILY_OF[name].build(plan) --[[@as dnn.Model]]
  net.input_shape = { plan.in_chans, table.unpack(options.pair(plan.img_size)) }
  if plan.num_classes > 0 then net.class_count = plan.num_classes end
  net.architecture, net.plan_changes = name, changes
  return net
end

---@param name string
---@return string path of its last layer
function zoo.head(name) return FAMILY_OF[name].head end

---@param net dnn.Module
---@return dnn.Module[] blocks those that can skip their work at random
local function residual_blocks(net)
  local blocks = {}
  for _, layer in ipairs(net:modules()) do
    if type(layer.is_residual) == "function" and layer:is_residual() then
      table.insert(blocks, layer)
    end
  end
  return blocks
end

---Gives a model of the zoo stochastic depth, which rises evenly from 0 in its first block.
---@param net dnn.Module
---@param rate number of the last block
---@return dnn.Module net
function zoo.set_drop_path(net, rate)
  local owner = "dnn.models.set_drop_path"
  if not nn.is_module(net) then errors.raise("%s takes a net, and then a rate", owner) end
  options.check(owner, "the rate", rate, "fraction")
  local blocks = residual_blocks(net)
  if #blocks == 0 then
    errors.raise "drop path needs the residual blocks of a model of the zoo, and not its saved file"
  end
  for i, block in ipairs(blocks) do
    block.drop_path = parts.drop_path(rate * (i - 1) / math.max(#blocks - 1, 1))
    if block.drop_path then block.drop_path:train(block.training) end
  end
  return net
end

-- A family's `layer_decay` is for so many blocks. A deeper net gets a gentler one.
local USUAL_DEPTH = 12

---Defaults for `dnnlua finetune`. A task's may have any other of its options too.
---@class dnn.FinetuneRecipe
---@field relative_rate? number the peak rate, as a share of the median layer's weights' size
---@field head_lr? number the new layers' peak rate, in place of a multiple of that
---@field layer_decay? number
---@field drop_path? number

---The defaults that a model's family gives the options of `dnnlua finetune`.
---@param net dnn.Module
---@return dnn.FinetuneRecipe
function zoo.recipe(net)
  if not nn.is_module(net) then errors.raise "dnn.models.recipe takes a net" end
  local family, depth = FAMILY_OF[net.architecture], #residual_blocks(net)
  local recipe = options.merge(family and family.recipe or {})
  if depth == 0 then
    recipe.drop_path = nil
  elseif recipe.layer_decay then
    recipe.layer_decay = tonumber(("%.2f"):format(recipe.layer_decay ^ (USUAL_DEPTH / depth)))
  end
  return recipe
end

---The input channels and the classes of weights for a family.
---@param name string one of its members
---@param tensors table<string, dnn.Tensor> by their paths
---@return { in_chans: integer?, num_classes: integer }
function zoo.sizes_of(name, tensors)
  local head = tensors[FAMILY_OF[name].head .. ".weight"]
  local sizes = { num_classes = head and head.shape[1] or 0 }
  for _, path in ipairs(FAMILY_OF[name].stems) do
    local weight = tensors[path .. ".weight"]
    if weight and weight:dim() == 4 then sizes.in_chans = weight.shape[2] end
  end
  return sizes
end

-- Ends the making of a net that cannot be the one that is sought.
local MISFIT = {}

---Makes a net without data, unless it needs a parameter of a size that none of `tensors` has. That
---takes little time for a wrong net, and bounds the work that a damaged config can ask for.
---@param name string
---@param changes table
---@param tensors table<string, dnn.Tensor>
---@return dnn.Model?
function zoo.sketch(name, changes, tensors)
  local left = {}
  for _, tensor in pairs(tensors) do
    left[tensor:numel()] = (left[tensor:numel()] or 0) + 1
  end
  local _ <close> = blank.observe(function(parameter)
    if (left[parameter:numel()] or 0) == 0 then error(MISFIT) end
    left[parameter:numel()] = left[parameter:numel()] - 1
  end)
  local is_made, net = errors.try(blank.make, zoo.build, name, changes)
  if is_made then return net end
  if net ~= MISFIT then error(net, 0) end
end

---Whether these are the tensors of a model, by their names and shapes.
---@param name string
---@param changes table
---@param tensors table<string, dnn.Tensor>
---@return boolean
function zoo.fits(name, changes, tensors)
  local net = zoo.sketch(name, changes, tensors)
  if not net then return false end
  local own, paths = net:tensors()
  for i, path in ipairs(paths) do
    if not (tensors[path] and shapes.equal(tensors[path].shape, own[i].shape)) then return false end
  end
  return #paths == #options.sorted_keys(tensors)
end

---@param tensors table<string, dnn.Tensor>
---@return string[] names of the models that have just these, for some classes and input channels
function zoo.recognise(tensors)
  local names = {}
  for _, name in ipairs(zoo.list()) do
    local sizes = zoo.sizes_of(name, tensors)
    if sizes.in_chans and zoo.fits(name, sizes, tensors) then table.insert(names, name) end
  end
  return names
end

return zoo
