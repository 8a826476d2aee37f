local core = require "dnnlua.core"

local PATIENCE_SECONDS = 2

---Says what is being done, unless the result is closed within two seconds.
---@param doing string such as "compiling the step"
---@return dnn.core.Notice
return function(doing) return core.say_later(doing .. "...\n", PATIENCE_SECONDS) end
