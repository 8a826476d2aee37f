-- The dnnlua program, from its arguments to its exit status.
local commands = require "dnnlua.cli.commands"
local core = require "dnnlua.core"
local errors = require "dnnlua.cli.errors"
local options = require "dnnlua.cli.options"
local repl = require "dnnlua.cli.repl"

local cli = {}

local DONE, FAILED, WRONG_USAGE = 0, 1, 2

---@param chunk function?
---@param problem string?
---@return function
local function loaded(chunk, problem) return chunk or error(problem, 0) end

---Lays the words out as `lua` does: the script at 0, and what came before it below.
---@param argv string[]
---@param request dnn.cli.Request
---@return string[]
local function script_arguments(argv, request)
  local script_at = request.script_at or 0
  local arg = table.move(argv, 0, request.script_at or #argv, -script_at, {})
  return table.move(request.arguments, 1, #request.arguments, 1, arg)
end

---@param request dnn.cli.Request
local function prepare(request)
  local dnn = require "dnnlua"
  _G.dnn = dnn
  if request.device then dnn.use(request.device) end
  if request.precision then require("dnnlua.precision").force(request.precision) end
end

---@param request dnn.cli.Request
local function run(request)
  prepare(request)
  for _, code in ipairs(request.code) do
    loaded(load(code, "=(command line)"))()
  end
  if request.script then
    local path = request.script ~= "-" and request.script or nil
    loaded(loadfile(path))(table.unpack(request.arguments))
  end
end

---With nothing to run, a terminal gets the prompt and any other input is the script.
---@param request dnn.cli.Request
local function default_to_input(request)
  if request.script or request.interactive or #request.code > 0 then return end
  if core.terminal_width(io.stdin) then
    request.interactive = true
  else
    request.script = "-"
  end
end

local function print_help() print(options.help(commands.list())) end

local function print_version() print("dnnlua " .. require("dnnlua").version) end

---@param argv string[] the program's name at 0, then its arguments
---@param catch_interrupt fun(on: boolean) makes Ctrl-C raise an error, or end the process again
---@return integer status
function cli.main(argv, catch_interrupt)
  local function attempt(action, ...)
    catch_interrupt(true)
    local ok, report = xpcall(action, errors.describe, ...)
    catch_interrupt(false)
    if not ok then errors.print(report) end
    return ok
  end

  local request, problem = options.parse(argv)
  if not request then
    errors.print(problem .. "; see dnnlua --help")
    return WRONG_USAGE
  end
  if request.help then return attempt(print_help) and DONE or FAILED end
  if request.version then return attempt(print_version) and DONE or FAILED end

  default_to_input(request)
  _G.arg = script_arguments(argv, request)
  if not attempt(run, request) then return FAILED end
  if request.interactive then repl.run(attempt) end
  return DONE
end

return cli
