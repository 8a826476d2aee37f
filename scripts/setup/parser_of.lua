local arguments = require "dnnlua.cli.arguments"
local commands = require "dnnlua.cli.commands"

---Runs a command's script up to the moment that it would read its arguments.
---@param name string
---@return any parser
return function(name)
  local make_parser, parser = arguments.parser, nil
  ---@diagnostic disable-next-line: duplicate-set-field
  function arguments.parser(...)
    parser = make_parser(...)
    function parser.parse() error(parser) end
    return parser
  end
  _G.arg = { "--help" }
  local _, ending = pcall(assert(loadfile(commands.find(name))), "--help")
  arguments.parser = make_parser
  if not parser or ending ~= parser then
    error(("the command %s did not come to a parser: %s"):format(name, ending), 0)
  end
  return parser
end
