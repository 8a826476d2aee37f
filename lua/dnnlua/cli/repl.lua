-- The prompt: reads an expression or a statement, runs it and prints its values.
local errors = require "dnnlua.cli.errors"

local repl = {}

---@param prompt string
---@return string? line
local function read_line(prompt)
  io.stdout:write(prompt):flush()
  return io.stdin:read "l"
end

---@param problem string?
---@return boolean
local function ends_early(problem) return problem ~= nil and problem:sub(-5) == "<eof>" end

---@param text string
---@return function? chunk
---@return string? problem
local function compile(text)
  local expression, expression_problem = load("return " .. text, "=stdin")
  if expression then return expression end
  local statement, problem = load(text, "=stdin")
  return statement, ends_early(expression_problem) and expression_problem or problem
end

---Reads more lines for as long as the text is the start of something.
---@param text string
---@return function? chunk
---@return string? problem
local function complete(text)
  local chunk, problem = compile(text)
  local more = not chunk and ends_early(problem) and read_line ">> "
  if more then return complete(text .. "\n" .. more) end
  return chunk, problem
end

local function print_values(...)
  if select("#", ...) > 0 then print(...) end
end

---Runs until the input ends.
---@param attempt fun(action: function) calls a function and reports its error
function repl.run(attempt)
  for line in function() return read_line "> " end do
    local chunk, problem = complete(line)
    if chunk then
      attempt(function() print_values(chunk()) end)
    else
      errors.print(problem --[[@as string]])
    end
  end
  print()
end

return repl
