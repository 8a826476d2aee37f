-- A cfg as a model. Its children are the layers, under Darknet's numbers from 0.
local detect = require "dnnlua.task.detect.detect"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local shapes = require "dnnlua.graph.shape"
local weighted = require "dnnlua.interop.darknet.weighted"
local weights = require "dnnlua.interop.darknet.weights"
local yolo = require "dnnlua.task.detect.yolo"

---@class dnn.darknet.Net: dnn.Model
---@field definition dnn.darknet.Definition
---@field cfg string its text, which follows `replace_head` and `set_anchors`
---@field seen integer the images that its file had been trained on
---@field [integer] dnn.Module
local Net = {}

local LETTERBOX_GREY = 127.5

-- A new head starts this small, so that its first gradients spare the layers below.
local HEAD_GAIN = 0.1

---@param definition dnn.darknet.Definition
---@return dnn.Preprocessing?
local function preprocessing_of(definition)
  local channels, height, width = table.unpack(definition.input)
  if channels ~= 1 and channels ~= 3 then return nil end
  local fit =
    { name = definition.settings.letter_box and "letterbox" or "resize", size = { height, width } }
  return preprocessing.new {
    channels = channels,
    steps = definition.heads[1] and { fit } or preprocessing.centre(fit.size, 1),
    antialias = false,
    align_corners = true,
    fill = LETTERBOX_GREY,
  }
end

---Takes up a definition. Layers with weights are made only if they are missing.
---@param self dnn.darknet.Net
---@param definition dnn.darknet.Definition
local function adopt(self, definition)
  local layers, head = definition.layers, definition.heads[1]
  for _, layer in ipairs(layers) do
    if not (self[layer.index] and layer.kind.tensors) then self[layer.index] = layer.make() end
    if layer.shares then weighted.share(self[layer.index], self[layer.shares.index]) end
  end
  self.definition, self.cfg = definition, definition.text
  self.class_count = head and head.keys.classes or shapes.count(layers[#layers].shape)
  self:train(self.training)
end

---@param self dnn.darknet.Net
---@param last dnn.darknet.Layer that has `stopbackward`
local function freeze_up_to(self, last)
  for index = 0, last.index do
    self[index]:freeze()
    if index < last.index then self[index]:freeze_batch_norm() end
  end
end

---@param definition dnn.darknet.Definition
function Net:init(definition)
  self.input_shape, self.preprocessing, self.seen =
    shapes.copy(definition.input), preprocessing_of(definition), 0
  adopt(self, definition)
  for _, layer in ipairs(definition.layers) do
    if layer.keys.stopbackward == 1 then freeze_up_to(self, layer) end
  end
end

---@param x dnn.Tensor
---@param progress? dnn.Tensor the share of a job that is done, which DropBlock grows with
---@return dnn.Tensor ... the outputs of a detector's heads, or else of the last layer
function Net:forward(x, progress)
  local definition, outputs, heads = self.definition, { [-1] = x }, {}
  if self.training and definition.obstacle then errors.raise("%s", definition.obstacle) end
  for _, layer in ipairs(definition.layers) do
    local inputs = {}
    for i, source in ipairs(layer.sources) do
      local input = options.check("the net", "its input", outputs[source], "tensor")
      local is_vector = input:dim() == 2 and not layer.kind.takes_vectors
      inputs[i] = is_vector and input:unsqueeze(3):unsqueeze(4) or input
    end
    if layer.keys.dropblock then inputs[2] = progress end
    outputs[layer.index] = self[layer.index](table.unpack(inputs))
    if layer.kind.is_head then table.insert(heads, outputs[layer.index]) end
  end
  if heads[1] then return table.unpack(heads) end
  return outputs[#definition.layers - 1]
end

---Makes anew the layer before each head or, in a classifier, the last one that has weights.
---@param classes integer
---@param given? { lr_mult: number? }
---@return dnn.darknet.Net self
function Net:replace_head(classes, given)
  classes = options.check("replace_head", "the number of classes", classes, "count")
  local lr_mult = options.read("replace_head", given, { lr_mult = { "amount", 1 } }).lr_mult
  local definition, resized = self.definition:with_classes(classes)
  local device = (self:parameters()[1] or {}).device
  for _, layer in ipairs(resized) do
    local head = definition.layers[layer.index + 1].make():to(device or devices.default())
    local main = head.conv or head.linear
    main.weight:mul_(HEAD_GAIN)
    self[layer.index] = head:set_multipliers { lr_mult = lr_mult }
  end
  adopt(self, definition)
  self.classes, self.seen = nil, 0
  return self
end

---Gives each head new anchors. The masks stay.
---@param anchors number[][] { width, height } in pixels, as many as before
---@return dnn.darknet.Net self
function Net:set_anchors(anchors)
  local heads, texts, edits = self.definition.heads, {}, {}
  local count = #yolo.heads(self)[1].anchors
  if #options.check("set_anchors", "the anchors", anchors, "table") ~= count then
    errors.raise("set_anchors: the net has %d anchors, not %d", count, #anchors)
  end
  for i, head in ipairs(heads) do
    local down, across = 1, 1
    if head.yolo.region then
      down, across = table.unpack(head.yolo.stride --[[@as number[] ]]) -- it counts in cells
    end
    for j, anchor in ipairs(anchors) do
      local width, height = yolo.check_anchor("set_anchors", anchor)
      texts[j] = ("%.6g,%.6g"):format(width / across, height / down)
    end
    edits[i] = { section = head.section, key = "anchors", value = table.concat(texts, ", ") }
  end
  adopt(self, self.definition:edited(edits))
  return self
end

Net.detect = detect.run

---Writes a file that Darknet loads.
---@param path string
---@param given? { layers: integer? } only so many, as `darknet partial` does
function Net:save_weights(path, given)
  local layers = options.read("save_weights", given, { layers = { "count" } }).layers
  weights.save(
    self,
    options.check("save_weights", "the path", path, "string"),
    layers and 0 or self.seen,
    layers
  )
end

---Writes the cfg that those weights go with.
---@param path string
function Net:save_cfg(path)
  files.write(options.check("save_cfg", "the path", path, "string"), self.cfg)
end

---@type fun(definition: dnn.darknet.Definition): dnn.darknet.Net
return nn.define("Darknet", Net)
