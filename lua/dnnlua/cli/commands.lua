-- The subcommands: `dnnlua NAME` runs scripts/NAME.lua.
local places = require "dnnlua.util.places"

local commands = {}

---@class dnn.cli.Command
---@field name string
---@field summary string the first comment line of its script

---@param name string
---@return string? path the command's script, if there is such a command
function commands.find(name)
  if not name:match "^[%w_-]+$" then return nil end
  return (package.searchpath(name, places.scripts .. "?.lua"))
end

---@param path string
---@return string
local function summary(path)
  for line in io.lines(path) do
    local comment = line:match "^%-%-+%s*(.*)"
    if comment then return comment end
  end
  return ""
end

---@return dnn.cli.Command[] commands in alphabetical order
function commands.list()
  local list = {}
  for file in require("lfs").dir(places.scripts) do
    local name = file:match "^(.*)%.lua$"
    local path = name and commands.find(name)
    if path then list[#list + 1] = { name = name, summary = summary(path) } end
  end
  table.sort(list, function(a, b) return a.name < b.name end)
  return list
end

return commands
