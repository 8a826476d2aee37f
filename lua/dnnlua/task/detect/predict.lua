-- A detector's prediction for an image file: its boxes in pixels, as text and as a picture.
local detect = require "dnnlua.task.detect.detect"
local draw = require "dnnlua.task.detect.draw"
local image = require "dnnlua.data.image"
local json = require "dnnlua.util.json"
local picture_of = require "dnnlua.task.dense.picture"

local predict = {}

---@param prediction table
---@return string
local function as_text(prediction)
  local count = #prediction.boxes
  local lines = { ("%d box%s"):format(count, count == 1 and "" or "es") }
  for i, box in ipairs(prediction.boxes) do
    local line = "  %s %.3f: %.0fx%.0f at %.0f,%.0f"
    local left, top = (box.left + 0.5) // 1, (box.top + 0.5) // 1 -- so that none prints as -0
    lines[i + 1] = line:format(box.class, box.probability, box.width, box.height, left, top)
  end
  return table.concat(lines, "\n")
end

---@param net dnn.Model
---@param settings dnn.PredictOptions
---@return fun(path: string): table
function predict.file(net, settings)
  return function(path)
    local found = detect.run(net, path, { threshold = settings.threshold, tta = settings.tta })
    local pixels, boxes = picture_of(net, path), {}
    for i, box in ipairs(found) do
      box.name = box.name or tostring(box.class - 1)
      boxes[i] = {
        class = box.name,
        probability = json.rounded(box.score),
        left = json.rounded((box.x - box.w / 2) * pixels:size(3)),
        top = json.rounded((box.y - box.h / 2) * pixels:size(2)),
        width = json.rounded(box.w * pixels:size(3)),
        height = json.rounded(box.h * pixels:size(2)),
      }
    end
    -- These are for drawing, and stay out of the prediction's JSON.
    return setmetatable(
      { boxes = boxes },
      { __tostring = as_text, __index = { detections = found, net = net } }
    )
  end
end

---@param prediction table
---@param path string of the image
---@param pictures string[]
function predict.draw(prediction, path, pictures)
  image.save(pictures[1], draw(picture_of(prediction.net, path), prediction.detections))
end

return predict
