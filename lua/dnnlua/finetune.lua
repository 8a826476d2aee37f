-- The recipe of `dnnlua finetune` as a function. It lives with the scripts, which users copy.
local files = require "dnnlua.util.files"
local library = require "dnnlua.util.library"

-- Under the name that it has when installed, errors pass it over and blame its caller's line.
local name = library.FOLDER .. "scripts/finetune.lua"

return assert(load(files.head(library.SCRIPTS .. "finetune.lua"), "@" .. name))(
  "dnnlua.finetune",
  name
)
