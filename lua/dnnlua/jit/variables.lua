-- The Lua variables that one trace has read or written: upvalues, and fields of tables that existed
-- before it. Those that it read become guards, and its writes are done again after each run.
--
-- A trace leaves no mark of its own: when it ends, however it ends, each variable holds again what
-- it held at the start. So the first run is like any other.
local core = require "dnnlua.core"

---@class dnn.Variable
---@field holder table|function
---@field key any a field's key, an upvalue's position, or `Variables.METATABLE`
---@field initial any what it held when the trace first touched it
---@field name? string as the user's code spells it, if that has touched it
---@field kind? "integer"|"float" of a number that a formula has read
---@field is_computed? boolean a field that one of the library's __index functions provides
---@field is_guarded? boolean the program is right only for the value that it starts with
---@field is_written? boolean by the user's code, so later reads do not see what it started with
---@field may_change? boolean code that is not followed has had the chance to write it
---@field formula? dnn.Formula how what was written follows from other variables

---@class dnn.Write
---@field variable dnn.Variable
---@field value any

---@class dnn.Variables
---@field writes dnn.Write[] once the trace has ended
---@field refusal? any the error for something in the trace that cannot be replayed
---@field package advances table<table, table<any, integer>>
---@field package all dnn.Variable[]
---@field package by_holder table<any, table<any, dnn.Variable>>
---@field package whole table<table, string|true> those whose every key matters, with their names
---@field package watchers table<table, fun(key: any, value: any)>
---@field package conditions { holds: (fun(): boolean), variable: dnn.Variable }[]
---@field package guarded dnn.Variable[] and the next three, which list their parts for C
---@field package holders (table|function)[]
---@field package keys any[] nil stands for the number of a table's keys
---@field package expected any[]
local Variables = {}
Variables.__index = Variables

---The key under which a table's metatable counts as one of its fields.
Variables.METATABLE = {}

---Layers, optimizers and the like declare what a trace depends on, which a user's objects do not.
---@param object table
---@return boolean
function Variables.is_library_object(object)
  local metatable = debug.getmetatable(object)
  local name = metatable and rawget(metatable, "__name")
  return type(name) == "string" and name:find "^dnn%." ~= nil
end

---@return dnn.Variables
function Variables.new()
  local self = { all = {}, by_holder = {}, whole = {}, watchers = {}, conditions = {}, writes = {} }
  self.advances = {}
  self.guarded, self.holders, self.keys, self.expected = {}, {}, {}, {}
  return setmetatable(self, Variables)
end

---@param variable dnn.Variable
---@return any
function Variables.get(variable)
  local holder, key = variable.holder, variable.key
  if type(holder) == "function" then return (select(2, debug.getupvalue(holder, key))) end
  if key == Variables.METATABLE then return debug.getmetatable(holder) end
  if variable.is_computed then return holder[key] end
  return rawget(holder, key)
end

---@param variable dnn.Variable
---@param value any
function Variables.set(variable, value)
  local holder, key = variable.holder, variable.key
  if type(holder) == "function" then
    debug.setupvalue(holder, key, value)
  elseif key == Variables.METATABLE then
    debug.setmetatable(holder, value)
  else
    rawset(holder, key, value)
  end
end

---Two values that are the same for the same variable, even if closures share it.
---@param holder table|function
---@param key any
---@return any, any
function Variables.identify(holder, key)
  if type(holder) == "function" then return debug.upvalueid(holder, key), true end
  return holder, key
end

