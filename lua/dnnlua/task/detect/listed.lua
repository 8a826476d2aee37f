-- Detectors that list their boxes, as SSD's DetectionOutput does: [N, 1, boxes, 7]. A row has the
-- image, the class from 1, the score and the corners. One that is left over holds -1.
local boxes = require "dnnlua.data.transform.boxes"
local claims = require "dnnlua.task.detect.claims"
local rearrange = require "dnnlua.ops.rearrange"

local listed = {}

---@param output dnn.Tensor
---@return boolean
function listed.recognises(output)
  return output:dim() == 4 and output:size(2) == 1 and output:size(4) == 7
end

---@param output dnn.Tensor
---@param classes integer
---@return dnn.Tensor scored [N, boxes, 4 + classes]
function listed.score_boxes(output, classes)
  local rows = output:select(2, 1)
  local _, class, score = boxes.columns(rows)
  local low, high = rows:slice(3, 4, 5), rows:slice(3, 6, 7)
  local scores = class:eq(claims.counting(classes, rows.device)):where(score, 0)
  return rearrange.cat({ (low + high) / 2, high - low, scores }, 3)
end

return listed
