-- Trains, scores and runs a Darknet detector.
local arguments = require "dnnlua.cli.arguments"
local dnn = require "dnnlua"
local output = require "dnnlua.cli.output"

local PICTURE, ANCHORS = "predictions.jpg", "anchors.txt"

-- Up to this, the width that calc_anchors gets is that of YOLOv2's grid, in cells.
local WIDEST_GRID = 32

local OPTIONS = {
  {
    "action",
    { "train", "map", "valid", "test", "calc_anchors" },
    argument = "1",
    help = "what to do",
  },
  { "map", "boolean", help = "train: score now and then, and keep the best weights" },
  { "mAP_epochs", "count", 4, help = "train: the epochs between two scores" },
  { "thresh", "fraction", 0.25, help = "the score above which a box counts" },
  { "iou_thresh", "fraction", 0.5, help = "map: the overlap above which a box is right" },
  { "points", "whole", 0, help = "map: steps of recall, such as 11 or 101" },
  { "ext_output", "boolean", help = "test: print where each box is" },
  { "out", "string", help = "test: a JSON file for the boxes; valid: a name for its files" },
  { "letter_box", "boolean", help = "test: keep the image's aspect" },
  { "num_of_clusters", "count", 5, help = "calc_anchors: how many" },
  { "width", "count", help = "calc_anchors: the net's" },
  { "height", "count", help = "calc_anchors: the net's" },
}

---@param format string
---@param ... any
local function say(format, ...) print(format:format(...)) end

---@param net dnn.Model
---@param valid dnn.Dataset
---@param flags table
---@return dnn.DetectionScore
local function score_map(net, valid, flags)
  local settings = { threshold = flags.thresh, iou = flags.iou_thresh, points = flags.points }
  return dnn.detection.evaluate(net, valid, settings)
end

---@param score dnn.DetectionScore
---@param flags table
local function print_map(score, flags)
  local threshold, iou, detections = flags.thresh, flags.iou_thresh, 0
  local precision, recall, right = score.precision, score.recall, score.true_positives
  for _, class in ipairs(score.classes) do
    detections = detections + class.detections
  end
  say("\n detections_count = %d, unique_truth_count = %d  ", detections, score.truths)
  for i, class in ipairs(score.classes) do
    local line = "class_id = %d, name = %s, ap = %2.2f%%   \t (TP = %d, FP = %d) "
    say(line, i - 1, class.name, 100 * class.ap, class.true_positives, class.false_positives)
  end
  local f1 = right > 0 and 2 * precision * recall / (precision + recall) or 0
  say(
    "\n for conf_thresh = %1.2f, precision = %1.2f, recall = %1.2f, F1-score = %1.2f ",
    threshold,
    precision,
    recall,
    f1
  )
  local counts = " for conf_thresh = %0.2f, TP = %d, FP = %d, FN = %d, average IoU = %2.2f %% "
  say(counts, threshold, right, score.false_positives, score.truths - right, 100 * score.iou)
  local method = flags.points > 0 and flags.points .. " Recall-points"
    or "Area-Under-Curve for each unique Recall"
  say("\n IoU threshold = %2.0f %%, used %s ", 100 * iou, method)
  say(" mean average precision (mAP@%0.2f) = %f, or %2.2f %% ", iou, score.map, 100 * score.map)
end

local actions = {}

---@param line dnn.darknet.Line
local function show(line)
  local text = " %d: %f, %f avg loss, %f rate, %f seconds, %d images, %f hours left"
  say(
    text,
    line.iteration,
    line.loss,
    line.average,
    line.rate,
    line.seconds,
    line.images,
    line.hours_left
  )
end

function actions.train(flags)
  local project = dnn.darknet.detector(flags.data, flags.cfg, flags.weights, { any_classes = true })
  local function score(valid) return score_map(project.net, valid, flags) end
  local function show_score(found)
    print_map(found, flags)
    say("\n mean_average_precision (mAP@%0.2f) = %f ", flags.iou_thresh, found.map)
  end
  project:train {
    clear = flags.clear,
    show = show,
    score = flags.map and score or nil,
    show_score = show_score,
    metric = "map",
    epochs = flags.mAP_epochs,
  }
end

function actions.map(flags)
  local project = dnn.darknet.detector(flags.data, flags.cfg, flags.weights)
  print_map(score_map(project.net, project:valid_set(), flags), flags)
