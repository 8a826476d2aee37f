-- Finds out what a layer computes by watching it call the public ops, and spells that as Lua. So a
-- layer type is written once, and a user's own is exported like any other.
local core = require "dnnlua.core"
local create = require "dnnlua.tensor.create"
local errors = require "dnnlua.util.errors"
local ops = require "dnnlua.ops"
local options = require "dnnlua.util.options"
local rearrange = require "dnnlua.ops.rearrange"
local scope = require "dnnlua.util.scope"
local state = require "dnnlua.tensor.state"

---@class dnn.caffe.Call
---@field style "method"|"function"|"operator"
---@field name string
---@field arguments table as from table.pack

---@class dnn.caffe.Recorder
---@field names table<dnn.Tensor, string> the tensors that have a variable or a field
---@field batch? integer a size that stands for any batch's
---@field uses_batch? boolean
---@field package calls table<dnn.Tensor, dnn.caffe.Call> how the others were made
---@field package uses table<dnn.Tensor, integer>
---@field package is_within boolean an op is running, and what it calls is its own business
---@field package undo { object: table, key: string, value: any }[]
local Recorder = {}
Recorder.__index = Recorder

local OPERATORS = { __add = "+", __sub = "-", __mul = "*", __div = "/", __pow = "^", __unm = "-" }
local FUNCTIONS = { "cat", "stack", "where", "tensor", "range", "zeros", "ones", "full" }

---@param action function
---@param style "method"|"function"|"operator"
---@param name string
---@param kept? integer how many of the arguments are written; all by default
---@return function
function Recorder:watched(action, style, name, kept)
  return function(...)
    if self.is_within then return action(...) end
    local _ <close> = scope(self, "is_within", true)
    local arguments, result = table.pack(...), action(...)
    if not state.is_tensor(result) then return result end
    if name:find "_$" then errors.raise("%s works in place, and cannot be exported", name) end
    for i = 1, arguments.n do -- the caller may go on to change its tables
      if type(arguments[i]) == "table" then arguments[i] = options.merge(arguments[i]) end
    end
    arguments.n = kept or arguments.n
    self.calls[result] = { style = style, name = name, arguments = arguments }
    return result
  end
end

---Replaces a field until the recorder is closed.
---@param object table
---@param key string
---@param value any
function Recorder:replace(object, key, value)
  table.insert(self.undo, { object = object, key = key, value = rawget(object, key) })
  rawset(object, key, value)
end

function Recorder:__close()
  for _, change in ipairs(self.undo) do
    rawset(change.object, change.key, change.value)
  end
end

---@return dnn.caffe.Recorder recorder it watches until it is closed
function Recorder.start()
  local self =
    setmetatable({ names = {}, calls = {}, uses = {}, undo = {}, is_within = false }, Recorder)
  local metatable = core.tensor_metatable
  local index = metatable.__index
  self:replace(metatable, "__index", function(tensor, key)
    local found = index(tensor, key)
    return type(found) == "function" and self:watched(found, "method", key) or found
  end)
  for key, symbol in pairs(OPERATORS) do
    self:replace(
      metatable,
      key,
      self:watched(metatable[key], "operator", symbol, key == "__unm" and 1 or 2)
    )
  end
  for name, op in pairs(ops) do
    self:replace(ops, name, self:watched(op, "function", "dnn.ops." .. name))
  end
  ---@type table<string, any>[]
  local homes = { require "dnnlua", create, rearrange }
  for _, home in ipairs(homes) do
    for _, name in ipairs(FUNCTIONS) do
      if home[name] then
        self:replace(home, name, self:watched(home[name], "function", "dnn." .. name))
      end
    end
  end
  return self
end

---@param number number
---@return string
---@package
function Recorder:spell_number(number)
  if number ~= number then return "0 / 0" end
  if math.abs(number) == math.huge then return number > 0 and "math.huge" or "-math.huge" end
  if self.batch and math.type(number) == "integer" and number > 0 and number % self.batch == 0 then
    self.uses_batch = true
    return number == self.batch and "batch" or ("(batch * %d)"):format(number // self.batch)
  end
  local short = ("%.14g"):format(number)
  return tonumber(short) == number and short or ("%.17g"):format(number)
end

---@param value any
---@param lines? string[] gets a `local` for each tensor that is used twice
---@return string
function Recorder:spell(value, lines)
  if state.is_tensor(value) then return self:spell_tensor(value, lines or {}) end
  if type(value) == "number" then return self:spell_number(value) end
  if type(value) == "userdata" then return "nil" end -- a device; the default one will do
  if type(value) ~= "table" then return ("%q"):format(value) end
  local parts = {}
  for i, item in ipairs(value) do
    parts[i] = self:spell(item, lines)
  end
  for _, key in ipairs(options.sorted_keys(value)) do
    local text = type(key) == "string" and self:spell(value[key], lines) or "nil"
    if text ~= "nil" then parts[#parts + 1] = key .. " = " .. text end
  end
  return #parts == 0 and "{}" or "{ " .. table.concat(parts, ", ") .. " }"
end

---@param call dnn.caffe.Call
---@param lines string[]
---@return string
---@package
function Recorder:spell_call(call, lines)
  local parts = {}
  for i = 1, call.arguments.n do
    local argument = call.arguments[i]
    local text, inner =
      self:spell(argument, lines), not self.names[argument] and self.calls[argument]
    local binds = call.style == "operator" or call.style == "method" and i == 1
    local is_loose = inner and inner.style == "operator" or text:find "^%-"
    parts[i] = binds and is_loose and "(" .. text .. ")" or text
  end
  if call.style == "operator" then
    return parts[2] and table.concat(parts, " " .. call.name .. " ") or call.name .. parts[1]
  end
  while parts[#parts] == "nil" do
    table.remove(parts)
  end
  local head = call.style == "method" and table.remove(parts, 1) .. ":" .. call.name or call.name
  return ("%s(%s)"):format(head, table.concat(parts, ", "))
end

---@param tensor dnn.Tensor
---@param lines string[]
---@return string
---@package
function Recorder:spell_tensor(tensor, lines)
  if self.names[tensor] then return self.names[tensor] end
  local call = self.calls[tensor] or errors.raise "it uses a tensor that no public op has made"
  local text = self:spell_call(call, lines)
  if self.uses[tensor] == 1 then return text end
  self.names[tensor] = "t" .. #lines + 1
  table.insert(lines, ("local %s = %s"):format(self.names[tensor], text))
  return self.names[tensor]
end

---@param value any
---@package
function Recorder:count_uses(value)
  if type(value) == "table" then
    for _, item in pairs(value) do
      self:count_uses(item)
    end
  elseif state.is_tensor(value) and not self.names[value] then
    self.uses[value] = (self.uses[value] or 0) + 1
    if self.uses[value] == 1 then self:count_uses((self.calls[value] or {}).arguments) end
  end
end

---@param tensors dnn.Tensor[]
---@return string expressions with commas between them
---@return string[] lines that must come first
function Recorder:expressions(tensors)
  local parts, lines = {}, {}
  self:count_uses(tensors)
  for i, tensor in ipairs(tensors) do
    parts[i] = self:spell_tensor(tensor, lines)
  end
  return table.concat(parts, ", "), lines
end

return Recorder
