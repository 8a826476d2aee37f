-- A Lua number, and how it follows from variables. With it, a program can depend on less than those
-- variables' values: on the outcome of `step % 5 == 0`, or on nothing if `weight * loss` is fed
-- the weight anew for each run.
local Variables = require "dnnlua.jit.variables"

---@class dnn.Formula
---@field compute fun(): any from what the variables hold before a run
---@field sources dnn.Variable[]
local Formula = {}
Formula.__index = Formula

---@param number number
---@return dnn.Formula
function Formula.constant(number)
  return setmetatable({ compute = function() return number end, sources = {} }, Formula)
end

---What the trace reads from a variable that it has not written.
---@param variable dnn.Variable
---@param advance number what the library has added to it since the trace began
---@return dnn.Formula
function Formula.of(variable, advance)
  local function compute()
    if advance == 0 then return Variables.get(variable) end -- a sum would turn -0.0 into 0.0
    return Variables.get(variable) + advance
  end
  return setmetatable({ compute = compute, sources = { variable } }, Formula)
end

---@param operator fun(a: number, b: number): any
---@param a dnn.Formula
---@param b dnn.Formula
---@return dnn.Formula
function Formula.apply(operator, a, b)
  local sources, is_listed = {}, {}
  for _, operand in ipairs { a, b } do
    for _, source in ipairs(operand.sources) do
      if not is_listed[source] then table.insert(sources, source) end
      is_listed[source] = true
    end
  end
  local function compute() return operator(a.compute(), b.compute()) end
  return setmetatable({ compute = compute, sources = sources }, Formula)
end

---Makes the program depend on the very values of the variables.
function Formula:fix()
  for _, source in ipairs(self.sources) do
    source.is_guarded = true
  end
end

return Formula
