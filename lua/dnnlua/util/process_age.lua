---Seconds since this process began, which includes loading and opening the device.
---@return number
return function()
  local stat <close> = assert(io.open "/proc/self/stat")
  local uptime <close> = assert(io.open "/proc/uptime")
  -- The 20th field after the program's name is its start, in hundredths of a second since boot.
  local start = stat:read("a"):match(".*%)" .. (" %S+"):rep(19) .. " (%d+)")
  return uptime:read "n" - tonumber(start) / 100
end
