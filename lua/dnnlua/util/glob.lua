-- Selects dotted paths by name or glob.

---Whether `path`, or a layer that contains it, matches. `*` is any text and `?` any character.
---@param path string
---@param globs string|string[]
---@return boolean
return function(path, globs)
  if type(globs) == "string" then globs = { globs } end
  for _, glob in ipairs(globs) do
    local pattern = "^" .. glob:gsub("[^%w*?]", "%%%0"):gsub("%*+", ".*"):gsub("%?", ".")
    if path:find(pattern .. "$") or path:find(pattern .. "%.") then return true end
  end
  return false
end
