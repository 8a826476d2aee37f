---A size as people read it: 210 MiB, 7.6 GiB.
---@param bytes number
---@return string
return function(bytes)
  if bytes < 1 << 30 then return ("%.0f MiB"):format(bytes / (1 << 20)) end
  return ("%.1f GiB"):format(bytes / (1 << 30))
end
