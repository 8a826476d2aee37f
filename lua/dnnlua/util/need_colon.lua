-- Catches a method that is called with a dot, which would take its first argument for its object.
local errors = require "dnnlua.util.errors"

---@param ... any
---@return any ...
local function all(...) return ... end

---Replaces methods by ones that check their object.
---@param class table
---@param object string what users call one, such as "net"
---@param names string[] the class need not have all
return function(class, object, names)
  for _, name in ipairs(names) do
    local method = class[name]
    class[name] = method
      and function(self, ...)
        if type(self) ~= "table" or self[name] == nil then
          errors.raise("%s is a method; call it with a colon, as in %s:%s()", name, object, name)
        end
        return all(method(self, ...)) -- a tail call would drop its name from error messages
      end
  end
end
