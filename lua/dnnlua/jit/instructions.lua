-- What each instruction of a user's code means for a trace. The observer shows it here just before
-- it runs, so its operands are still in their registers.
--
-- A number that is read from a variable keeps its formula while it is a temporary in one
-- expression. If that ends in a comparison, an assignment to a variable or arithmetic with a
-- tensor, the formula is used. Any other use fixes the variable, which is always right.
local Formula = require "dnnlua.jit.formula"
local bytecode = require "dnnlua.jit.bytecode"
local errors = require "dnnlua.util.errors"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

---One call of a user's function.
---@class dnn.Frame
---@field f function
---@field constants table<integer, any>
---@field has_names boolean false for stripped code, whose locals all look like temporaries
---@field formulas table<integer, dnn.Formula> by register
---@field registers table<integer, any> those that the instruction in hand names
---@field names table<integer, string> theirs, which are in brackets unless they are variables

---@alias dnn.Handler fun(observer: dnn.Observer, frame: dnn.Frame, ...: any): integer?, dnn.Tensor?

local instructions = {}

---@param f function
---@return dnn.Frame
function instructions.new_frame(f)
  local frame = { f = f, constants = bytecode.constants(f), formulas = {}, registers = {} }
  frame.names, frame.has_names = {}, debug.getinfo(f, "S").source ~= "=?"
  return frame
end

---@param frame dnn.Frame
---@param register integer
---@return dnn.Formula?
local function take(frame, register)
  local formula = frame.formulas[register]
  frame.formulas[register] = nil
  return formula
end

---@param formula? dnn.Formula
local function fix(formula)
  if formula then formula:fix() end
end

---@param frame dnn.Frame
---@param first? integer the lowest register to fix
function instructions.fix_all(frame, first)
  for register in pairs(frame.formulas) do
    if register >= (first or 0) then fix(take(frame, register)) end
  end
end

---@param value dnn.Value
---@return boolean
local function is_from_numbers(value)
  if value.kind ~= "map" then return trace.active.number_arguments[value] ~= nil end
  local has_argument = false
  for _, input in ipairs(value.inputs) do
    if input.kind ~= "constant" and not is_from_numbers(input) then return false end
    has_argument = has_argument or input.kind ~= "constant"
  end
  return has_argument
end

---Whether an item is a tensor only because the function is compiled.
---@param item any
---@return boolean
function instructions.stands_for_number(item)
  local cell = state.is_tensor(item) and state.of(item).cell
  return cell and cell.trace == trace.active and item:dim() == 0 and is_from_numbers(cell.value)
end

---Raises an error that ends the trace even if the user's code catches it.
---@param format string
---@param ... any
function instructions.refuse(format, ...)
  local variables = trace.active.variables --[[@as dnn.Variables]]
  variables.refusal = select(2, pcall(errors.raise, format, ...))
  error(variables.refusal, 0)
end

---@param name? string
---@param use string
function instructions.refuse_number(name, use)
  if trace.active.is_rule then
    local message = "an update rule gets o.step, o.lr, o.weight_decay and scheduled options as "
      .. "tensors, so they cannot %s; use eq() and where(), as in o.step:eq(1):where(a, b)"
    instructions.refuse(message, use)
  end
  instructions.refuse(
    "%s is a tensor inside dnn.compile, as all number arguments are, so it cannot %s; "
      .. "use eq() and where(), or decide outside and pass a boolean or a string",
    name and name:match "^[%w_]+$" or "a number argument",
    use
  )
end

local stands_for_number, refuse_number = instructions.stands_for_number, instructions.refuse_number

---@param name? string of an argument that the function has only a copy of
---@param use string
---@return string
local function explain_copy(name, use)
  name = name and name:match "^[%w_]+$" or "an argument"
  local message = "%s is a copy inside dnn.compile, as all tensors and plain tables among its "
    .. "arguments are, so it cannot %s; decide outside, and pass a boolean or a string"
  if trace.active.is_rule then
    message = "%s stands for many parameters in an update rule, so it cannot %s; set a parameter's "
      .. "lr_mult or decay_mult, or give it a rule of its own with dnn.optim.combine"
  end
  return message:format(name, use)
end

