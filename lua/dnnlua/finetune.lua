-- The recipe of `dnnlua finetune` as a function. It lives with the scripts, which users copy.
local files = require "dnnlua.util.files"
local places = require "dnnlua.util.places"

-- Under the name that it has when installed, errors pass it over and blame its caller's line.
local name = places.library .. "scripts/finetune.lua"

return assert(load(files.head(places.scripts .. "finetune.lua"), "@" .. name))(
  "dnnlua.finetune",
  name
)
