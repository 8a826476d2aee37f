-- A trace's assignments to Lua variables, done again after each run. The tensors that it assigned
-- are further results of its program, and the plain tables that it made are made anew.
local Variables = require "dnnlua.jit.variables"
local state = require "dnnlua.tensor.state"

---@class dnn.Writes
---@field tensors dnn.Tensor[] the traced ones among what was assigned
---@field package list dnn.Write[]
---@field package is_new table<table, true>
local Writes = {}
Writes.__index = Writes

---@param list dnn.Write[]
---@param era dnn.core.Era of the trace
---@return dnn.Writes
function Writes.new(list, era)
  local self = setmetatable({ list = list, tensors = {}, is_new = {} }, Writes)
  local function visit(item)
    if state.is_tensor(item) and state.of(item).cell.trace then table.insert(self.tensors, item) end
    if type(item) ~= "table" or getmetatable(item) or era:is_older(item) or self.is_new[item] then
      return
    end
    self.is_new[item] = true
    for _, inner in next, item do
      visit(inner)
    end
  end
  for _, write in ipairs(list) do
    visit(write.value)
  end
  return self
end

---@param made table<any, any> the real tensor for each traced one; it gains the new tables
function Writes:apply(made)
  if #self.list == 0 then return end
  local function remake(item)
    if self.is_new[item] and not made[item] then
      made[item] = {}
      for key, inner in next, item do
        made[item][key] = remake(inner)
      end
    end
    return made[item] or item
  end
  local values = {} -- formulas read the variables, so none may change before all are computed
  for i, write in ipairs(self.list) do
    local formula = write.variable.formula
    values[i] = formula and formula.compute() or remake(write.value)
  end
  for i, write in ipairs(self.list) do
    Variables.set(write.variable, values[i])
  end
end

return Writes
