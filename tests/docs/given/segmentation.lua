local dnn = require "dnnlua"
local scenes = require "tests.dense.scenes"

scenes.images("streets/images", 1, 8)
scenes.masks("streets/masks", 1, 8)
scenes.images("streets/val/images", 9, 9)
scenes.masks("streets/val/masks", 9, 9)
dnn.image.save("street.png", (scenes.draw(10)))

return {}
