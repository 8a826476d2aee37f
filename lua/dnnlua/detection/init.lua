-- dnn.detection: YOLO heads, their loss, and what is done with their boxes.
local detect = require "dnnlua.detection.detect"

return {
  Yolo = require("dnnlua.detection.yolo").Layer,
  loss = require("dnnlua.detection.loss").of,
  detect = detect.run,
  nms = detect.nms,
  evaluate = require "dnnlua.detection.evaluate",
  anchors = require "dnnlua.detection.anchors",
  draw = require "dnnlua.detection.draw",
}
