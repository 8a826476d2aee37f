-- Where dnnlua's own files are.
local root = debug.getinfo(1, "S").source:match "^@(.*)lua/dnnlua/cli/places%.lua$"

return {
  library = root .. "lua/dnnlua/",
  scripts = root .. "scripts/",
}