---@param observer dnn.Observer
---@param frame dnn.Frame
---@param object table
---@param register integer
---@return any
local function key_in(observer, frame, object, register)
  local key, name = frame.registers[register], frame.names[register]
  fix(take(frame, register))
  if stands_for_number(key) then refuse_number(name, "be a table's key") end
  if trace.active.stand_ins[key] and observer.era:is_older(object) then
    instructions.refuse("%s", explain_copy(name, "be the key of a table from outside"))
  end
  return key
end

---An argument's copy equals nothing else, though the argument itself may.
---@param observer dnn.Observer
---@param copy any
---@param other any
---@param name? string
local function check_identity(observer, copy, other, name)
  local stand_ins, use = trace.active.stand_ins, "be compared with == or ~="
  local find, find_other = stand_ins[copy], stand_ins[other]
  if not find or type(copy) ~= type(other) or rawequal(copy, other) then return end
  if find == true then
    local is_alike = getmetatable(other) == getmetatable(copy)
    if is_alike and (find_other or observer.era:is_older(other)) then
      instructions.refuse("%s", explain_copy(name, use))
    end
  else
    local problem = explain_copy(name, use) .. errors.place()
    table.insert(trace.active.before, function()
      if find() == (find_other and find_other() or other) then error(problem, 0) end
    end)
  end
end

---@type table<string, dnn.Handler>
local HANDLERS = {}

-- These read no temporary, so formulas outlast them.
for name in ("MOVE LOADI LOADF LOADK NEWTABLE MMBIN MMBINI MMBINK"):gmatch "%S+" do
  HANDLERS[name] = function(_, frame, _, b)
    if name == "MOVE" then fix(take(frame, b)) end
  end
end

function HANDLERS.CALL(_, frame, a) instructions.fix_all(frame, a) end

function HANDLERS.GETUPVAL(observer, frame, a, b)
  frame.formulas[a] = observer:read_upvalue(frame.f, b + 1)
end

function HANDLERS.GETTABUP(observer, frame, a, b, c)
  fix(observer:read_upvalue(frame.f, b + 1))
  local name, object = debug.getupvalue(frame.f, b + 1)
  frame.formulas[a] = observer:read_field(object, frame.constants[c], name)
end

function HANDLERS.GETTABLE(observer, frame, a, b, c)
  local object = frame.registers[b]
  if type(object) ~= "table" then return instructions.fix_all(frame) end
  frame.formulas[a] =
    observer:read_field(object, key_in(observer, frame, object, c), frame.names[b])
end

function HANDLERS.GETI(observer, frame, a, b, c)
  frame.formulas[a] = observer:read_field(frame.registers[b], c, frame.names[b])
end

function HANDLERS.GETFIELD(observer, frame, a, b, c)
  frame.formulas[a] = observer:read_field(frame.registers[b], frame.constants[c], frame.names[b])
end

function HANDLERS.SELF(observer, frame, _, b, c, k)
  local key = (k and frame.constants or frame.registers)[c]
  fix(observer:read_field(frame.registers[b], key, frame.names[b]))
end

function HANDLERS.LEN(observer, frame, _, b)
  local list = frame.registers[b]
  if type(list) ~= "table" then return end
  for key = math.max(rawlen(list), 1), rawlen(list) + 1 do
    fix(observer:read_field(list, key, frame.names[b]))
  end
end

function HANDLERS.SETUPVAL(observer, frame, a, b)
  local formula = take(frame, a)
  if not observer:write_upvalue(frame.f, b + 1, formula) then fix(formula) end
end

---@param find fun(observer: dnn.Observer, frame: dnn.Frame, ...: integer): any, any, string?
---@return dnn.Handler
local function storing(find)
  return function(observer, frame, a, b, c, k)
    local object, key, name = find(observer, frame, a, b)
    local formula = not k and take(frame, c) or nil
    if not observer:write_field(object, key, name, formula) then fix(formula) end
  end
end

HANDLERS.SETTABUP = storing(function(observer, frame, a, b)
  fix(observer:read_upvalue(frame.f, a + 1))
  local name, object = debug.getupvalue(frame.f, a + 1)
  return object, frame.constants[b], name
end)

HANDLERS.SETTABLE = storing(function(observer, frame, a, b)
  local object = frame.registers[a]
  if type(object) ~= "table" then return instructions.fix_all(frame) end
  return object, key_in(observer, frame, object, b), frame.names[a]
end)

HANDLERS.SETI = storing(function(_, frame, a, b) return frame.registers[a], b, frame.names[a] end)

