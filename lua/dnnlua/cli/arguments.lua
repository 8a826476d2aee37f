-- An argparse parser that behaves like the rest of dnnlua, for commands and for users' scripts.
local argparse = require "argparse"
local errors = require "dnnlua.cli.errors"
local likely = require("dnnlua.util.errors").likely
local options = require "dnnlua.cli.options"

local arguments = {}

---argparse has advice only for a slip of one letter, and gives it on a line of its own.
---@param parser any
---@param message string
---@return string
local function with_advice(parser, message)
  local given, known = message:match "^unknown option '%-+(.-)'", {}
  for _, option in ipairs(parser._options) do
    known[#known + 1] = not option._hidden and option._name:match "^%-%-(.*)" or nil
  end
  local meant = given and likely(given, known)
  message = message:gsub("\nDid you mean.*", "")
  return meant and ("%s (did you mean --%s?)"):format(message, meant) or message
end

---Makes a parser that exits with status 2 on wrong usage. `parser:error(message)` does the same
---for a problem that the script finds itself.
---@param name string the command, such as "time"
---@param description string
---@return any parser
function arguments.parser(name, description)
  local parser = argparse("dnnlua " .. name, description, options.DEVICE_HELP)
  function parser:error(message)
    errors.print(("%s; see dnnlua %s --help"):format(with_advice(self, message), name))
    os.exit(2, true)
  end
  return parser
end

return arguments
