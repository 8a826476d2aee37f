-- A trace's assignments to Lua variables, done again after each run. The tensors that it assigned
-- are further results of its program. The tables, objects and closures that it made, and assigned
-- or returned, are made anew.
local Variables = require "dnnlua.jit.variables"
local library = require "dnnlua.util.library"
local state = require "dnnlua.tensor.state"

---@class dnn.Writes
---@field tensors dnn.Tensor[] the traced ones among what was assigned
---@field package list dnn.Write[]
---@field package is_new table<any, true> tables, closures and the identities of upvalues
local Writes = {}
Writes.__index = Writes

---@param item any
---@return boolean
local function is_users(item)
  if type(item) == "table" then return not Variables.is_library_object(item) end
  return type(item) == "function"
    and debug.getinfo(item, "S").what ~= "C"
    and not library.owns(item)
end

---@param item any
---@param era dnn.core.Era of the trace
---@package
function Writes:visit(item, era)
  if state.is_tensor(item) and state.of(item).cell.trace then table.insert(self.tensors, item) end
  if self.is_new[item] or not is_users(item) or era:is_older(item) then return end
  self.is_new[item] = true
  if type(item) == "table" then
    for _, inner in next, item do
      self:visit(inner, era)
    end
    return self:visit(debug.getmetatable(item), era)
  end
  for i = 1, debug.getinfo(item, "u").nups do
    if not era:is_older(debug.upvalueid(item, i)) then
      self.is_new[debug.upvalueid(item, i)] = true
      self:visit(select(2, debug.getupvalue(item, i)), era)
    end
  end
end

---@param list dnn.Write[]
---@param returned any[] the leaves of the function's results
---@param era dnn.core.Era of the trace
---@return dnn.Writes
function Writes.new(list, returned, era)
  local self = setmetatable({ list = list, tensors = {}, is_new = {} }, Writes)
  for _, write in ipairs(list) do
    self:visit(write.value, era)
  end
  for _, item in ipairs(returned) do
    self:visit(item, era)
  end
  return self
end

---A closure of the same code. It shares the upvalues that are older than the trace.
---@param f function
---@param made table<any, any>
---@package
function Writes:remake_closure(f, made)
  local copy = assert(load(string.dump(f), nil, "b"))
  made[f] = copy
  for i = 1, debug.getinfo(f, "u").nups do
    local id = debug.upvalueid(f, i)
    if not self.is_new[id] then
      debug.upvaluejoin(copy, i, f, i)
    elseif made[id] then
      debug.upvaluejoin(copy, i, table.unpack(made[id]))
    else
      made[id] = { copy, i }
      debug.setupvalue(copy, i, self:remake(select(2, debug.getupvalue(f, i)), made))
    end
  end
end

---What stands in one run for something that the trace has made.
---@param item any
---@param made table<any, any> the real tensor for each traced one; it gains the other new things
---@return any
function Writes:remake(item, made)
  if made[item] or not self.is_new[item] then return made[item] or item end
  if type(item) == "function" then
    self:remake_closure(item, made)
    return made[item]
  end
  local copy = {}
  made[item] = copy
  for key, inner in next, item do
    copy[key] = self:remake(inner, made)
  end
  return debug.setmetatable(copy, self:remake(debug.getmetatable(item), made))
end

---@param made table<any, any> as for `remake`
function Writes:apply(made)
  if #self.list == 0 then return end
  local values = {} -- formulas read the variables, so none may change before all are computed
  for i, write in ipairs(self.list) do
    local formula = write.variable.formula
    values[i] = formula and formula.compute() or self:remake(write.value, made)
  end
  for i, write in ipairs(self.list) do
    Variables.set(write.variable, values[i])
  end
end

return Writes
