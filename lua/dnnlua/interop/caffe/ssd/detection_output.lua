-- DetectionOutput: the best boxes of each image, after non-maximum suppression (NMS) in each class.
--
-- It is made of tensor ops, so its top has a fixed size, [N, 1, keep_top_k, 7], as in TensorRT. A
-- row is Caffe's: the image, the label, the score and the corners. Rows that are left over hold -1.
local boxes = require "dnnlua.interop.caffe.ssd.boxes"
local columns = require("dnnlua.data.transform.boxes").columns
local create = require "dnnlua.ops.create"
local fields = require "dnnlua.interop.caffe.ssd.fields"
local message = require "dnnlua.util.protobuf.message"
local rearrange = require "dnnlua.ops.rearrange"

local KEEP = { keep_dims = true }

-- NMS compares all of a class's candidates with each other, so without top_k it takes so many.
local USUAL_TOP_K = 1000

-- A round of NMS settles one more link of each chain of boxes where each would suppress the next.
local MOST_ROUNDS = 32

local FIELDS = {
  num_classes = message.count(),
  background_label_id = message.integer(0),
  share_location = true,
  code_type = boxes.CODE_TYPE,
  variance_encoded_in_target = false,
  confidence_threshold = -math.huge,
  nms_param = { nms_threshold = 0.3, top_k = message.integer(-1), eta = 1 },
  keep_top_k = message.integer(-1),
  clip = false, -- OpenCV's, whose face detector has it
  visualize = false,
  visualize_threshold = 0.6,
  save_file = "",
  save_output_param = {
    output_directory = "",
    output_name_prefix = "",
    output_format = "",
    label_map_file = message.text(),
    name_size_file = message.text(),
    num_test_image = message.whole(),
    resize_param = fields.RESIZE,
  },
}

---@param values integer[]
---@param like dnn.Tensor
---@return dnn.Tensor
local function numbers(values, like) return create.tensor(values, { device = like.device }) end

---@param count integer
---@param like dnn.Tensor
---@return dnn.Tensor from 1
local function places(count, like) return create.range(1, count, { device = like.device }):to "f32" end

---@param rows dnn.Tensor [N, rows, columns]
---@param indices dnn.Tensor [N, count]
---@return dnn.Tensor [N, count, columns]
local function take(rows, indices)
  return rows:gather(2, indices:unsqueeze(3):expand(#indices, indices:size(2), rows:size(3)))
end

---A box stays unless a better one that stays overlaps it. That is solved for all boxes at once, by
---applying the rule again and again (Cluster-NMS; Zheng and others, 2020).
---@param corners dnn.ssd.Corners [N, classes, candidates, 1], the best first
---@param is_candidate dnn.Tensor
---@param threshold number
---@return dnn.Tensor stays 1 or 0
local function suppress(corners, is_candidate, threshold)
  local order = places(is_candidate:size(3), is_candidate)
  local overlaps = boxes.overlap(corners, boxes.transposed(corners, 3, 4))
  local yields, stays = overlaps:gt(threshold) * order:lt(order:unsqueeze(2)), is_candidate
  for _ = 1, math.min(#order - 1, MOST_ROUNDS) do
    stays = is_candidate * (yields * stays:transpose(3, 4)):max(4, KEEP):eq(0)
  end
  return stays
end

---@param param dnn.proto.Message
---@param scores dnn.Tensor [N, priors, classes]
---@return dnn.Tensor scores [N, labels, priors] without the background's
---@return dnn.Tensor labels
local function foreground(param, scores)
  local labels = {}
  for label = 0, param.num_classes - 1 do
    if label ~= param.background_label_id then table.insert(labels, label) end
  end
  if #labels == 0 then
    message.reject(param, "num_classes", "num_classes must count the background too")
  end
  local listed = numbers(labels, scores)
  return scores:index_select(3, listed + 1):transpose(2, 3), listed
end

---@param param dnn.proto.Message
---@param box dnn.ssd.Corners [N, priors, 1]
---@param all_scores dnn.Tensor
---@return dnn.Tensor
local function detect(param, box, all_scores)
  local by_class, labels = foreground(param, all_scores)
  local count, classes, nms = #by_class, by_class:size(2), param.nms_param
  local each = math.min(nms.top_k > 0 and nms.top_k or USUAL_TOP_K, by_class:size(3))
  local scores, priors = by_class:topk(each, 3)
  local corners = take(rearrange.cat(box, 3), priors:flatten(2)):reshape(-1, classes, each, 4)
  scores = scores:unsqueeze(4)
  local stays =
    suppress({ columns(corners) }, scores:gt(param.confidence_threshold), nms.nms_threshold)

  -- The best are chosen by their scores, and then listed class by class, as Caffe lists them.
  local total = classes * each
  local kept = math.min(param.keep_top_k > 0 and param.keep_top_k or total, total)
  local best, chosen = stays:where(scores, -math.huge):flatten(2):topk(kept, 2)
  local listed = best:gt(-math.huge):where(chosen, total + 1):sort(2)
  local function spread(column) return column:expand(count, classes, each, 1) end
  local image = (places(count, scores) - 1):reshape(-1, 1, 1, 1)
  local rows =
    rearrange.cat({ spread(image), spread(labels:reshape(1, -1, 1, 1)), scores, corners }, 4)
  return take(rows:reshape(-1, total, 7):pad(2, 0, 1, -1), listed):unsqueeze(2)
end

---@type dnn.caffe.LayerType
return {
  bottoms = { 3, 4 }, -- the fourth is the image, which Caffe can draw on
  fields = { detection_output_param = FIELDS },
  build = function(layer, locations, scores, priors)
    local param = layer.detection_output_param
    local classes = message.need(param, "num_classes")
    if not param.share_location then
      message.reject(param, "share_location", "share_location: false is not supported")
    elseif param.nms_param.eta ~= 1 then
      message.reject(param.nms_param, "eta", "an eta other than 1 is not supported")
    end
    boxes.check_bottoms(classes, locations, scores, priors)
    return function(located, scored, blob)
      local defaults = boxes.priors(blob, param.variance_encoded_in_target)
      located = located:detach():to("f32"):reshape(#located, -1, 4)
      scored = scored:detach():to("f32"):reshape(#scored, -1, classes)
      local box = boxes.decode(param.code_type, defaults, located)
      if param.clip then box = { columns(rearrange.cat(box, 3):clamp(0, 1)) } end
      return detect(param, box, scored)
    end
  end,
}
