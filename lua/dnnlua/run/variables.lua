-- The script's own variables, as far as a run's step, loss and layers can reach them. A checkpoint
-- holds those that have changed since the run began, so that a resumed run equals an unbroken one
-- even if its `state` does not name them. Each is known by the path of names that leads to it.
local bundle = require "dnnlua.run.bundle"
local data = require "dnnlua.model.data"
local errors = require "dnnlua.util.errors"
local json = require "dnnlua.util.json"
local library = require "dnnlua.util.library"
local module = require "dnnlua.nn.module"
local options = require "dnnlua.util.options"
local source = require "dnnlua.run.digest.source"
local state = require "dnnlua.tensor.state"

---Some variables that one table or one function holds.
---@class dnn.Scope
---@field read fun(): table gives them by key, as they are now
---@field write fun(key: any, value: any)
---@field initial table

---@class dnn.ScriptVariables
---@field package scopes table<string, dnn.Scope>
---@field package objects table<string, any> by path
---@field package paths table<any, string> of the objects, and of the upvalues by their identities
---@field package has_changed table<string, fun(): boolean> for each tensor and optimizer
local ScriptVariables = {}
ScriptVariables.__index = ScriptVariables

local PREFIX = "training/variables/"

---@param item any
---@return boolean
local function is_object(item)
  return type(item) == "table" or type(item) == "function" or type(item) == "userdata"
end

---Only those are sorted, since a script may hold long lists.
---@param fields table
---@param is_wanted fun(item: any, key: any): boolean
---@return any[] keys
local function keys_where(fields, is_wanted)
  local wanted = {}
  for key, item in pairs(fields) do
    if is_wanted(item, key) then wanted[key] = true end
  end
  return options.sorted_keys(wanted)
end

---@param path string
---@param read fun(): table
---@param write fun(key: any, value: any)
---@package
function ScriptVariables:add_scope(path, read, write)
  local initial = read()
  self.scopes[path] = { read = read, write = write, initial = initial }
  for _, key in ipairs(keys_where(initial, is_object)) do
    self:visit(("%s.%s"):format(path, key), initial[key])
  end
end

---@param path string
---@param holder table
---@param counts fun(key: string|number): any
---@package
function ScriptVariables:add_fields(path, holder, counts)
  local function read()
    local fields = {}
    for key, item in next, holder do
      if (type(key) == "string" or type(key) == "number") and counts(key) then
        fields[key] = item
      end
    end
    return fields
  end
  self:add_scope(path, read, function(key, value) holder[key] = value end)
end

---@param path string
---@param f function
---@package
function ScriptVariables:visit_function(path, f)
  local info, positions = debug.getinfo(f, "Su"), {}
  if info.what == "C" then return end
  for i = 1, info.nups do
    local name, item = debug.getupvalue(f, i)
    if library.owns(f) then -- It may only wrap a function of the user's, as a layer does.
      if type(item) == "function" and not library.owns(item) then self:visit(path .. "()", item) end
    elseif name == "_ENV" then
      local code = string.dump(f, true)
      self:add_fields(path .. "._ENV", item, function(key) return source.names(code, key) end)
    elseif not self.paths[debug.upvalueid(f, i)] then
      self.paths[debug.upvalueid(f, i)], positions[name] = path, i
    end
  end
  local function read()
    local upvalues = {}
    for name, i in pairs(positions) do
      upvalues[name] = select(2, debug.getupvalue(f, i))
    end
    return upvalues
  end
  self:add_scope(path, read, function(name, value)
    if positions[name] then debug.setupvalue(f, positions[name], value) end
  end)
end

---Of the library's layers, only the settings are the user's to change.
---@param path string
---@param layer dnn.Module
---@package
function ScriptVariables:visit_layer(path, layer)
  local is_users, is_setting = not library.owns(layer.forward), { training = true }
  for _, key in ipairs(module.BUILT_IN[layer.kind] or {}) do
    is_setting[key] = true
  end
  layer:each_member(function(name, member) self:visit(path .. "." .. name, member) end)
  self:add_fields(
    path,
    layer,
    function(key) return is_setting[key] or is_users and key ~= "_keys" and key ~= "_listed" end
  )
  self:visit(path .. ":forward", layer.forward)
end

