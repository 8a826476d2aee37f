local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local scenes = require "tests.dense.scenes"
local support = require "tests.darknet.support"

require "tests.docs.given.darknet"

local pixels, label = support.scene(1)
dnn.image.save("cells.jpg", pixels)
files.write("cells.txt", label:rep(3))
files.make_folder "bccd"
files.write("bccd/bccd.names", "RBC\nWBC\nPlatelets\n")
files.write("bccd/train.txt", "cells.jpg\ncells.jpg\n")
files.write("bccd/valid.txt", "cells.jpg\n")

scenes.images("cells/images", 1, 8)
scenes.yolo("cells/labels", 1, 8)
scenes.images("cells/val/images", 9, 9)
scenes.yolo("cells/val/labels", 9, 9)
files.write("cells/data.yaml", "train: images\nval: val/images\nnames: [red, green]")

return {}
