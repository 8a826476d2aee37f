-- The layers of Wei Liu's SSD fork.
---@type table<string, dnn.caffe.LayerType>
return {
  AnnotatedData = require "dnnlua.interop.caffe.ssd.data",
  PriorBox = require "dnnlua.interop.caffe.ssd.prior_box",
  MultiBoxLoss = require "dnnlua.interop.caffe.ssd.multibox_loss",
  DetectionOutput = require "dnnlua.interop.caffe.ssd.detection_output",
  DetectionEvaluate = require("dnnlua.interop.caffe.ssd.evaluate").layer,
}
