-- Writes a Caffe net as Lua source that needs nothing but dnnlua's public API.
local Recorder = require "dnnlua.formats.caffe.recorder"
local Value = require "dnnlua.compile.views"
local autograd = require "dnnlua.ops.autograd"
local create = require "dnnlua.tensor.create"
local devices = require "dnnlua.device"
local files = require "dnnlua.data.files"
local fill = require "dnnlua.formats.caffe.fill"
local formats = require "dnnlua.formats"
local graph = require "dnnlua.formats.caffe.graph"
local scope = require "dnnlua.util.scope"
local shapes = require "dnnlua.compile.shape"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.compile.trace"

---@class dnn.caffe.Export
---@field net dnn.caffe.Net
---@field recorder dnn.caffe.Recorder
---@field has_weights boolean
---@field init string[]
---@field forward string[]
---@field tensors table<string, dnn.Tensor> by their paths in the exported net
---@field values table<dnn.caffe.Blob, dnn.Tensor>
---@field variables table<dnn.caffe.Blob, string>
---@field holders (dnn.caffe.Blob|false)[] what each variable holds
---@field reads_left table<dnn.caffe.Blob, integer>
local Export = {}
Export.__index = Export

-- The net is traced with this prime as its batch size, so that the batch shows in shapes.
local ANY_BATCH = 7919

local CONV_DEFAULTS = { stride = 1, pad = 0, dilation = 1, groups = 1, output_pad = 0 }

local SOURCE = [[
-- Exported from a Caffe net. `dofile` returns the model.
local dnn = require "dnnlua"
local nn = dnn.nn

local Net = nn.define(%q, {
  init = function(self)
    %s
  end,

  forward = function(self, %s)
    %s
  end,
})

local net = Net()
%sreturn net
]]

local LOAD_WEIGHTS = [=[
local weights = dnn.load((debug.getinfo(1, "S").source:match "^@(.*)%.lua$") .. ".safetensors")
local tensors, paths = net:tensors()
for i, tensor in ipairs(tensors) do
  tensor:copy_(weights[paths[i]])
end
]=]

---@param key string
---@return string
local function field(key)
  local is_name = key:find "^[%a_][%w_]*$" and load("local " .. key) -- and so not a keyword
  return is_name and "self." .. key or ("self[%q]"):format(key)
end

---@param index integer
---@return string
local function variable(index) return index == 1 and "x" or "x" .. index end

---The arguments that make an nn layer like this one, if there is such a layer.
---@param module dnn.Module
---@param scale? dnn.Module the Scale layer that a batch norm applies
---@return table? arguments
local function constructor(module, scale)
  local settings = {}
  if not module.bias then settings.bias = false end
  if module.kind == "Conv2d" or module.kind == "ConvTranspose2d" then
    for name, default in pairs(CONV_DEFAULTS) do
      settings[name] = module.options[name] ~= default and module.options[name] or nil
    end
    return { module.inputs, module.outputs, module.size, next(settings) and settings }
  elseif module.kind == "Linear" then
    return { module.inputs, module.outputs, next(settings) and settings }
  elseif module.batches then
    settings = { eps = module.eps, momentum = tonumber(("%g"):format(1 - module.keep)) }
    if not (module.weight or scale) then settings.affine = false end
    return { module.channels, settings }
  end
  return module.kind == "Dropout" and { module.p } or nil
end

