local core = require "dnnlua.core"
local ranks = require "dnnlua.ranks"

local PATIENCE_SECONDS = 2

---Says what is being done, unless the result is closed within two seconds.
---@param doing string such as "compiling the step"
---@return dnn.core.Notice
return function(doing)
  return core.say_later(ranks.rank == 0 and doing .. "...\n" or "", PATIENCE_SECONDS)
end
