local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local support = require "tests.darknet.support"

require "tests.docs.given.darknet"

local function write_text(path, text)
  files.write(path, function(write) write(text) end)
end

local pixels, label = support.scene(1)
dnn.image.save("cells.jpg", pixels)
write_text("cells.txt", label:rep(3))
files.make_folder "bccd"
write_text("bccd/bccd.names", "RBC\nWBC\nPlatelets\n")
write_text("bccd/train.txt", "cells.jpg\ncells.jpg\n")
write_text("bccd/valid.txt", "cells.jpg\n")

return {}
