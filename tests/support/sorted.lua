-- Like `pairs`, but in the keys' order, as every test process must define its tests alike.
local options = require "dnnlua.util.options"

return function(map)
  local keys, at = options.sorted_keys(map), 0
  return function()
    at = at + 1
    return keys[at], map[keys[at]]
  end
end