---Notes a tensor under its new path. One that is shared is only referred to the second time.
---@param path string
---@param place string where the source keeps it
---@param tensor? dnn.Tensor
---@param source? string what makes it, unless its layer does
function Export:keep(path, place, tensor, source)
  if not tensor then return end
  local earlier, own = self.recorder.names[tensor], state.of(tensor)
  if earlier or source then table.insert(self.init, place .. " = " .. (earlier or source)) end
  if earlier then return end
  self.recorder.names[tensor], self.tensors[path] = place, tensor
  self.init[#self.init + 1] = not self.has_weights and fill.source(tensor, place) or nil
  for _, name in ipairs(own.is_parameter and { "lr_mult", "decay_mult" } or {}) do
    local text = ("%s.%s = %s"):format(place, name, self.recorder:spell(own[name]))
    if own[name] ~= 1 then table.insert(self.init, text) end
  end
end

---@param step dnn.caffe.Step
---@param arguments table
function Export:declare_layer(step, arguments)
  local key, module, recorder = assert(step.key), self.net[step.key], self.recorder
  local affine, place = step.scale and self.net[step.scale.key] or module, field(key)
  local call = ("nn.%s(%s)"):format(module.kind, recorder:spell(arguments):sub(3, -3))
  table.insert(self.init, place .. " = " .. call .. (module.use_global_stats and ":eval()" or ""))
  local tensors = { weight = affine.weight, bias = affine.bias }
  if module.batches then
    tensors.running_mean, tensors.running_var = module.running_mean, module.running_var
    tensors.bias = tensors.bias or tensors.weight and create.zeros(module.channels)
  end
  for _, name in ipairs { "weight", "bias", "running_mean", "running_var" } do
    self:keep(key .. "." .. name, place .. "." .. name, tensors[name])
  end
  local forward = module.forward
  local watched = recorder:watched(
    function(...) return forward(module, ...) end,
    "function",
    place,
    1
  )
  recorder:replace(module, "forward", function(_, ...) return watched(...) end)
end

---@param step dnn.caffe.Step
function Export:declare(step)
  local module = self.net[step.key]
  local arguments = constructor(module, step.scale and self.net[step.scale.key])
  if arguments then return self:declare_layer(step, arguments) end
  local tensors, names = module:tensors()
  for i, tensor in ipairs(tensors) do
    local path, zeros =
      step.key .. "." .. names[i], "dnn.zeros(" .. self.recorder:spell(tensor.shape) .. ")"
    self:keep(
      path,
      field(path),
      tensor,
      state.of(tensor).is_parameter and "dnn.parameter(" .. zeros .. ")" or zeros
    )
  end
end

---Gives blobs the first variables that are free, since a function can have only 200.
---@param blobs dnn.caffe.Blob[]
---@param tensors dnn.Tensor[]
---@return string variables
function Export:assign(blobs, tensors)
  local names = {}
  for i, blob in ipairs(blobs) do
    local index = 1
    while self.holders[index] and self.reads_left[self.holders[index]] > 0 do
      index = index + 1
    end
    self.holders[index], self.values[blob], self.variables[blob] = blob, tensors[i], variable(index)
    self.reads_left[blob], names[i] = self.reads_left[blob] or #blob.readers, variable(index)
  end
  return table.concat(names, ", ")
end

---@param step dnn.caffe.Step
function Export:write_step(step)
  local bottoms = {}
  for i, blob in ipairs(step.bottoms) do
    bottoms[i], self.reads_left[blob] = self.values[blob], self.reads_left[blob] - 1
    self.recorder.names[bottoms[i]] = self.variables[blob]
  end
  local tops = { self.net:run_step(step, bottoms) }
  local expressions, lines = self.recorder:expressions { table.unpack(tops, 1, #step.tops) }
  local targets = self:assign(step.tops, tops)
  if targets == expressions then return end
  local note = expressions:find "^self" and "" or " -- " .. step.layer.name:gsub("%c", " ")
  local text = targets .. " = " .. expressions
  if #lines > 0 then
    text, note =
      ("do%s\n      %s\n      %s\n    end"):format(note, table.concat(lines, "\n      "), text), ""
  end
  table.insert(self.forward, text .. note)
end

---@param batch? integer in place of the net's own
---@return string parameters of forward
function Export:write_forward(batch)
  local wiring, device, inputs, results = self.net.graph, devices.default(), {}, {}
  local _ <close> = scope(trace, "active", trace.new(device, "fp32"))
  local _ <close> = scope(autograd, "enabled", false)
  for _, output in ipairs(wiring.outputs) do
    self.reads_left[output.blob] = math.maxinteger
  end
  for i, blob in ipairs(wiring.inputs) do
    local shape = batch and shapes.with(blob.shape, 1, batch) or blob.shape
    inputs[i] = state.wrap(Value.new { kind = "input", shape = shape, dtype = "f32" }, device)
  end
  local parameters = self:assign(wiring.inputs, inputs)
  self.recorder.batch = batch
  for _, step in ipairs(wiring.steps) do
    if step.key then graph.blaming(step.layer, self.write_step, self, step) end
  end
  self.recorder.batch = nil
  for i, output in ipairs(wiring.outputs) do
    results[i] = self.variables[output.blob]
  end
  table.insert(self.forward, "return " .. table.concat(results, ", "))
  return parameters
end

---@param net dnn.caffe.Net
---@param batch? integer
---@param has_weights boolean
---@return string source
---@return table<string, dnn.Tensor> tensors
local function write_source(net, batch, has_weights)
  local recorder <close> = Recorder.start()
  local self = setmetatable(
    { net = net, recorder = recorder, has_weights = has_weights, init = {}, forward = {} },
    Export
  )
  self.tensors, self.values, self.variables, self.holders, self.reads_left = {}, {}, {}, {}, {}
  for _, name in ipairs { "input_shape", "class_count", "classes" } do
    if net[name] then table.insert(self.init, field(name) .. " = " .. recorder:spell(net[name])) end
  end
  for _, step in ipairs(net.graph.steps) do
    if step.key and not step.is_absorbed then self:declare(step) end
  end
  local parameters, locals = self:write_forward(batch), {}
  for index = #net.graph.inputs + 1, #self.holders do
    locals[#locals + 1] = variable(index)
  end
  if #locals > 0 then table.insert(self.forward, 1, "local " .. table.concat(locals, ", ")) end
  if recorder.uses_batch then table.insert(self.forward, 1, "local batch = #x") end
  local init, forward = table.concat(self.init, "\n    "), table.concat(self.forward, "\n    ")
  local epilogue = has_weights and LOAD_WEIGHTS or ""
  local name = net.graph.name ~= "" and net.graph.name or "Net"
  return SOURCE:format(name, init, parameters ~= "" and parameters or "...", forward, epilogue),
    self.tensors
end

---@param net dnn.caffe.Net
---@param path string ends in .lua
---@param has_weights boolean they go beside it, as .safetensors
return function(net, path, has_weights)
  local takes_any_batch, source, tensors = pcall(write_source, net, ANY_BATCH, has_weights)
  if not takes_any_batch then
    source, tensors = write_source(net, nil, has_weights)
  end
  if has_weights then formats.save(path:sub(1, -5) .. ".safetensors", tensors) end
  files.write(path, function(write) write(source) end)
end
