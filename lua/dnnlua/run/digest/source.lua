-- Sums up a user's function that cannot be traced without effect, such as a Solver's `step`: its
-- words, and the variables and functions of the script that it uses, whether local or global.
-- Comments and layout do not count.
local core = require "dnnlua.core"
local files = require "dnnlua.util.files"
local library = require "dnnlua.util.library"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local state = require "dnnlua.tensor.state"

---@class dnn.SourceWalk
---@field root any of the library's functions, only this one has settings that are the user's
---@field crc integer
---@field tensors dnn.Tensor[]
---@field is_seen table<any, true>
---@field code string[] the bytecode of the user's functions, and the strings that they hold
---@field named? string all of an earlier walk's `code`, by which the fields of tables are chosen
local Walk = {}
Walk.__index = Walk

---@param f function
---@return string words of its source, or its bytecode if it has no file
local function words_of(f)
  local info = debug.getinfo(f, "S")
  local file <close> = info.source:find "^@" and io.open(info.source:sub(2)) or nil
  if not file then return string.dump(f, true) end
  local lines, number = {}, 0
  for line in file:lines() do
    number = number + 1
    if number >= info.linedefined and number <= info.lastlinedefined then
      table.insert(lines, (line:gsub("%-%-.*", ""):gsub("%s", "")))
    end
  end
  return table.concat(lines)
end

---@param name string
---@return string bytes in which Lua 5.4's bytecode holds that name, if it is a short one
local function as_constant(name) return string.char(0x80 | (#name + 1) & 0x7f) .. name end

---@param code string
---@param key any
---@return boolean
local function names(code, key)
  return type(key) == "string" and code:find(as_constant(key), 1, true) ~= nil
end

---@param value table
---@return boolean
local function is_library(value)
  for name, module in pairs(package.loaded) do
    local is_standard = _G[name] == module and name ~= "_G"
    if module == value and (is_standard or name:find "^dnnlua") then return true end
  end
  return false
end

---@param text string
function Walk:add(text) self.crc = core.crc32(text .. "\0", self.crc) end

---Of a table of settings, only those count that the code names, since others may be free to change.
---@param fields table
function Walk:visit_fields(fields)
  local keys, is_choosy = options.sorted_keys(fields), false
  for _, key in ipairs(keys) do
    is_choosy = is_choosy or self.named ~= nil and names(self.named, key)
  end
  for _, key in ipairs(keys) do
    local is_left_out = is_choosy and type(key) == "string" and not names(self.named, key)
    if not is_left_out then self:visit(rawget(fields, key)) end
  end
end

---@param f function
function Walk:visit_function(f)
  local info = debug.getinfo(f, "Su")
  if info.what == "C" then return end
  local is_users, code = not library.owns(f), string.dump(f, true)
  if is_users then
    self:add(words_of(f))
    table.insert(self.code, code)
  end
  for i = 1, info.nups do
    local name, upvalue = debug.getupvalue(f, i)
    if is_users and name == "_ENV" then
      for _, global in ipairs(options.sorted_keys(options.merge(_G, upvalue))) do
        if names(code, global) then self:visit(upvalue[global]) end
      end
    elseif is_users or f == self.root and name ~= "_ENV" then
      self:visit(upvalue)
    end
  end
end

---@param value any
function Walk:visit(value)
  local kind = type(value)
  if kind == "number" then return self:add(("%.6g"):format(value)) end
  if kind == "boolean" then return self:add(tostring(value)) end
  if kind == "string" then
    table.insert(self.code, as_constant(value))
    local is_path = value:find "/" and not value:find "\0" and files.kind(value) -- which may move
    return self:add(is_path and "" or value)
  end
  if value == nil or self.is_seen[value] then return end
  self.is_seen[value] = true
  local class = getmetatable(value)
  local class_name = type(class) == "table" and class.__name or ""
  if state.is_tensor(value) then
    table.insert(self.tensors, value)
  elseif nn.is_module(value) then
    local own = value:tensors()
    table.move(own, 1, #own, #self.tensors + 1, self.tensors)
  elseif class_name == "dnn.Compiled" then
    self:visit(value.f)
  elseif kind == "table" and not class_name:find "^dnn%." and not is_library(value) then
    self:visit_fields(value)
    self:visit(class)
  elseif kind == "function" then
    self:visit_function(value)
  end
end

---@param root any
---@param named? string
---@return dnn.SourceWalk
local function walk(root, named)
  local self = setmetatable(
    { root = root, crc = 0, tensors = {}, is_seen = {}, code = {}, named = named },
    Walk
  )
  self:visit(root)
  return self
end

---@param root function|function[]
---@return integer crc
---@return dnn.Tensor[] tensors that it uses, those of its nets too
local function digest(root)
  local chosen = walk(root, table.concat(walk(root).code))
  return chosen.crc, chosen.tensors
end

return { digest = digest, names = names, is_library = is_library }
