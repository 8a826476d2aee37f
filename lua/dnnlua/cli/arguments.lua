-- An argparse parser that behaves like the rest of dnnlua, for commands and for users' scripts.
local argparse = require "argparse"
local errors = require "dnnlua.cli.errors"
local options = require "dnnlua.cli.options"

local arguments = {}

---Makes a parser that exits with status 2 on wrong usage. `parser:error(message)` does the same
---for a problem that the script finds itself.
---@param name string the command, such as "time"
---@param description string
---@return any parser
function arguments.parser(name, description)
  local parser = argparse("dnnlua " .. name, description, options.DEVICE_HELP)
  function parser.error(_, message)
    errors.print(("%s; see dnnlua %s --help"):format(message, name))
    os.exit(2, true)
  end
  return parser
end

return arguments
