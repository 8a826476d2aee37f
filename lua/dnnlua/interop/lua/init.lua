-- Writes a net's description as Lua source that needs nothing but dnnlua's public API.
local caffe_fill = require "dnnlua.interop.caffe.fill"
local choose_task = require "dnnlua.task.choose"
local data = require "dnnlua.model.data"
local describe = require("dnnlua.model.describe").describe
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"
local layers = require "dnnlua.model.layers"
local options = require "dnnlua.util.options"
local safetensors = require "dnnlua.io.safetensors"
local spell = require "dnnlua.interop.lua.spell"

local source = { options = { weights = true }, holds_notes = true }

---@class dnn.SourceWriter
---@field description dnn.Description
---@field tensors table<string, dnn.Tensor> by their names in the description
---@field task_of_loss? string
---@field suffix? string of the file of weights, if there is one
---@field classes string[] their definitions
---@field class_names table<string, string> by kind and methods
---@field is_taken table<string, true> names of variables
---@field lines string[] that make the net's members
---@field places table<string|integer, string> where each tensor and module is first kept
---@field weights table<string, dnn.Tensor> by their paths in the exported net
local Writer = {}
Writer.__index = Writer

local HEAD = [[
-- A net, exported by dnnlua. `dofile` returns it.
local dnn = require "dnnlua"
local nn = dnn.nn

]]

local LOAD_WEIGHTS = [=[

local weights = dnn.load((debug.getinfo(1, "S").source:match "^@(.*)%.%a+$") .. "SUFFIX")
local tensors, paths = net:tensors()
for i, tensor in ipairs(tensors) do
  tensor:copy_(weights[paths[i]])
end
]=]

---@param lines string[]
---@param depth integer
---@return string
local function indented(lines, depth)
  local margin = ("  "):rep(depth)
  return #lines > 0 and margin .. table.concat(lines, "\n" .. margin) .. "\n" or ""
end

---@param programs dnn.Program[] none, one, or those for inference and for training
---@return string
local function spell_forward(programs)
  local first, second = programs[1], programs[2]
  if not first then return '  forward = function() error "this layer only holds tensors" end,\n' end
  local branch = second
    and "    if self.training then\n" .. indented(spell.program(second), 3) .. "    end\n"
  local parameters = #first.takes > 0 and ", " .. spell.variables(1, #first.takes) or ""
  local head = ("  forward = function(self%s)\n"):format(parameters)
  return head .. (branch or "") .. indented(spell.program(first), 2) .. "  end,\n"
end

---@param kind string
---@param methods string
---@return string name of the variable that holds the class
function Writer:class(kind, methods)
  if self.class_names[kind .. methods] then return self.class_names[kind .. methods] end
  local stem = spell.is_name(kind) and kind:find "^%u" and kind or "Layer"
  local name, count = stem, 1
  while self.is_taken[name] do
    count = count + 1
    name = stem .. count
  end
  self.class_names[kind .. methods], self.is_taken[name] = name, true
  table.insert(
    self.classes,
    ("local %s = nn.define(%s, {\n%s})\n\n"):format(name, spell.value(kind), methods)
  )
  return name
end

