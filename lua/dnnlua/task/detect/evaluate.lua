-- dnn.detection.evaluate: a detector's mAP on a data set.
local Dataset = require "dnnlua.data.dataset"
local detect = require "dnnlua.task.detect.detect"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local precision = require "dnnlua.task.detect.average_precision"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local yolo = require "dnnlua.task.detect.yolo"

local NAME = "dnn.detection.evaluate"

---@class dnn.DetectionScoring: dnn.DetectOptions
---@field iou? number a detection must overlap its truth by more
---@field points? integer even steps of recall at which precision is read, or 0 for all
---@field batch_size? integer

local OPTIONS = options.merge(detect.OPTIONS, {
  iou = { "fraction", 0.5 },
  points = { "whole", 0 },
  batch_size = { "count", 8 },
})

---Images go through the net's `preprocessing` or, if it has none, through the set's own steps.
---@param net dnn.Module
---@param set dnn.Dataset from dnn.data.boxes
---@param settings? dnn.DetectionScoring
---@return dnn.DetectionScore
return function(net, set, settings)
  settings = options.read(NAME, settings, OPTIONS)
  if options.check(NAME, "the data set", set, "table").targets ~= "boxes" then
    errors.raise("%s needs a set from dnn.data.boxes", NAME)
  elseif settings.points == 1 then
    errors.raise("%s: points must be 0, or 2 or more", NAME)
  end
  if net.classes then set = set:matched_to(net.classes, "the net") end
  if not detect.is_anchor_free(net) then yolo.expect_classes(net, set.classes) end
  if net.preprocessing then
    set =
      preprocessing.apply(net.preprocessing, Dataset.new(set.source, set.classes, set:indices()))
  end
  local tally, boxes = precision.tally(set.classes, settings), set:labels()
  detect.each(
    net,
    set,
    options.merge(settings, { threshold = precision.LEAST_SCORE }),
    function(found, place) tally:add(found, precision.truths_of(boxes[place]:totable())) end
  )
  return tally:score()
end
