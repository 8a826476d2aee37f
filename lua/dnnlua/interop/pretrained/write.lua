-- A model file, which timm loads as it is if the net is from the zoo. Under the name that timm
-- looks for, it gets timm's config.json too, and the folder is then a model to both.
local console = require "dnnlua.util.console"
local data = require "dnnlua.model.data"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"
local model = require "dnnlua.model"
local notes = require "dnnlua.interop.notes"
local options = require "dnnlua.util.options"
local pretrained = require "dnnlua.interop.pretrained"
local shapes = require "dnnlua.graph.shape"
local state_dict = require "dnnlua.interop.pretrained.state_dict"
local zoo = require "dnnlua.zoo"

local format = { options = {} }

---@param levels number[] from 0 to 255
---@return number[] shares from 0 to 1
local function shares(levels)
  local result = {}
  for i, level in ipairs(levels) do
    result[i] = json.rounded(level / 255, 9)
  end
  return result
end

---@param steps dnn.Preprocessing
---@return string? what timm's config has no words for
local function beyond_timm(steps)
  if steps.bgr then return "BGR images" end
  if type(steps.mean) ~= "table" or type(steps.std) ~= "table" then return "a mean image" end
  if type(steps.range) == "table" then return "16-bit images" end
  for _, step in ipairs(steps.steps) do
    if step.name == "pad" or step.name == "letterbox" then return "padded images" end
  end
end

---@param steps dnn.Preprocessing
---@param shape dnn.Shape of the input
---@return table fields of timm's pretrained_cfg
local function timm_preprocessing(steps, shape)
  local size, side, keeps_aspect = steps.size, steps.short_side, false
  for _, step in ipairs(steps.steps or {}) do
    if step.name == "resize" then
      size, side = step.size and options.pair(step.size), step.short_side
      keeps_aspect = step.keep_aspect
    end
  end
  local crop_share = 1.0
  if size then
    crop_share = shape[2] / size[1]
  elseif side then
    crop_share = math.max(shape[2], shape[3]) / side
  end
  return {
    interpolation = steps.filter or "bilinear",
    crop_mode = size and not keeps_aspect and "squash" or "center",
    crop_pct = crop_share,
    mean = shares(steps.mean --[[@as number[] ]]),
    std = shares(steps.std --[[@as number[] ]]),
  }
end

---@param net dnn.Module
---@return table<string, string> by path, what tells a layer from its twin with the same tensors
local function describe_layers(net)
  local described, layers, paths = {}, net:modules()
  for i, layer in ipairs(layers) do
    described[paths[i]] = json.encode { layer.kind, layer.eps or 0, layer.stride or 0 }
  end
  return described
end

---A model file does not name its architecture, and a `tf_` or antialiased form has the tensors of
---the plain one. So the layers decide.
---@param net dnn.Module
---@param tensors table<string, dnn.Tensor> its own
---@return string? name
local function nearest_architecture(net, tensors)
  local own, best, fewest = describe_layers(net), nil, math.huge
  for _, name in ipairs(zoo.recognise(tensors)) do
    local other = describe_layers(assert(zoo.sketch(name, zoo.sizes_of(name, tensors), tensors)))
    local differences = 0
    for path in pairs(options.merge(own, other)) do
      if own[path] ~= other[path] then differences = differences + 1 end
    end
    if differences < fewest then
      best, fewest = name, differences
    end
  end
  return best
end

---@param net dnn.Module
---@return string? name of the zoo's model that it is
---@return table? arguments that make timm build it
local function architecture_of(net)
  local tensors, list, paths = {}, net:tensors()
  for i, path in ipairs(paths) do
    tensors[path] = list[i]
  end
  local name = net.architecture or nearest_architecture(net, tensors)
  if not zoo.has(name) then return nil end
  local changes = options.merge(net.plan_changes or {}, zoo.sizes_of(name, tensors))
  if not zoo.fits(name, changes, tensors) then return nil end
  for key in pairs(changes) do
    if not zoo.options(name)[key] then return nil end
  end
  return name, changes
end

---@param job dnn.ExportJob
---@param name string
---@param arguments table
---@return table
local function config_of(job, name, arguments)
  local shape, steps = job.stored.input_shapes[1], job.stored.preprocessing
  local own = { input_size = shape, num_classes = arguments.num_classes }
  local size, spec = options.pair(zoo.plan(name, arguments).img_size), zoo.options(name)
  if not shapes.equal(size, { shape[2], shape[3] }) and spec.dynamic_img_size then
    arguments.img_size, arguments.dynamic_img_size = size, true
  end
  return data.encode {
    architecture = name,
    num_classes = arguments.num_classes,
    label_names = job.stored.classes,
    model_args = arguments,
    pretrained_cfg = options.merge(own, steps and timm_preprocessing(steps, shape) or {}),
  }
end

---@param job dnn.ExportJob
function format.write(job)
  local folder, file = job.path:match "^(.-)([^/]*)$"
  local path, name, arguments = folder .. pretrained.CONFIG, nil, nil
  if file == state_dict.NAMES[1] then
    name, arguments = architecture_of(job.net)
  end
  local obstacle = name and job.stored.preprocessing and beyond_timm(job.stored.preprocessing)
  if obstacle then
    local message = "timm cannot be told that this model takes %s, so it gets no %s; use its weights "
      .. "with load_state_dict, and the preprocessing in its .info.json"
    console.tell(message, obstacle, pretrained.CONFIG)
    name = nil
  end
  if name and files.kind(path) and not (json.decode(files.head(path)) or {}).architecture then
    errors.raise("%s is not timm's, and would be lost; export to another folder", path)
  end
  model.save(job.net, job.path, job.stored)
  if not (name and arguments) then return end
  notes.write_file(job, path, json.encode(config_of(job, name, arguments)) .. "\n")
end

return format
