-- Changes that last for one block, and are undone even if it raises.

---Sets `object[key]` until the result is closed: `local _ <close> = scope(object, key, value)`.
---@param object table
---@param key any
---@param value any
---@return table
return function(object, key, value)
  local before = object[key]
  object[key] = value
  return setmetatable({}, { __close = function() object[key] = before end })
end
