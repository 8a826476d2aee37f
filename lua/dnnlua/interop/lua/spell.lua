-- Spells values and stored graphs as Lua.
local graph = require "dnnlua.model.graph"
local json = require "dnnlua.util.json"
local map_nested = require "dnnlua.graph.nested"
local ops = require "dnnlua.ops"
local options = require "dnnlua.util.options"
local programs = require "dnnlua.model.programs"

local spell = {}

---Text that is Lua already.
---@class dnn.Code
---@field text string
---@field is_loose? boolean it needs brackets to be an operand
local Code = {}

---@param text string
---@param is_loose? boolean
---@return dnn.Code
function spell.code(text, is_loose)
  local code = { text = text, is_loose = is_loose }
  return setmetatable(code, Code)
end

---@param key any
---@return boolean
function spell.is_name(key)
  return type(key) == "string" and key:find "^[%a_][%w_]*$" ~= nil and load("local " .. key) ~= nil
end

---@param number number
---@return string
local function spell_number(number)
  if number ~= number then return "(0 / 0)" end
  if math.abs(number) == math.huge then return number > 0 and "math.huge" or "-math.huge" end
  return json.digits(number)
end

---@param item any
---@return string
function spell.value(item)
  if getmetatable(item) == Code then return item.text end
  if type(item) == "number" then return spell_number(item) end
  if type(item) ~= "table" then return (("%q"):format(item):gsub("\\\n", "\\n")) end
  local parts, count = {}, 0
  for i, key in ipairs(options.sorted_keys(item)) do
    local label = spell.is_name(key) and key or "[" .. spell.value(key) .. "]"
    count = key == count + 1 and key or count
    parts[i] = (key == count and count > 0 and "" or label .. " = ") .. spell.value(item[key])
  end
  return #parts == 0 and "{}" or "{ " .. table.concat(parts, ", ") .. " }"
end

