-- Makes a model from a description, which it does not trust.
local VERSION = require("dnnlua.model.describe").VERSION
local create = require "dnnlua.ops.create"
local data = require "dnnlua.model.data"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local inputs = require "dnnlua.model.inputs"
local layers = require "dnnlua.model.layers"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local programs = require "dnnlua.model.programs"
local record = require "dnnlua.model.record"
local replay = require "dnnlua.model.replay"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

local DESCRIPTION = {
  version = { "count", required = true },
  modules = { "table", required = true },
  parameters = { "table", required = true },
  input_shapes = { "table", required = true },
  batch_size = { "count", required = true },
  class_count = { "count" },
  classes = { "table" },
  task = { "string" },
  preprocessing = { "table" },
}

local MODULE = {
  kind = { "any", required = true },
  arguments = { "table" },
  forward = { "table" },
  summary = { "any" },
  fields = { "table", required = true },
}

local PARAMETER =
  { frozen = { "boolean" }, lr_mult = { "amount", 1 }, decay_mult = { "amount", 1 } }

-- What every module has from the start.
local RESERVED = { training = true, forward = true, _keys = true, _listed = true }

---@param tensors table<string, dnn.Tensor>
---@param name any
---@return dnn.Tensor
local function find_tensor(tensors, name)
  return tensors[name] or errors.raise("the tensor %s is missing", errors.show(name))
end

---@param source dnn.Tensor
---@param settings? table if it is a parameter
---@return dnn.Tensor copy on the default device
local function own_copy(source, settings)
  local device = devices.default()
  if devices.is_gpu(device) and source.dtype == "f64" then source = source:to "f32" end
  if not settings then return state.transfer(source, device) end
  settings = options.read("a parameter", settings, PARAMETER)
  local copy =
    create.parameter(source.device == device and source or state.transfer(source, device))
  copy.requires_grad, copy.lr_mult, copy.decay_mult =
    not settings.frozen, settings.lr_mult, settings.decay_mult
  return copy
end

---@param stored dnn.StoredModule
---@param modules dnn.Module[] the net will be the first
---@return dnn.Module module without its fields
---@return dnn.StoredGraph[] graphs
local function new_module(stored, modules)
  stored = options.read("a module", stored, MODULE)
  local kind, graphs = options.check("a module", "its kind", data.decode(stored.kind), "string"), {}
  if stored.arguments then return layers.blank(kind, data.decode(stored.arguments)), graphs end
  for i, program in ipairs(options.check("a module", "forward", stored.forward, "table")) do
    graphs[i] = programs.decode(program)
  end
  local summary = stored.summary
    and options.check(kind, "summary", data.decode(stored.summary), "string")
  local methods = {
    forward = function(self, ...) return replay.run(graphs, self, modules[1], ...) end,
    describe = function() return summary end,
    stored_graphs = function() return graphs end,
  }
  return nn.define(kind, methods)(), graphs
end

---@param graphs dnn.StoredGraph[]
---@param module dnn.Module
---@param net dnn.Module
local function check_references(graphs, module, net)
  for _, own in ipairs(graphs) do
    for _, reference in ipairs(own.references) do
      replay.follow(reference, module, net)
    end
  end
end

---@param module dnn.Module
---@param stored dnn.StoredModule
---@param readers dnn.TagReaders
local function fill(module, stored, readers)
  local keys, fields = {}, {}
  for i, field in ipairs(stored.fields) do
    local key, item =
      data.decode_all(options.check(module.kind, "a field", field, "table"), readers)
    keys[i], fields[key] = options.check(module.kind, "a field's key", key, "string|integer"), item
    if RESERVED[key] then errors.raise('%s cannot have a field "%s"', module.kind, key) end
  end
  local misfit = layers.misfit(module, fields)
  if misfit then
    local wanted = shapes.format(module[misfit].shape)
    errors.raise("%s needs a %s of shape %s", module.kind, misfit, wanted)
  end
  for _, key in ipairs(keys) do
    local item = fields[key]
    local hides_method = getmetatable(module).class[key] ~= nil
    if not hides_method or nn.is_module(item) or state.is_tensor(item) then module[key] = item end
  end
end

---@param net dnn.Module
---@param description dnn.Description
---@param tensors table<string, dnn.Tensor>
local function add_facts(net, description, tensors)
  local sizes = inputs.of(net, description).sizes
  net.input_shape, net.input_shapes = sizes[1], #sizes > 1 and sizes or nil
  net.class_count, net.classes = description.class_count, data.decode(description.classes)
  if description.task and net.task == nil then net.task = description.task end
  for _, name in pairs(net.classes or {}) do
    options.check("classes", "each", name, "string|number")
  end
  local cpu = devices.get "cpu"
  local function on_cpu(name) return state.transfer(find_tensor(tensors, name), cpu) end
  local steps = data.decode(description.preprocessing, { ["$tensor"] = on_cpu })
  net.preprocessing = steps and preprocessing.new(steps)
end

---@param given dnn.Description
---@param tensors table<string, dnn.Tensor> they are copied; those that it does not name are left
---@return dnn.Model
return function(given, tensors)
  errors.refuse_later(
    "it",
    options.check("a model", "its description", given, "table").version,
    VERSION
  )
  local description, modules, copies = options.read("the description", given, DESCRIPTION), {}, {}
  local graphs = {}
  for i, stored in ipairs(description.modules) do
    modules[i], graphs[i] = new_module(stored, modules)
  end
  local readers = {
    ["$module"] = function(number)
      return modules[number] or errors.raise("there is no module %s", errors.show(number))
    end,
    ["$tensor"] = function(name)
      copies[name] = copies[name]
        or own_copy(find_tensor(tensors, name), description.parameters[name])
      return copies[name]
    end,
  }
  local net = readers["$module"](1) --[[@as dnn.Model]]
  for i, stored in ipairs(description.modules) do
    fill(modules[i], stored, readers)
  end
  for i, module in ipairs(modules) do
    check_references(graphs[i], module, net)
  end
  add_facts(net, description, tensors)
  record.results(net, inputs.of(net, description)) -- raises unless the shapes fit together
  net:train()
  return net
end