end

function actions.valid(flags)
  local project = dnn.darknet.detector(flags.data, flags.cfg, flags.weights)
  output.tell("wrote %s*", project:write_results(flags.out))
end

---From left to right, as Darknet lists them.
---@param found dnn.Detection[]
---@param shape? dnn.Shape of the image, to print places in
local function print_boxes(found, shape)
  local sorted = table.move(found, 1, #found, 1, {})
  table.sort(sorted, function(a, b)
    local left, other = a.x - a.w / 2, b.x - b.w / 2
    return left < other or left == other and a.score > b.score
  end)
  for _, box in ipairs(sorted) do
    local place = shape
      and ("\t(left_x: %4.0f   top_y: %4.0f   width: %4.0f   height: %4.0f)"):format(
        (box.x - box.w / 2) * shape[3],
        (box.y - box.h / 2) * shape[2],
        box.w * shape[3],
        box.h * shape[2]
      )
    say("%s: %.0f%%%s", box.name, 100 * box.score, place or "")
  end
end

---@param number integer
---@param path string
---@param found dnn.Detection[]
---@return string json
local function frame(number, path, found)
  local objects = {}
  local object = '\n  {"class_id":%d, "name":%s, "relative_coordinates":{"center_x":%f, '
    .. '"center_y":%f, "width":%f, "height":%f}, "confidence":%f}'
  for i, box in ipairs(found) do
    objects[i] =
      object:format(box.class - 1, output.json(box.name), box.x, box.y, box.w, box.h, box.score)
  end
  local text = '{\n "frame_id":%d,\n "filename":%s,\n "objects": [%s\n ]\n}'
  return text:format(number, output.json(path), table.concat(objects, ","))
end

---@param net dnn.Model
---@param flags table
---@param frames string[] gets each image's JSON
local function detect_each(net, flags, frames)
  for path in flags.images do
    local began = dnn.clock()
    local found = dnn.detection.detect(net, path, { threshold = flags.thresh })
    say("%s: Predicted in %f milli-seconds.", path, 1000 * (dnn.clock() - began))
    local pixels = dnn.image.load(path)
    for _, box in ipairs(found) do
      box.name = box.name or tostring(box.class - 1)
    end
    print_boxes(found, flags.ext_output and pixels.shape)
    if #frames == 0 then output.set_aside({ PICTURE }, "predictions") end
    dnn.image.save(PICTURE, dnn.detection.draw(pixels, found))
    frames[#frames + 1] = frame(#frames + 1, path, found)
    io.stdout:flush()
  end
end

function actions.test(flags)
  local net, frames = dnn.darknet.detector(flags.data, flags.cfg, flags.weights).net, {}
  if flags.letter_box then net.preprocessing.steps[1].name = "letterbox" end
  local is_done, problem = pcall(detect_each, net, flags, frames)
  -- The boxes of the images before a bad one are not lost.
  if flags.out then output.write(flags.out, "[\n" .. table.concat(frames, ",\n") .. "\n]\n") end
  if not is_done then error(problem, 0) end
end

function actions.calc_anchors(flags, usage)
  if not (flags.width and flags.height) then usage:error "calc_anchors needs -width and -height" end
  local set, texts = dnn.darknet.boxes(flags.data), {}
  -- Anchors come as whole numbers, so those in cells are fitted to a grid that is this much finer.
  local is_in_cells = flags.width <= WIDEST_GRID
  local fineness = is_in_cells and 10000 or 1
  local anchors, iou = dnn.detection.anchors(
    set,
    { count = flags.num_of_clusters, size = { fineness * flags.height, fineness * flags.width } }
  )
  for i, anchor in ipairs(anchors) do
    local format = is_in_cells and "%2.4f,%2.4f" or "%3.0f,%3.0f"
    texts[i] = format:format(anchor[1] / fineness, anchor[2] / fineness)
  end
  output.write(ANCHORS, table.concat(texts, ", "), true)
  say(" avg IoU = %2.2f %% \n\nSaving anchors to the file: %s ", 100 * iou, ANCHORS)
  say("anchors = %s", table.concat(texts, ", "))
end

return arguments.main({
  name = "detector",
  description = "Works as `darknet detector` does. An option takes one dash or two.",
  style = "darknet",
  options = OPTIONS,
  run = function(flags, usage) actions[flags.action](flags, usage) end,
}, ...)