---@param list any[]
---@param first integer
---@param last integer
---@return string
function spell.list(list, first, last)
  local parts = {}
  for i = first, last do
    parts[#parts + 1] = spell.value(list[i])
  end
  return table.concat(parts, ", ")
end

---@param holder string
---@param keys any[]
---@return string
function spell.field(holder, keys)
  for _, key in ipairs(keys) do
    holder = holder .. (spell.is_name(key) and "." .. key or "[" .. spell.value(key) .. "]")
  end
  return holder
end

---@param item any
---@return string
local function operand(item)
  local text = spell.value(item)
  local is_loose = getmetatable(item) == Code and item.is_loose or text:find "^%-"
  return is_loose and "(" .. text .. ")" or text
end

local OPERATORS = { add = "+", sub = "-", mul = "*", div = "/", pow = "^" }
for op in pairs(graph.OPERATORS) do
  OPERATORS[op] = op
end

local OTHER_SIZE = '"the net was exported at a size for which its code does something else"'

local MAKERS = options.set "cat stack tensor from_bytes zeros ones full range rand randn"

---@param op string
---@param with any[]
---@param count integer of the arguments
---@return dnn.Code
local function spell_op(op, with, count)
  if OPERATORS[op] then
    return spell.code(("%s %s %s"):format(operand(with[1]), OPERATORS[op], operand(with[2])), true)
  elseif op == "expect" then
    local test = ("%s %s %s"):format(spell.value(with[1]), with[2], spell.value(with[3]))
    return spell.code(("assert(%s, %s)"):format(test, OTHER_SIZE))
  elseif op == "dtype" or op == "device" then
    return spell.code(with[1] and operand(with[1]) .. "." .. op or "dnn.device()")
  elseif op == "index" then
    return spell.code(("%s[%s]"):format(operand(with[1]), spell.value(with[2])))
  end
  local home = MAKERS[op] and "dnn." or ops[op] and "dnn.ops."
  if home then return spell.code(("%s%s(%s)"):format(home, op, spell.list(with, 1, count))) end
  local is_method = getmetatable(with[1]) == Code
  local call = is_method and "%s:%s(%s)" or "dnn.tensor(%s):%s(%s)"
  return spell.code(
    call:format(operand(with[1]), op == "cast" and "to" or op, spell.list(with, 2, count))
  )
end

---For each value, the steps that read it. The graph's results count as a step after the last.
---@param stored dnn.StoredGraph
---@return table<dnn.Slot, integer[]>
local function find_readers(stored)
  local readers = {}
  for i = 1, #stored.steps + 1 do
    map_nested(stored.steps[i] and stored.steps[i].arguments or stored.results, function(item)
      if not programs.is_slot(item) then return end
      readers[item] = readers[item] or {}
      table.insert(readers[item], i)
    end)
  end
  return readers
end

local MOST_NESTED = 3

---Decides which steps are written inside the one that reads them.
---@param steps dnn.Step[]
---@param readers table<dnn.Slot, integer[]>
---@return integer[] statements the step in whose statement each one is written
local function find_statements(steps, readers)
  local hosts, weights, statements, has_writes = {}, {}, {}, false
  for _, step in ipairs(steps) do
    has_writes = has_writes or (step.op or ""):find "_$" ~= nil
  end
  for i, step in ipairs(steps) do
    local own = #step.gives == 1 and readers[step.gives[1]] or {}
    local is_free = graph.QUERIES[step.op] or graph.OPERATORS[step.op]
    local weight, host = (weights[i] or 0) + (is_free and 0 or 1), own[1]
    if #own == 1 and (weight == 0 or not has_writes and weight <= MOST_NESTED) then
      local is_near = (steps[host] or {}).layer == step.layer
      if is_free or is_near and (step.op or host > #steps and i == #steps) then
        hosts[i], weights[host] = host, (weights[host] or 0) + weight
      end
    end
  end
  for i = #steps + 1, 1, -1 do
    statements[i] = statements[hosts[i]] or i
  end
  return statements
end

---@param index integer
---@return string
function spell.variable(index) return index == 1 and "x" or "x" .. index end

---@param item any
---@return any
local function spell_constant(item)
  if not programs.is_reference(item) then return item end
  return spell.code(spell.field(item.from, item.keys))
end

---@param step dnn.Step
---@param ... any
---@return dnn.Code
local function spell_step(step, ...)
  local with = table.pack(...)
  local code
  if step.op then
    code = spell_op(step.op, with, with.n)
  else
    local mode = step.training ~= nil and (":train(%s)"):format(step.training) or ""
    local layer = spell_constant(step.module).text
    code = spell.code(("%s%s(%s)"):format(layer, mode, spell.list(with, 1, with.n)))
  end
  if not step.no_grad then return code end
  return spell.code(("dnn.no_grad(function() return %s end)"):format(code.text))
end

---The body of a `forward`. Variables are used again, since a function can have only 200.
---@param program dnn.Program
---@return string[] lines
function spell.program(program)
  local stored = programs.decode(program)
  local readers, lines, at = find_readers(stored), {}, 0
  local statements, last_reads = find_statements(stored.steps, readers), {}
  local function assign(values)
    local variables, index = {}, 0
    for i, value in ipairs(values) do
      repeat
        index = index + 1
      until (last_reads[index] or 0) <= at
      variables[i], last_reads[index] = spell.code(spell.variable(index)), at
      for _, reader in ipairs(readers[value] or {}) do
        last_reads[index] = math.max(last_reads[index], statements[reader])
      end
    end
    return variables
  end
  local function perform(step, ...)
    at = at + 1
    local code = spell_step(step, ...)
    if statements[at] ~= at then return { code } end
    local variables = assign(step.gives)
    local targets = variables[1] and spell.list(variables, 1, #variables) .. " = " or ""
    local note = step.layer and " -- " .. step.layer:gsub("%c", " ") or ""
    table.insert(lines, targets .. code.text .. note)
    return variables
  end
  local machine = { perform = perform, constant = spell_constant }
  local results = graph.run(stored, assign(stored.inputs), machine)
  table.insert(lines, "return " .. spell.list(results, 1, results.n))
  if #last_reads > #stored.inputs then
    table.insert(lines, 1, "local " .. spell.variables(#stored.inputs + 1, #last_reads))
  end
  return lines
end

---@param first integer
---@param last integer
---@return string
function spell.variables(first, last)
  local names = {}
  for index = first, last do
    names[#names + 1] = spell.variable(index)
  end
  return table.concat(names, ", ")
end

return spell
