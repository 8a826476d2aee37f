-- Compiles chunks so that their top-level locals last into the chunks after them.
--
-- A chunk ends by handing over one closure for each name in it. Those with an upvalue of that name
-- hold a local, and later chunks are joined to the same upvalue. So a function from an earlier line
-- and the line that is typed now see one variable, as they would in one file.
local syntax = require "dnnlua.cli.repl.syntax"

---@class dnn.cli.Locals
---@field package holders table<string, fun(): any> the variable is each one's first upvalue
---@field package running? function the chunk that was compiled last
local Locals = {}
Locals.__index = Locals

local DEEPEST_LEVEL = 300 -- after a stack overflow, a walk to the bottom takes minutes

-- Something to close rules out tail calls, which would take the user's line off the stack.
local WRAPPER = "local %s = ...; return function(...) local __frame <close> = nil; %s\nend"

-- Lua's own globals, as they were before the user's code. Wrapping `print` harms nothing.
local globals, next, BUILT_IN = _G, next, {}
for name, value in next, globals do
  if name ~= "print" and name ~= "dnn" and name ~= "arg" then BUILT_IN[name] = value end
end

---@return dnn.cli.Locals
function Locals.new() return setmetatable({ holders = {} }, Locals) end

---Declares a new local.
---@param name string
---@param value any
function Locals:declare(name, value)
  self.holders[name] = function() return value end
end

---The local of that name, or else the global.
---@param name string
---@return any
function Locals:get(name)
  if self.holders[name] then return self.holders[name]() end
  return _G[name]
end

---@return table<string, any>
function Locals:names() return self.holders end

---@param closures table<string, fun(): any>
---@package
function Locals:keep(closures)
  for name, closure in pairs(closures) do
    local upvalue = debug.getupvalue(closure, 1)
    if upvalue == name then self.holders[name] = closure end
    if not upvalue then self:declare(name, closure()) end -- a <const> that Lua has folded
  end
end

---Puts a statement last in a chunk, or before its closing `return`, and keeps the lines' numbers.
---@param code string
---@param statement string
---@return string
local function with_last_statement(code, statement)
  if load(code .. "\n" .. statement) then return code .. "\n" .. statement end
  for at in code:gmatch "()%f[%w_]return%f[^%w_]" do
    local before = code:sub(1, at - 1)
    local is_in_comment = load(before .. ")")
    if load(before) and not is_in_comment then
      return before .. statement .. code:sub(#before + 1)
    end
  end
  return code
end

---@param code string a whole chunk without syntax errors
---@param chunk_name string
---@return function
function Locals:compile(code, chunk_name)
  local visible, closures = { "__keep" }, {}
  for _, name in ipairs(syntax.names(code)) do
    if self.holders[name] then visible[#visible + 1] = name end
    closures[#closures + 1] = ("%s = function() return %s end"):format(name, name)
  end
  code = with_last_statement(code, (";__keep { %s };"):format(table.concat(closures, ", ")))
  local make, problem = load(WRAPPER:format(table.concat(visible, ", "), code), chunk_name, "t")
  local chunk = (make or error(problem, 0))(function(kept) self:keep(kept) end)
  for i = 1, debug.getinfo(chunk, "u").nups do
    local holder = self.holders[debug.getupvalue(chunk, i)]
    if holder then debug.upvaluejoin(chunk, i, holder, 1) end
  end
  self.running = chunk
  return chunk
end

---After `type = "test"` neither the library nor the prompt could work. Such globals get their
---values back, and the user's become locals.
function Locals:restore_built_ins()
  for name, value in next, BUILT_IN do
    if globals[name] ~= value then
      self:declare(name, globals[name])
      globals[name] = value
    end
  end
end

---Keeps the locals of a chunk that will not reach its end. Call it from a message handler.
function Locals:rescue()
  if not self.running then return end
  local level = 2
  while (debug.getinfo(level, "f") or {}).func ~= self.running do
    if level == DEEPEST_LEVEL then return end
    level = level + 1
  end
  for i = 2, math.huge do -- the first is the wrapper's
    local name, value = debug.getlocal(level, i)
    if not name or name:find "^%(" then return end -- a loop begins, or temporaries do
    self:declare(name, value)
  end
end

return Locals
