-- What standard output can show.
local core = require "dnnlua.core"

---@return integer columns
---@return boolean has_colour
return function()
  local columns = core.terminal_width(io.stdout)
  local wants_colour = (os.getenv "NO_COLOR" or "") == "" and os.getenv "TERM" ~= "dumb"
  return columns or 80, columns ~= nil and wants_colour
end
