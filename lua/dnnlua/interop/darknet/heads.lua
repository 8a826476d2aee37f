-- The sections that end a detector's heads: [yolo], [Gaussian_yolo] and YOLOv2's [region].
local options = require "dnnlua.util.options"
local yolo = require "dnnlua.task.detect.yolo"

local MOST_ANCHORS, SPARE_SIDE = 1000, 0.5

-- Darknet's calc_anchors may round a side to 0. Such an anchor fits no box, and neither does this.
local LEAST_SIDE = 1e-9

---@param keys table
---@param section dnn.darknet.Section
---@return number[][] anchors
---@return integer[] mask from 1
local function read_anchors(keys, section)
  local numbers, anchors, mask = keys.anchors or {}, {}, {}
  if keys.num > MOST_ANCHORS then
    section:reject("num", "num=%d is over the limit of %d", keys.num, MOST_ANCHORS)
  elseif #numbers < 2 * keys.num then
    local message = "num=%d needs %d numbers in anchors=, not %d; as in Darknet, the rest are %g"
    section:warn("anchors", message, keys.num, 2 * keys.num, #numbers, SPARE_SIDE)
  end
  local function side(i) return math.max(numbers[i] or SPARE_SIDE, LEAST_SIDE) end
  for i = 1, keys.num do
    anchors[i] = { side(2 * i - 1), side(2 * i) }
  end
  local used = keys.mask and #keys.mask or keys.num
  for i = 1, used do
    mask[i] = keys.mask and keys.mask[i] + 1 or i
    if mask[i] > keys.num then
      local message = "the mask has %d, but num=%d allows 0 to %d"
      section:reject("mask", message, mask[i] - 1, keys.num, keys.num - 1)
    end
  end
  return anchors, mask
end

---@param head dnn.YoloOptions
---@param input dnn.Shape
---@param layers dnn.darknet.Layer[]
local function check_filters(head, input, layers)
  local needed, own = yolo.channels(head, head.classes), layers[#layers].section
  if input[1] == needed then return end
  local before, fields = layers[#layers - 1] or layers[#layers], needed // #head.mask - head.classes
  local message =
    "%d channels go into the [%s] at line %d, which needs (%d classes + %d) x %d anchors; set filters=%d"
  before.section:reject(
    "filters",
    message,
    input[1],
    own.name,
    own.line,
    head.classes,
    fields,
    #head.mask,
    needed
  )
end

---A class weighs as many times more as it is rarer than the commonest, up to `max_delta`.
---@param keys table
---@param section dnn.darknet.Section
---@return number[]?
local function class_weights(keys, section)
  local counts, most, weights = keys.counters_per_class, 1, {}
  if not counts then return nil end
  if #counts ~= keys.classes then
    local message = "counters_per_class has %d numbers, but there are %d classes"
    section:reject("counters_per_class", message, #counts, keys.classes)
  end
  for _, count in ipairs(counts) do
    most = math.max(most, count)
  end
  for class, count in ipairs(counts) do
    weights[class] = math.min(most / math.max(count, 1), keys.max_delta or math.huge)
  end
  return weights
end

---@param names string
---@return table<string, dnn.darknet.Key> keys that are options of the Yolo layer too
local function as_options(names)
  local keys = {}
  for name in names:gmatch "%S+" do
    keys[name] = yolo.OPTIONS[name]
  end
  return keys
end

---@param keys table
---@param specs table<string, dnn.OptionSpec>
---@return table values of those keys that are among these options
local function select_options(keys, specs)
  local values = {}
  for name in pairs(specs) do
    values[name] = keys[name]
  end
  return values
end

local COMMON = {
  classes = { "count", 20 },
  num = { "count", 1 },
  anchors = { "amount", is_list = true },
  max = { "count", 200 },
  jitter = { "fraction", 0.2 },
  resize = { "positive", 1 },
  random = { "amount", 0 },
}

---@param kind table the schema, without the common keys
---@param finish fun(head: dnn.YoloOptions, keys: table, section: dnn.darknet.Section)
---@return dnn.darknet.Kind
local function head_kind(kind, finish)
  kind.is_head, kind.keys = true, options.merge(COMMON, kind.keys)
  function kind.plan(keys, input, section, context)
    local head = select_options(keys, yolo.OPTIONS)
    head.anchors, head.mask = read_anchors(keys, section)
    head.stride = { context.input[2] / input[2], context.input[3] / input[3] }
    finish(head, keys, section)
    check_filters(head, input, context.layers)
    context.layers[#context.layers].yolo = head
    return input, function() return yolo.Layer(head) end
  end
  return kind
end

---@param ... string the choices beyond those of every head
---@return dnn.darknet.Key
local function nms_kinds(...)
  return { { "default", "greedynms", "diounms", ... }, "default", otherwise = "default" }
end

local YOLO_KEYS = options.merge(
  as_options [[scale_x_y ignore_thresh iou_thresh iou_normalizer obj_normalizer
    cls_normalizer truth_thresh label_smooth_eps]],
  {
    mask = { "whole", is_list = true },
    counters_per_class = { "whole", is_list = true },
    iou_loss = { yolo.OPTIONS.iou_loss[1], "mse", otherwise = "iou" },
    iou_thresh_kind = { yolo.OPTIONS.iou_thresh_kind[1], otherwise = "iou" },
    max_delta = {
      "positive",
      zero = {
        value = 1e-30,
        effect = "keeps an IoU loss from moving boxes; delete it for no limit",
      },
    },
    nms_kind = nms_kinds(),
    beta_nms = { "positive", 0.6 },
  }
)
local YOLO_FIXED = { map = false }

---@param head dnn.YoloOptions
---@param keys table
---@param section dnn.darknet.Section
local function finish_yolo(head, keys, section)
  head.nms_beta = ({ greedynms = 0.6, diounms = keys.beta_nms })[keys.nms_kind]
  head.class_weights = class_weights(keys, section)
end

---@type table<string, dnn.darknet.Kind>
local KINDS = {}

KINDS.yolo = head_kind({
  keys = options.merge(
    YOLO_KEYS,
    as_options "new_coords objectness_smooth delta_normalizer focal_loss"
  ),
  ignored = [[uc_normalizer show_details track_history_size sim_thresh dets_for_track dets_for_show
    track_ciou_norm embedding_layer]],
  fixed_in_training = YOLO_FIXED,
}, finish_yolo)

KINDS.Gaussian_yolo = head_kind({
  keys = options.merge(YOLO_KEYS, {
    uc_normalizer = { "amount", 1 },
    nms_kind = nms_kinds "cornersnms", -- which suppresses by the plain IoU, as the default does
  }),
  ignored = "delta_normalizer",
  fixed = { yolo_point = "center" },
  fixed_in_training = options.merge(YOLO_FIXED, { objectness_smooth = 0 }),
}, finish_yolo)

KINDS.region = head_kind({
  keys = options.merge(
    yolo.REGION_OPTIONS,
    as_options "focal_loss",
    { thresh = { "number", 0.5 } }
  ),
  ignored = "absolute log sqrt mask_scale",
  fixed = { coords = 4, classfix = 0, tree = false },
  fixed_in_training = { map = false },
}, function(head, keys)
  head.region, head.ignore_thresh = select_options(keys, yolo.REGION_OPTIONS), keys.thresh
  for _, anchor in ipairs(head.anchors) do -- they are given in cells
    anchor[1], anchor[2] = anchor[1] * head.stride[2], anchor[2] * head.stride[1]
  end
end)

return KINDS
