-- What it takes to start this same dnnlua again.
local lfs = require "lfs"

local shell = {}

shell.dnnlua = assert(lfs.symlinkattributes("/proc/self/exe", "target"))

-- Joins words into a command line.
function shell.quote(...)
  local words = {}
  for i, word in ipairs { ... } do
    words[i] = "'" .. tostring(word):gsub("'", [['\'']]) .. "'"
  end
  return table.concat(words, " ")
end

return shell
