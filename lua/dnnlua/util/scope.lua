-- Changes that last for one block, and are undone even if it raises.

local scope = {}

local RESTORING = { __close = function(saved) saved[1][saved[2]] = saved[3] end }

---Sets `object[key]` until the result is closed: `local _ <close> = scope.set(object, key, value)`.
---@param object table
---@param key any
---@param value any
---@return table
function scope.set(object, key, value)
  local saved = { object, key, object[key] }
  object[key] = value
  return setmetatable(saved, RESTORING)
end

---Calls `action` when the result is closed: `local _ <close> = scope.defer(action)`.
---@param action fun(problem: any) is told the error that ends the block, if one does
---@return table
function scope.defer(action)
  return setmetatable({}, { __close = function(_, problem) action(problem) end })
end

return scope
