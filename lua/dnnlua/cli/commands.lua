-- The subcommands: `dnnlua NAME` runs scripts/NAME.lua.
local files = require "dnnlua.util.files"
local library = require "dnnlua.util.library"

local commands = {}

---@param name string
---@return string? path the command's script, if there is such a command
function commands.find(name)
  if not name:match "^[%w_-]+$" then return nil end
  return (package.searchpath(name, library.SCRIPTS .. "?.lua"))
end

---@return string[] names in alphabetical order
function commands.names()
  local names = {}
  for _, file in ipairs(files.list(library.SCRIPTS)) do
    local name = file:match "^(.*)%.lua$"
    if name and commands.find(name) then table.insert(names, name) end
  end
  return names
end

---@param name string
---@return string line the first comment of its script
function commands.summary(name)
  return ("\n" .. files.head(assert(commands.find(name)))):match "\n%-%-+ *([^\r\n]*)" or ""
end

---Has a command's script return what it gives to `arguments.main`, and run nothing.
---@param name string
---@return dnn.cli.Command
function commands.describe(name) return assert(loadfile(assert(commands.find(name)))) {} end

return commands
