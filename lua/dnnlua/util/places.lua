-- Where dnnlua's own files are. The commands lie beside lua/ in a checkout, and are installed
-- inside the library.
local library = debug.getinfo(1, "S").source:match "^@(.*)util/places%.lua$"
local is_installed = require("lfs").attributes(library .. "scripts") ~= nil

return {
  library = library,
  scripts = (is_installed and library or library:gsub("lua/dnnlua/$", "")) .. "scripts/",
}