---@param path string
---@param item any
---@package
function ScriptVariables:visit(path, item)
  if not is_object(item) or self.paths[item] then return end
  self.paths[item], self.objects[path] = path, item
  local class = debug.getmetatable(item)
  local class_name = class and tostring(rawget(class, "__name")) or ""
  if state.is_tensor(item) and not state.of(item).cell.trace then
    local held = state.value(item):root() -- Any write marks it as superseded.
    self.has_changed[path] = function() return held.superseded ~= nil end
  elseif bundle.is_optimizer(item) then
    local calls = item:count_calls()
    self.has_changed[path] = function() return item:count_calls() ~= calls end
  elseif module.is_module(item) then
    self:visit_layer(path, item)
  elseif class_name == "dnn.Compiled" then
    self:visit(path .. "()", item.f)
  elseif type(item) == "function" then
    self:visit_function(path, item)
  elseif type(item) == "table" and not class_name:find "^dnn%." and not source.is_library(item) then
    self:add_fields(path, item, tostring)
    self:visit(path .. ":class", class)
  end
end

---@param settings dnn.SolverOptions
---@return dnn.ScriptVariables
function ScriptVariables.new(settings)
  local self =
    setmetatable({ scopes = {}, objects = {}, paths = {}, has_changed = {} }, ScriptVariables)
  local given = settings.state or {}
  self.paths[settings.callbacks], self.paths[given] = "callbacks", "state"
  self:visit("net", settings.net)
  for _, name in ipairs(options.sorted_keys(given)) do
    self:visit("state." .. name, given[name])
  end
  self:visit("step", settings.step)
  self:visit("loss", settings.loss)
  -- A checkpoint holds these by other means.
  local named = { net = settings.net, optimizer = settings.optimizer }
  for _, items in ipairs { named, given, bundle.tensors(named, ""), bundle.tensors(given, "") } do
    for _, item in pairs(items) do
      if self.paths[item] then self.has_changed[self.paths[item]] = nil end
    end
  end
  return self
end

---Calls `visit` for each variable that holds something else than at the start.
---@param visit fun(path: string, key: any, value: any)
---@package
function ScriptVariables:each_assignment(visit)
  for _, path in ipairs(options.sorted_keys(self.scopes)) do
    local initial, now = self.scopes[path].initial, self.scopes[path].read()
    local function differs(_, key) return not rawequal(initial[key], now[key]) end
    for _, key in ipairs(keys_where(options.merge(initial, now), differs)) do
      visit(path, key, now[key])
    end
  end
end

---Gives each variable what it held at the start.
function ScriptVariables:reset()
  self:each_assignment(function(path, key)
    local scope = self.scopes[path]
    scope.write(key, scope.initial[key])
  end)
end

---A new table or tensor is stored, and an older object is named. Nothing else can be kept.
---@param value any
---@param name string for its tensors
---@param tensors dnn.Tensors receives those
---@return any encoded nil if it cannot be stored
---@package
function ScriptVariables:encode(value, name, tensors)
  local count = 0
  local function tag_of(object)
    if self.paths[object] then return { ["$object"] = self.paths[object] } end
    if not state.is_tensor(object) or state.of(object).is_parameter then return nil end
    count = count + 1
    local stored = ("%s%s#%d"):format(PREFIX, name, count)
    tensors[stored] = bundle.copy_out(object)
    return { ["$tensor"] = { stored, object.device:capability() == 0 } }
  end
  if self.paths[value] then return tag_of(value) end
  local is_data, encoded = errors.try(data.encode, value, tag_of)
  if is_data then return encoded end
end

---@param tensors dnn.Tensors receives copies of those that have changed
---@return string? facts as JSON, if anything has changed
function ScriptVariables:take(tensors)
  local assignments, items = {}, {}
  self:each_assignment(function(path, key, value)
    local encoded = self:encode(value, tostring(#assignments), tensors)
    if encoded ~= nil then table.insert(assignments, { path, data.encode(key), encoded }) end
  end)
  for path, has_changed in pairs(self.has_changed) do
    if has_changed() then items[path] = self.objects[path] end
  end
  if not next(assignments) and not next(items) then return nil end
  local facts = bundle.take(items, PREFIX, tensors)
  return json.encode { assignments = assignments, paths = options.sorted_keys(items), facts = facts }
end

---@param saved dnn.SavedTensors
---@param text string from `take`
---@param device dnn.Device of the run
function ScriptVariables:restore(saved, text, device)
  local record = options.check(saved.path, "its variables", json.decode_figures(text), "table")
  ---@cast record table
  local readers, items = {}, {}
  readers["$object"] = function(path) return self.objects[path] end
  readers["$tensor"] = function(tag) return saved.tensors[tag[1]]:to(tag[2] and "cpu" or device) end
  for _, path in ipairs(record.paths) do
    items[path] = self.objects[path]
  end
  bundle.restore(items, PREFIX, saved, record.facts)
  for _, assignment in ipairs(record.assignments) do
    local scope, key, value = self.scopes[assignment[1]], assignment[2], assignment[3]
    if scope then scope.write(data.decode(key), data.decode(value, readers)) end
  end
end

return ScriptVariables
