-- The task of finding boxes, with an anchor-free head or with Darknet's YOLO heads.
local anchor_free = require "dnnlua.task.detect.anchor_free"
local coco = require "dnnlua.task.detect.coco_score"
local create = require "dnnlua.ops.create"
local detect = require "dnnlua.task.detect.detect"
local fit_anchors = require "dnnlua.task.detect.anchors"
local in_files = require "dnnlua.task.detect.predict"
local loss = require "dnnlua.task.detect.loss"
local outputs = require "dnnlua.task.classify.outputs"
local precision = require "dnnlua.task.detect.average_precision"
local rearrange = require "dnnlua.ops.rearrange"
local recipe = require "dnnlua.task.dense.recipe"
local registry = require "dnnlua.task.registry"
local score = require "dnnlua.task.detect.score"
local state = require "dnnlua.tensor.state"
local yolo = require "dnnlua.task.detect.yolo"

local LARGEST_SIDE = 576
local SUPPRESSION =
  { threshold = precision.LEAST_SCORE, nms = detect.OPTIONS.nms[2], most = coco.MOST_OF_A_CLASS }

-- An untrained net finds something everywhere, and a test keeps every image's finds until it ends.
local MOST_DETECTIONS = 500

---@param output any
---@return dnn.Tensor[]
local function as_list(output) return state.is_tensor(output) and { output } or output end

---@param output any
---@param context dnn.TaskContext
---@return dnn.Tensor scored [N, boxes, 4 + classes]
local function predict(output, context) return detect.score_boxes(context.net, as_list(output)) end

---An image's row holds a header, its true boxes, and its scored ones. The header has the number of
---places for true boxes, and the beta of suppression.
---@param output any
---@param truths dnn.Tensor
---@param context dnn.TaskContext
---@return dnn.Tensor?
local function measure(output, truths, context)
  local net = context.net
  -- A net of another kind has the user's own loss, and no score.
  if not (yolo.has_heads(net) or detect.is_anchor_free(net)) then return nil end
  local scored = predict(output, context):to "f32"
  local function widened(rows) return rows:pad(3, 0, scored:size(3) - rows:size(3)) end
  local header = create.tensor(
    { { { truths:size(2), detect.beta_of(net) } } },
    { device = scored.device }
  )
  return rearrange.cat({ widened(header:expand(#truths, 1, 2)), widened(truths), scored }, 2)
end

---@param row dnn.Tensor
---@return dnn.MatchedImage
local function condense(row)
  local places, beta = table.unpack(row[1]:totable())
  local last, truths = math.floor(places) + 1, {}
  for _, box in ipairs(row:slice(1, 2, last):totable()) do
    local truth = { class = math.tointeger(box[1]), x = box[2], y = box[3], w = box[4], h = box[5] }
    if truth.class ~= 0 then table.insert(truths, truth) end
  end
  local found = detect.suppress(row:slice(1, last + 1), SUPPRESSION, beta)
  return coco.match(table.move(found, 1, math.min(#found, MOST_DETECTIONS), 1, {}), truths)
end

---@param net dnn.Model a Darknet net
---@param train dnn.Dataset
---@param is_fitted boolean it has the set's classes already
---@return string[] heads the paths of the layers before its Yolo layers
local function refit_darknet(net, train, is_fitted)
  if not is_fitted then net:replace_head(#train.classes) end
  if not is_fitted and net.set_anchors then
    local count = #yolo.heads(net)[1].anchors
    local has_enough = train:labels():select(3, 1):gt(0):sum():item() >= count
    if has_enough then
      net:set_anchors(
        (fit_anchors(train, { count = count, size = { train.shape[2], train.shape[3] } }))
      )
    end
  end
  local heads, latest, layers, paths = {}, nil, net:modules()
  for i, layer in ipairs(layers) do
    if layer.kind == "Conv2d" then latest = paths[i] end
    if layer.kind == "Yolo" then table.insert(heads, latest) end
  end
  return heads
end

---@param net dnn.Model
---@param set dnn.Dataset
---@param train dnn.Dataset
---@return dnn.Model
---@return string[] new the paths of the layers that are new
local function build(net, set, train)
  local classes = assert(set.classes)
  local is_fitted = table.concat(net.classes or {}, "\0") == table.concat(classes, "\0")
  if yolo.has_heads(net) then
    net.task = "detect"
    return net, refit_darknet(net, train, is_fitted)
  elseif net.task ~= "detect" then
    return anchor_free.Detector(net, set.shape, #classes), { "decoder", "head" }
  end
  if not is_fitted then anchor_free.replace_classes(net, #classes) end
  return net, { outputs.head(net) }
end

return registry.build_in("detect", {
  targets = "boxes",
  loss = function(output, truths, context)
    if detect.is_anchor_free(context.net) then
      return anchor_free.loss(as_list(output), truths, context)
    end
    return loss.of(context.net, context.classes)(output, truths)
  end,
  measure = measure,
  condense = condense,
  score = score.of,
  tabulate = score.tabulate,
  metric = "map",
  metrics = { map50 = "higher" },
  shares = { "map", "map50" },
  summary = score.summarise,
  build = build,
  default_model = "timm/resnet18.a1_in1k",
  recipe = function(train, net)
    if yolo.has_heads(net) then
      return { epochs = 60, batch_size = 8, lr = 1e-3, head_lr_mult = 2 }
    end
    return recipe.defaults(train, LARGEST_SIDE, net.task == "detect")
  end,
  augment = recipe.augment,
  predict = predict,
  exports_prediction = true,
  predict_file = in_files.file,
  predict_options = "threshold tta",
  pictures = { ".jpg" },
  draw = in_files.draw,
})