---@param holder table|function
---@param key any
---@return dnn.Variable
function Variables:find(holder, key)
  local owner, place = Variables.identify(holder, key)
  local known = self.by_holder[owner] or {}
  self.by_holder[owner] = known
  if not known[place] then
    local variable = { holder = holder, key = key }
    local is_new = self.whole[holder] and key ~= Variables.METATABLE
    if not is_new then variable.initial = Variables.get(variable) end
    known[place], self.all[#self.all + 1] = variable, variable
  end
  return known[place]
end

---Notes that the program depends on what a variable holds now.
---@param variable dnn.Variable
function Variables.read(variable)
  if variable.formula then
    variable.formula:fix()
  elseif not variable.is_written then
    variable.is_guarded = true
  end
end

---Notes that code which is not followed may read and write some fields.
---@param object table
---@param keys any[]
---@param on_change? fun(key: any, value: any) is told of each field that the trace has changed
function Variables:watch(object, keys, on_change)
  self.watchers[object] = on_change or self.watchers[object]
  for _, key in ipairs(keys) do
    local variable = self:find(object, key)
    Variables.read(variable)
    variable.may_change = true
  end
end

---Like `watch`, for all fields of a table and any that it may gain.
---@param object table
---@param name? string
function Variables:watch_all(object, name)
  if self.whole[object] then return end
  for key in next, object do
    self:watch(object, { key })
  end
  self.whole[object] = name or true
end

---@param object table
---@return boolean
function Variables:watches_all(object) return self.whole[object] ~= nil end

---Adds to one of the library's counters until the trace ends.
---@param object table
---@param key any
---@param amount integer
function Variables:advance(object, key, amount)
  local advances = self.advances[object] or {}
  self.advances[object], advances[key] = advances, (advances[key] or 0) + amount
  object[key] = object[key] + amount
end

---@param object table|function
---@param key any
---@return integer
function Variables:advance_of(object, key) return (self.advances[object] or {})[key] or 0 end

---A function that tells, before each run, what a field will hold at this point of the run.
---@param object table
---@param key any
---@return fun(): any
function Variables:reader(object, key)
  local variable, now = self:find(object, key), rawget(object, key)
  if variable.formula then return variable.formula.compute end
  if variable.is_written or variable.may_change then
    return function() return now end
  end
  return function() return rawget(object, key) end
end

---The program is only reused while `holds` gives true.
---@param holds fun(): boolean
---@param variable dnn.Variable the one to blame
function Variables:require(holds, variable)
  table.insert(self.conditions, { holds = holds, variable = variable })
end

---Lists the writes, and undoes them.
function Variables:undo_writes()
  for object, advances in pairs(self.advances) do
    for key, advance in pairs(advances) do
      object[key] = object[key] - advance
    end
  end
  for object in pairs(self.whole) do
    for key in next, object do
      self:find(object, key).may_change = true
    end
  end
  for _, variable in ipairs(self.all) do
    local value = Variables.get(variable)
    if variable.may_change and variable.formula then
      variable.formula:fix()
      variable.formula = nil
    end
    if variable.is_written or variable.may_change and not rawequal(value, variable.initial) then
      table.insert(self.writes, { variable = variable, value = value })
      Variables.set(variable, variable.initial)
    end
  end
end

---@param variable dnn.Variable
---@param expected any
---@package
function Variables:guard(variable, expected)
  local i = #self.guarded + 1
  self.guarded[i], self.holders[i], self.keys[i] = variable, variable.holder, variable.key
  self.expected[i] = expected
end

---Makes the guards, once the writes are undone.
function Variables:seal()
  for _, write in ipairs(self.writes) do
    local on_change = self.watchers[write.variable.holder]
    if on_change then on_change(write.variable.key, write.value) end
  end
  for _, variable in ipairs(self.all) do
    local value, whole = Variables.get(variable), self.whole[variable.holder]
    if type(whole) == "string" then variable.name = variable.name or whole end
    if variable.is_guarded and variable.is_computed then
      self:require(function() return Variables.get(variable) == value end, variable)
    elseif variable.is_guarded then
      self:guard(variable, value)
    end
  end
  for object, name in pairs(self.whole) do
    local count = 0
    for _ in next, object do
      count = count + 1
    end
    self:guard({ holder = object, name = name ~= true and name or nil }, count)
  end
  self.all, self.by_holder = {}, {}
end

---A variable whose change has made the program wrong, if there is one.
---@return dnn.Variable?
function Variables:changed()
  local position = core.first_change(self.holders, self.keys, self.expected, Variables.METATABLE)
  if position then return self.guarded[position] end
  for _, condition in ipairs(self.conditions) do
    if not condition.holds() then return condition.variable end
  end
end

return Variables
