-- From images to detections. The device scores every box, and the host keeps the best.
local anchor_free = require "dnnlua.task.detect.anchor_free"
local autograd = require "dnnlua.tensor.autograd"
local compile = require "dnnlua.jit"
local core = require "dnnlua.core"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local listed = require "dnnlua.task.detect.listed"
local module = require "dnnlua.nn.module"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local rearrange = require "dnnlua.ops.rearrange"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local yolo = require "dnnlua.task.detect.yolo"

local detect = {}

---@class dnn.Detection: dnn.Box
---@field score number
---@field name? string

---@class dnn.DetectOptions
---@field threshold? number scores above it count
---@field nms? number a box goes if a better one of its class overlaps it by more
---@field tta? boolean the boxes of the mirrored image compete with the image's own

local OPTIONS = { threshold = { "fraction", 0.25 }, nms = { "fraction", 0.45 } }
local NMS_OPTIONS = options.merge(OPTIONS, { beta = { "positive" } })
local RUN_OPTIONS = options.merge(OPTIONS, { tta = { "boolean" } })

detect.OPTIONS = OPTIONS

---@param scored dnn.Tensor f32 [boxes, 4 + classes]
---@param settings { threshold: number, nms: number, most: integer? } `most` stay of each class
---@param beta? number
---@return dnn.Detection[] detections the best first
function detect.suppress(scored, settings, beta)
  local on_cpu = state.transfer(scored, devices.get "cpu")
  local most, places = settings.most or #scored, {}
  local found = core.suppress(on_cpu, settings.threshold, settings.nms, beta or 0, most)
  for place, detection in ipairs(found) do
    places[detection] = place
  end
  table.sort(
    found,
    function(a, b) return a.score > b.score or a.score == b.score and places[a] < places[b] end
  )
  return found
end

---Non-maximum suppression, class by class. With `beta`, the overlap is the IoU less
---(the centres' distance / the hull's diagonal) ^ (2 * beta).
---@param boxes dnn.Tensor [count, 4]: the centre's x and y, the width and the height
---@param scores dnn.Tensor [count, classes]
---@param settings? { threshold: number?, nms: number?, beta: number? }
---@return dnn.Detection[] detections the best first
function detect.nms(boxes, scores, settings)
  local name = "dnn.detection.nms"
  settings = options.read(name, settings, NMS_OPTIONS)
  local shape = options.check(name, "the scores", scores, "tensor").shape
  if
    #shape ~= 2
    or not shapes.equal(options.check(name, "the boxes", boxes, "tensor").shape, { shape[1], 4 })
  then
    local message = "%s expects boxes [count, 4] and scores [count, classes], and got %s and %s"
    errors.raise(message, name, shapes.format(boxes.shape), shapes.format(shape))
  end
  return detect.suppress(
    rearrange.cat({ boxes:to "f32", scores:to "f32" }, 2),
    settings --[[@as table]],
    settings.beta
  )
end

---A net whose task is "detect" needs no Yolo layers. It then gives an anchor-free head's grids,
---SSD's list of boxes, or the scored boxes themselves.
---@param net dnn.Module
---@return boolean
function detect.is_anchor_free(net) return not yolo.has_heads(net) and net.task == "detect" end

---@param net dnn.Module
---@param outputs dnn.Tensor[] the net's
---@return dnn.Tensor scored [N, boxes, 4 + classes]
function detect.score_boxes(net, outputs)
  if detect.is_anchor_free(net) then
    if listed.recognises(outputs[1]) then return listed.score_boxes(outputs[1], net.class_count) end
    return outputs[1]:dim() == 3 and outputs[1] or anchor_free.score_boxes(outputs)
  end
  local parts = {}
  for i, head in ipairs(yolo.heads(net)) do
    local grid, rows = yolo.grid(head, outputs[i]), yolo.rows(head, outputs[i])
    local box = yolo.decode(head, grid, rows, grid.cells)
    local scores = yolo.scores(head, outputs[i])
    parts[i] = rearrange.cat({ box.x, box.y, box.w, box.h, scores }, 3)
  end
  return rearrange.cat(parts, 2)
end

