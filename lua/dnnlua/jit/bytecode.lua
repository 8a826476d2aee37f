-- Lua 5.4's instructions and constants, as lopcodes.h and ldump.c lay them out.
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"

local bytecode = {}

local NAMES = [[
  MOVE LOADI LOADF LOADK LOADKX LOADFALSE LFALSESKIP LOADTRUE LOADNIL GETUPVAL SETUPVAL GETTABUP
  GETTABLE GETI GETFIELD SETTABUP SETTABLE SETI SETFIELD NEWTABLE SELF ADDI ADDK SUBK MULK MODK POWK
  DIVK IDIVK BANDK BORK BXORK SHRI SHLI ADD SUB MUL MOD POW DIV IDIV BAND BOR BXOR SHL SHR MMBIN
  MMBINI MMBINK UNM BNOT NOT LEN CONCAT CLOSE TBC JMP EQ LT LE EQK EQI LTI LEI GTI GEI TEST TESTSET
  CALL TAILCALL RETURN RETURN0 RETURN1 FORLOOP FORPREP TFORPREP TFORCALL TFORLOOP SETLIST CLOSURE
  VARARG VARARGPREP EXTRAARG
]]

---@type string[]
local OPCODES = {}
for name in NAMES:gmatch "%S+" do
  table.insert(OPCODES, name)
end

-- An operand that holds a small integer has this added to it.
bytecode.INTEGER_BIAS = 127

---Registers, upvalues and constants count from 0.
---@param word integer
---@return string opcode
---@return integer a, integer b, integer c
---@return boolean k whether a stored value or a method's name is a constant, and not a register
function bytecode.decode(word)
  return OPCODES[(word & 0x7f) + 1],
    word >> 7 & 0xff,
    word >> 16 & 0xff,
    word >> 24 & 0xff,
    word >> 15 & 1 == 1
end

local HEADER_BYTES = 32
local NUMBER_FORMATS, FALSE, TRUE, NIL = { [3] = "j", [19] = "n" }, 1, 17, 0

---@param f function
---@return table<integer, any>
local function read_constants(f)
  local dump, at = string.dump(f, true), HEADER_BYTES + 1
  local function read(format)
    local value
    value, at = format:unpack(dump, at)
    return value
  end
  local function read_size()
    local size = 0
    repeat
      local byte = read "B"
      size = size << 7 | byte & 0x7f
    until byte >= 0x80
    return size
  end
  for _ = 1, 3 do
    read_size() -- its source's name, which is stripped, and its first and last lines
  end
  at = at + 3 -- its numbers of parameters and registers, and whether it takes more arguments
  read("c" .. 4 * read_size())
  local constants = {}
  for i = 0, read_size() - 1 do
    local tag = read "B"
    if NUMBER_FORMATS[tag] then
      constants[i] = read(NUMBER_FORMATS[tag])
    elseif tag == FALSE or tag == TRUE then
      constants[i] = tag == TRUE
    elseif tag ~= NIL then
      constants[i] = read("c" .. read_size() - 1)
    end
  end
  return constants
end

---@type table<function, table<integer, any>>
local known = setmetatable({}, { __mode = "k" })

---@param f function
---@return table<integer, any>
function bytecode.constants(f)
  known[f] = known[f] or read_constants(f)
  return known[f]
end

local next_instruction, is_checked = core.next_instruction, false

---Fails unless this Lua's frames, instructions and constants read as they should. Those of 5.4.0 to
---5.4.8 do, but Lua does not promise it.
function bytecode.check_lua()
  if is_checked then return end
  local probe, seen = assert(load "local t = ... return t.key - 0.5"), {}
  local thread = coroutine.create(probe)
  debug.sethook(thread, function()
    local opcode, _, _, c = bytecode.decode(next_instruction(2))
    if opcode == "GETFIELD" or opcode == "SUBK" then
      table.insert(seen, bytecode.constants(probe)[c])
    end
  end, "", 1)
  is_checked = coroutine.resume(thread, { key = 1 }) and seen[1] == "key" and seen[2] == 0.5
  if is_checked then return end
  errors.raise "dnnlua cannot follow the code of this build of Lua; use one of Lua 5.4.0 to 5.4.8"
end

return bytecode