HANDLERS.SETFIELD = storing(
  function(_, frame, a, b) return frame.registers[a], frame.constants[b], frame.names[a] end
)

---Where an instruction's last operand is.
---@type table<string, fun(frame: dnn.Frame, operand: integer): any, dnn.Formula?>
local OPERANDS = {
  [""] = function(frame, operand) return frame.registers[operand], take(frame, operand) end,
  K = function(frame, operand) return frame.constants[operand] end,
  I = function(_, operand) return operand - bytecode.INTEGER_BIAS end,
}

---A tensor to take the place of a number that has changed before. Others stay constants.
---@param observer dnn.Observer
---@param formula any the number's dnn.Formula
---@param other any the other operand
---@return dnn.Tensor?
local function as_input(observer, formula, other)
  local is_float = state.is_tensor(other) and state.value(other):is_float()
  if not is_float or not observer.changing:has_any(formula.sources) then return formula:fix() end
  local dtype, device = other.dtype == "f64" and "f64" or "f32", trace.active.device
  return state.wrap(trace.feed(device, dtype, formula.compute), device)
end

for name, operator in pairs {
  ADD = function(x, y) return x + y end,
  SUB = function(x, y) return x - y end,
  MUL = function(x, y) return x * y end,
  DIV = function(x, y) return x / y end,
  IDIV = function(x, y) return x // y end,
  MOD = function(x, y) return x % y end,
  POW = function(x, y) return x ^ y end,
} do
  for suffix, last in pairs(OPERANDS) do
    HANDLERS[name .. suffix] = function(observer, frame, a, b, c)
      local x, of_x = frame.registers[b], take(frame, b)
      local y, of_y = last(frame, c)
      if not of_x and not of_y then return end
      if type(x) ~= "number" then return c, as_input(observer, of_y, x) end
      if type(y) ~= "number" then return b, as_input(observer, of_x, y) end
      frame.formulas[a] =
        Formula.apply(operator, of_x or Formula.constant(x), of_y or Formula.constant(y))
    end
  end
end

for name, operator in pairs {
  EQ = function(x, y) return x == y end,
  LT = function(x, y) return x < y end,
  LE = function(x, y) return x <= y end,
  GT = function(x, y) return x > y end,
  GE = function(x, y) return x >= y end,
} do
  for suffix, last in pairs(OPERANDS) do
    HANDLERS[name .. suffix] = function(observer, frame, a, b)
      local x, of_x = frame.registers[a], take(frame, a)
      local y, of_y = last(frame, b)
      if type(x) ~= "number" or type(y) ~= "number" then
        local is_x, is_y = stands_for_number(x), stands_for_number(y)
        if name == "EQ" and (is_x or type(x) == "number") and (is_y or type(y) == "number") then
          refuse_number(frame.names[is_x and a or b], "be compared with == or ~=")
        elseif name == "EQ" and suffix == "" then
          check_identity(observer, x, y, frame.names[a])
          check_identity(observer, y, x, frame.names[b])
        end
        fix(of_x or of_y)
      elseif of_x or of_y then
        local outcome = operator(x, y)
        local test =
          Formula.apply(operator, of_x or Formula.constant(x), of_y or Formula.constant(y))
        observer.variables:require(function() return test.compute() == outcome end, test.sources[1])
      end
    end
  end
end

-- The level of the stack at which `follow` finds the user's function.
local USER = 3

---A handler may return a register, and a tensor to put in it.
---@param observer dnn.Observer
---@param frame dnn.Frame
---@param opcode string
---@param a integer
---@param b integer
---@param c integer
---@param k boolean
function instructions.follow(observer, frame, opcode, a, b, c, k)
  local handler = HANDLERS[opcode]
  if not handler then return instructions.fix_all(frame) end
  for register in pairs(frame.formulas) do
    local is_temporary = debug.getlocal(USER, register + 1) == "(temporary)" and frame.has_names
    if not is_temporary then fix(take(frame, register)) end
  end
  local registers, names = frame.registers, frame.names
  names[a], registers[a] = debug.getlocal(USER, a + 1)
  names[b], registers[b] = debug.getlocal(USER, b + 1)
  names[c], registers[c] = debug.getlocal(USER, c + 1)
  local register, tensor = handler(observer, frame, a, b, c, k)
  if tensor then debug.setlocal(USER, register + 1, tensor) end
end

return instructions
