-- The recipe of `dnnlua finetune` as a function. It lives with the scripts, which users copy.
local path = require("dnnlua.util.places").scripts .. "finetune.lua"

return assert(loadfile(path))("dnnlua.finetune", path)
