local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local support = require "tests.darknet.support"

local net = support.net [[
  [net] width=416 height=416 channels=3 [maxpool] stride=32
  [convolutional] filters=36 activation=linear
  [yolo] classes=1 num=6 anchors=10,14,23,27,37,58,81,82,135,169,344,319
]]
net:save_cfg "yolov3-tiny.cfg"
net:save_weights "yolov3-tiny.weights"
files.write("coco.names", function(write) write "dog\n" end)
dnn.image.save("dog.jpg", (support.scene(1)))

return {}
