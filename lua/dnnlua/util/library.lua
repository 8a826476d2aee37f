-- Where dnnlua's own files are, and so which code is the library's and which is its users'.
local lfs = require "lfs"

local library = {}

---How the names of the library's chunks start.
library.PREFIX = debug.getinfo(1, "S").source:match "^(.*)util/library%.lua$"

library.FOLDER = library.PREFIX:sub(2)

---The commands are installed inside the library, and lie beside lua/ in a checkout.
library.SCRIPTS = library.FOLDER .. "scripts/"
if not lfs.attributes(library.SCRIPTS) then
  library.SCRIPTS = library.FOLDER:gsub("lua/dnnlua/$", "") .. "scripts/"
end

---@param f function
---@return boolean
function library.owns(f)
  return debug.getinfo(f, "S").source:sub(1, #library.PREFIX) == library.PREFIX
end

return library