---@param kind string
---@param arguments any[]
---@return string call without the options that are the default
local function built_in(kind, arguments)
  local given = arguments[#arguments]
  if type(given) == "table" and type(next(given)) == "string" then
    local defaults = layers.blank(kind, { table.unpack(arguments, 1, #arguments - 1) }).options
    for name, default in pairs(options.merge(defaults or {}, { bias = true })) do
      if given[name] == default then given[name] = nil end
    end
    arguments[#arguments] = next(given) and given
  end
  return ("nn.%s(%s)"):format(kind, spell.list(arguments, 1, #arguments))
end

---@param stored dnn.StoredModule
---@return string call that makes it, without its members
function Writer:maker(stored)
  local kind = data.decode(stored.kind)
  if stored.arguments then return built_in(kind, data.decode(stored.arguments)) end
  return self:class(kind, spell_forward(stored.forward)) .. "()"
end

---@param tensor dnn.Tensor
---@param settings? table
---@return string
local function zeros_like(tensor, settings)
  settings =
    options.merge(settings or {}, { dtype = tensor.dtype ~= "f32" and tensor.dtype or nil })
  return ("dnn.zeros(%s)"):format(
    spell.list({ tensor.shape, settings }, 1, next(settings) and 2 or 1)
  )
end

---@param format string
---@param ... any
function Writer:line(format, ...) table.insert(self.lines, format:format(...)) end

---@param name string
---@param place string
---@param path string
---@param is_made boolean by its layer
function Writer:tensor(name, place, path, is_made)
  local tensor, parameter = self.tensors[name], self.description.parameters[name]
  if self.places[name] then return self:line("%s = %s", place, self.places[name]) end
  self.places[name], self.weights[path] = place, tensor
  if not is_made or tensor.dtype ~= "f32" then
    self:line(parameter and "%s = dnn.parameter(%s)" or "%s = %s", place, zeros_like(tensor))
  end
  local filler = not self.suffix and caffe_fill.source(tensor, place)
  if filler then self:line("%s", filler) end
  for _, key in ipairs(options.sorted_keys(parameter or {})) do
    if key == "frozen" then
      self:line("%s.requires_grad = false", place)
    else
      self:line("%s.%s = %s", place, key, spell.value(parameter[key]))
    end
  end
end

local Member = {}

---@type dnn.TagReaders
local MEMBERS = {
  ["$module"] = function(number) return setmetatable({ number = number }, Member) end,
  ["$tensor"] = function(name) return setmetatable({ name = name }, Member) end,
}

---Whether a field holds a tensor, or a layer that is called or has one.
---@param item any
---@param seen? table<integer, true>
---@return boolean
function Writer:is_needed(item, seen)
  seen = seen or {}
  if getmetatable(item) == Member then
    local stored = self.description.modules[item.number]
    if not stored or stored.arguments or #stored.forward > 0 then return true end
    if seen[item.number] then return false end
    seen[item.number], item = true, data.decode(stored.fields, MEMBERS)
  end
  if type(item) ~= "table" then return false end
  for _, inner in pairs(item) do
    if self:is_needed(inner, seen) then return true end
  end
  return false
end

---@param item any a field's value
---@param place string
---@param path string
---@param assign string a format that puts a value there
function Writer:member(item, place, path, assign)
  if getmetatable(item) ~= Member then
    self:line(assign, "{}")
    for _, key in ipairs(options.sorted_keys(item)) do
      self:field(item[key], place, path .. ".", key)
    end
  elseif self.places[item.number] then
    self:line(assign, self.places[item.number])
  else
    self:line(assign, self:maker(self.description.modules[item.number]))
    self:members(item.number, place, path .. ".")
  end
end

---@param item any
---@param holder string
---@param prefix string of its path
---@param key any
---@param blank? dnn.Module the holder, as its maker leaves it
function Writer:field(item, holder, prefix, key, blank)
  local place, path = spell.field(holder, { key }), prefix .. tostring(key)
  if getmetatable(item) == Member and item.name then
    self:tensor(item.name, place, path, blank ~= nil and rawget(blank, key) ~= nil)
  elseif self:is_needed(item) then
    self:member(item, place, path, place:gsub("%%", "%%%%") .. " = %s")
  elseif key == "keeps_statistics" and item then
    self:line("%s:freeze_batch_norm()", holder)
  end
end

---@param number integer a module's
---@param place string
---@param prefix string
function Writer:members(number, place, prefix)
  local stored, is_listed = self.description.modules[number], {}
  local blank = stored.arguments and layers.blank(stored.kind, data.decode(stored.arguments))
  local fields = data.decode(stored.fields, MEMBERS)
  self.places[number] = place
  for _, field in ipairs(fields) do
    if blank and stored.kind == "Sequential" and field[1] == "order" then
      for _, key in ipairs(field[2]) do
        is_listed[key] = true
      end
    end
  end
  for _, field in ipairs(fields) do
    local key, item = field[1], field[2]
    if is_listed[key] then
      local name = type(key) == "string" and ", " .. spell.value(key) or ""
      local add = place:gsub("%%", "%%%%") .. ":add(%s" .. name:gsub("%%", "%%%%") .. ")"
      self:member(item, spell.field(place, { key }), prefix .. key, add)
    else
      self:field(item, place, prefix, key, blank)
    end
  end
end

---@param place string the net's
function Writer:facts(place)
  local description = self.description
  local sizes, steps = description.input_shapes, description.preprocessing and {}
  for name, item in pairs(description.preprocessing or {}) do
    local tensor = type(item) == "table" and self.tensors[item["$tensor"]] or nil
    steps[name] = tensor and spell.code(zeros_like(tensor, { device = "cpu" })) or data.decode(item)
    self.weights["preprocessing." .. name] = tensor
  end
  local facts = {
    input_shape = sizes[1],
    input_shapes = sizes[2] and sizes,
    class_count = description.class_count,
    classes = data.decode(description.classes),
    preprocessing = steps,
    task = description.task,
    task_of_loss = self.task_of_loss,
  }
  for _, name in ipairs(options.sorted_keys(facts)) do
    self:line("%s.%s = %s", place, name, spell.value(facts[name]))
  end
end

---@return string
function Writer:text()
  local root = self.description.modules[1]
  local place = root.arguments and "net" or "self"
  self:facts(place)
  self:members(1, place, "")
  local made = root.arguments and self:maker(root) .. "\n" .. indented(self.lines, 0)
  if not made then
    local init = "  init = function(self)\n" .. indented(self.lines, 2) .. "  end,\n\n"
    made = self:class(data.decode(root.kind), init .. spell_forward(root.forward)) .. "()\n"
  end
  if json.encode(self.description.modules):find('{"$net":', 1, true) then
    made = "local net\n\n" .. table.concat(self.classes) .. "net = " .. made
  else
    made = table.concat(self.classes) .. "local net = " .. made
  end
  local loading = self.suffix and LOAD_WEIGHTS:gsub("SUFFIX", self.suffix) or ""
  return HEAD .. made .. loading .. "return net\n"
end

---@param items any[] a program's arguments or results
---@return boolean
local function are_tensors(items)
  for _, item in ipairs(items) do
    if data.tag(item) ~= "$shape" and data.tag(item) ~= "$value" then return false end
  end
  return true
end

---Whether each module has one program for a mode, which takes and gives nothing but tensors. The
---net itself may give anything.
---@param description dnn.Description
---@return boolean
local function is_simple(description)
  for number, stored in ipairs(description.modules) do
    local first, second, third = table.unpack(stored.forward or {})
    if third or second and (first.training ~= false or not second.training) then return false end
    for _, program in ipairs { first, second } do
      if not are_tensors(program.takes) or #program.takes ~= #first.takes then return false end
      if number > 1 and not are_tensors(program.returns) then return false end
    end
  end
  return true
end

---A layer of a user's that holds nothing is spelled out where it is called.
---@param module dnn.Module
---@return boolean
local function holds_nothing(module) return #module:tensors() == 0 and #module:modules() == 1 end

local MARK = "dnnlua_weights_of"

---@param stem string
---@return string suffix that spares a file which no such export wrote, as it may well be the model
local function weights_suffix(stem)
  local suffix = ".safetensors"
  while files.kind(stem .. suffix) do
    local is_read, metadata = errors.try(safetensors.metadata, stem .. suffix)
    if is_read and metadata[MARK] then break end
    suffix = ".weights" .. suffix
  end
  return suffix
end

---@param job dnn.ExportJob
function source.write(job)
  local net = job.net.as_plain and job.net:as_plain() or job.net
  local description, tensors =
    describe(net, job.stored, { inlines = holds_nothing, has_one_batch = true })
  if not is_simple(description) then
    description, tensors = describe(net, job.stored, { is_flat = true, has_one_batch = true })
  end
  local self = {
    description = description,
    tensors = tensors,
    task_of_loss = choose_task.hint_of(job.net),
    suffix = job.settings.weights ~= false and weights_suffix(job.stem) or nil,
  }
  self.classes, self.class_names, self.is_taken = {}, {}, {}
  self.lines, self.places, self.weights = {}, {}, {}
  local text = setmetatable(self, Writer):text()
  if self.suffix then
    local function save(path)
      safetensors.save(path, self.weights, { metadata = { [MARK] = "lua" } })
    end
    job.aside:write { path = job.stem .. self.suffix, save = save }
    table.insert(job.written, job.stem .. self.suffix)
  end
  files.write(job.path, text)
end

return source
