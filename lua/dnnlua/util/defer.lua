-- Cleaning up that also happens if a block raises.

---Calls `action` when the result is closed: `local _ <close> = defer(action)`.
---@param action fun(problem: any) is told the error that ends the block, if one does
---@return table
return function(action)
  return setmetatable({}, { __close = function(_, problem) action(problem) end })
end