---@param net dnn.Module
---@return number beta of its suppression, or 0 for the plain IoU
function detect.beta_of(net)
  if detect.is_anchor_free(net) then return 0 end
  local heads = yolo.heads(net)
  return heads[#heads].nms_beta or 0
end

---@param net dnn.Module
---@param x dnn.Tensor
---@param mirrors boolean
---@return dnn.Tensor scored with the mirrored images' boxes, turned back, after their own
local function score_inputs(net, x, mirrors)
  local scored = detect.score_boxes(net, { net(x) })
  if not mirrors then return scored end
  local other = detect.score_boxes(net, { net(x:flip(4)) })
  other = rearrange.cat({ 1 - other:slice(3, 1, 1), other:slice(3, 2) }, 3)
  return rearrange.cat({ scored, other }, 2)
end

---@type table<dnn.Module, dnn.Compiled>
local scorers = setmetatable({}, { __mode = "k" })

---@param net dnn.Module
---@return dnn.Device
local function device_of(net)
  local first = net:parameters()[1]
  return first and first.device or devices.default()
end

---@param net dnn.Module
---@param x dnn.Tensor
---@param settings dnn.DetectOptions
---@return dnn.Detection[][]
local function in_batch(net, x, settings)
  local found = {}
  local _ <close> = module.eval_mode(net)
  scorers[net] = scorers[net]
    or compile(function(input, mirrors) return score_inputs(net, input, mirrors) end)
  local mirrors = settings.tta == true
  local scored = autograd.no_grad(function() return scorers[net](x, mirrors) end):to "cpu"
  local beta, names = detect.beta_of(net), net.classes or {}
  for i = 1, #scored do
    found[i] = detect.suppress(scored[i], settings --[[@as table]], beta)
    for _, detection in ipairs(found[i]) do
      detection.name = names[detection.class]
    end
  end
  return found
end

---Undoes the scaling and the padding that made an input of an image.
---@param detections dnn.Detection[]
---@param framing number[]
function detect.return_to_image(detections, framing)
  local across, _, left, _, down, top = table.unpack(framing)
  for _, box in ipairs(detections) do
    box.x, box.w = (box.x - left) / across, box.w / math.abs(across)
    box.y, box.h = (box.y - top) / down, box.h / math.abs(down)
  end
end

---Calls `visit` for each image of a set, in order, with its boxes in shares of the stored image.
---@param net dnn.Module
---@param set dnn.Dataset
---@param settings { threshold: number, nms: number, batch_size: integer }
---@param visit fun(detections: dnn.Detection[], place: integer)
function detect.each(net, set, settings, visit)
  local prepare, done = compile(function(raw) return (set:prepare(raw)) end), 0
  for raw in set:feed { size = settings.batch_size, device = device_of(net) } do
    local found = in_batch(net, prepare(raw), settings --[[@as table]])
    local framings = type(raw) == "table" and raw.framings and raw.framings:totable()
    for i, detections in ipairs(found) do
      if framings then detect.return_to_image(detections, framings[i]) end
      visit(detections, done + i)
    end
    done = done + #found
  end
end

---The boxes in an image file, or a list of them for each image of a batch of inputs.
---@param net dnn.Module
---@param input string|dnn.Tensor
---@param settings? dnn.DetectOptions
---@return dnn.Detection[]|dnn.Detection[][]
function detect.run(net, input, settings)
  settings = options.read("detect", settings, RUN_OPTIONS)
  options.check("detect", "its input", input, "string|tensor")
  if type(input) ~= "string" then
    if input.dtype == "u8" or input:dim() ~= 4 then
      local message = "detect takes an image's path, or inputs f32 [N, C, H, W], and got %s %s"
      errors.raise(message, input.dtype, shapes.format(input.shape))
    end
    return in_batch(net, input, settings)
  end
  local steps = net.preprocessing
    or errors.raise "detect needs the net's `preprocessing` to read a file"
  local set, found = preprocessing.files(steps, {
    input,
  }, { resident = true }), nil
  detect.each(
    net,
    set,
    options.merge(settings, { batch_size = 1 }),
    function(detections) found = detections end
  )
  return found --[[@as table]]
end

return detect
