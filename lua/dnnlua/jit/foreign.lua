-- Which C functions a user's code may call while it is traced. The observer cannot see into them,
-- so a function is only allowed if its arguments are known to settle what it gives, or if all that
-- it does is output.
local core = require "dnnlua.core"
local instructions = require "dnnlua.jit.instructions"
local random = require "dnnlua.ops.random"
local trace = require "dnnlua.graph.trace"

local foreign = {}

local DRAW = "draw with dnn.rand, as in `dnn.rand(1):lt(p):where(a, b)`"
local SEED = "call it outside the function"
local PASS = "pass its result in, as an argument or in a tensor"

---The functions that give something new on each call, with their names and what to do instead.
---@type table<function, string[]>
local UNREPEATABLE = {
  [math.random] = { "math.random", DRAW },
  [math.randomseed] = { "math.randomseed", SEED },
  [random.seed] = { "dnn.seed", SEED },
  [os.clock] = { "os.clock", PASS },
  [os.date] = { "os.date", PASS },
  [os.time] = { "os.time", PASS },
  [io.read] = { "io.read", PASS },
  [io.lines] = { "io.lines", PASS },
  [io.stdin.read] = { "file:read", PASS },
  [io.stdin.lines] = { "file:lines", PASS },
  [dofile] = { "dofile", PASS },
  [loadfile] = { "loadfile", PASS },
}

---@type table<function, true>
local KNOWN = {}

---@param functions table
local function allow(functions)
  for _, f in pairs(functions) do
    if type(f) == "function" then KNOWN[f] = true end
  end
end

for _, functions in ipairs { _G, coroutine, core, math, package.searchers, string, table, utf8 } do
  allow(functions)
end
allow { debug.getinfo, debug.getlocal, debug.getmetatable, debug.traceback } -- for error handlers
allow { io.flush, io.open, io.type, io.write, os.exit, os.getenv }
allow { (ipairs {}), (utf8.codes ""), (utf8.codes("", true)) }
allow(getmetatable "")
allow(getmetatable(io.stdout))
allow { io.stdout.close, io.stdout.flush, io.stdout.setvbuf, io.stdout.write }
-- A C function that builds a long string closes a box of Lua's, whose class is made at first need.
local _ = (" "):rep(1 << 14)
for name, class in pairs(debug.getregistry()) do
  if name == "_UBOX*" or type(name) == "string" and name:find "^dnn%." then allow(class) end
end

---These would take a number argument for the tensor that stands for it.
local NEED_NUMBERS = {
  [math.tointeger] = "math.tointeger",
  [math.type] = "math.type",
  [rawequal] = "rawequal",
  [rawget] = "rawget",
  [tonumber] = "tonumber",
  [tostring] = "tostring",
}

---@param name string
---@param advice string
local function refuse(name, advice)
  if not trace.active.is_rule then
    advice = advice .. ", or run eagerly, as a Solver does with compile = false"
  end
  local message = "%s cannot be compiled, because it would run once and not on every call; %s"
  instructions.refuse(message, name, advice)
end

---@param f function in C or in Lua
function foreign.check_is_repeatable(f)
  if UNREPEATABLE[f] then refuse(table.unpack(UNREPEATABLE[f])) end
end

---@param f function in C
---@param name? string as the user's code spells it
---@param arguments table as from table.pack
---@param era dnn.core.Era of the trace
function foreign.check_call(f, name, arguments, era)
  for i = 0, arguments.n do
    local argument = i == 0 and select(2, debug.getupvalue(f, 1)) or arguments[i]
    if type(argument) == "thread" and era:is_older(argument) then
      refuse("resuming a coroutine that was made outside the function", PASS)
    elseif NEED_NUMBERS[f] and instructions.stands_for_number(argument) then
      instructions.refuse_number(nil, "be given to " .. NEED_NUMBERS[f])
    end
  end
  if f == io.open and tostring(arguments[2] or "r"):find "^r" then
    refuse("reading a file", PASS)
  end
  if era:is_older(f) and not KNOWN[f] then
    refuse(name and ('the C function "%s"'):format(name) or "a C function", PASS)
  end
end

return foreign
