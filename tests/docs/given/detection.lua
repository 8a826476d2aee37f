local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local support = require "tests.darknet.support"

require "tests.docs.given.darknet"

local pixels, label = support.scene(1)
dnn.image.save("cells.jpg", pixels)
files.write("cells.txt", label:rep(3))
files.make_folder "bccd"
files.write("bccd/bccd.names", "RBC\nWBC\nPlatelets\n")
files.write("bccd/train.txt", "cells.jpg\ncells.jpg\n")
files.write("bccd/valid.txt", "cells.jpg\n")

return {}
