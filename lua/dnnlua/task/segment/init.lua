-- dnn.segmentation: a model's masks, and pictures of them.
return {
  segment = require("dnnlua.task.segment.predict").segment,
  overlay = require("dnnlua.task.segment.draw").overlay,
}
