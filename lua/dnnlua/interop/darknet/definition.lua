-- A cfg, read and checked. Nothing is allocated yet.
local errors = require "dnnlua.util.errors"
local plan_layers = require "dnnlua.interop.darknet.layers"
local read_settings = require "dnnlua.interop.darknet.settings"
local sections = require "dnnlua.interop.darknet.sections"
local yolo = require "dnnlua.task.detect.yolo"

---@class dnn.darknet.Definition
---@field text string
---@field path string
---@field settings dnn.darknet.Settings
---@field input dnn.Shape
---@field layers dnn.darknet.Layer[]
---@field heads dnn.darknet.Layer[] those that end a detector's heads
---@field obstacle? string why the layers cannot be trained
local Definition = {}
Definition.__index = Definition

---@param text string
---@param path string
---@return dnn.darknet.Definition
function Definition.new(text, path)
  local list, preamble = sections.parse(text, path)
  local first = table.remove(list, 1)
  if not first or first.name ~= "net" and first.name ~= "network" or preamble.order[1] then
    (preamble.order[1] and preamble or first or preamble):reject(
      preamble.order[1],
      "a cfg must begin with [net]"
    )
  elseif #list == 0 then
    errors.raise("%s has no layers", path)
  end
  local settings = read_settings(first)
  local self =
    setmetatable({ text = text, path = path, settings = settings, heads = {} }, Definition)
  self.input = { settings.channels, settings.height, settings.width }
  self.layers = plan_layers(list, self.input)
  for _, layer in ipairs(self.layers) do
    self.obstacle = self.obstacle or layer.section.obstacle
    if layer.kind.is_head then table.insert(self.heads, layer) end
  end
  for _, head in ipairs(self.heads) do
    local classes, own = self.heads[1].keys.classes, head.keys.classes
    if own ~= classes then
      head.section:reject("classes", "classes=%d, but the first head has %d", own, classes)
    end
  end
  return self
end

function Definition:print_warnings()
  self.settings.section:print_warnings()
  for _, layer in ipairs(self.layers) do
    layer.section:print_warnings()
  end
end

---@param edits dnn.darknet.Edit[]
---@return dnn.darknet.Definition
function Definition:edited(edits) return Definition.new(sections.edit(self.text, edits), self.path) end

---The same net for another number of classes.
---@param classes integer
---@return dnn.darknet.Definition
---@return dnn.darknet.Layer[] resized those of this one whose size follows from the classes
function Definition:with_classes(classes)
  local layers, resized, edits = self.layers, {}, {}
  local function resize(layer, size)
    resized[#resized + 1] = layer
    edits[#edits + 1] = { section = layer.section, key = layer.kind.size_key, value = size }
  end
  for _, head in ipairs(self.heads) do
    local before = layers[head.index]
    if not (before and before.kind.size_key) then
      head.section:reject(nil, "replace_head needs a [convolutional] before it")
    end
    resize(before, yolo.channels(head.yolo, classes))
    edits[#edits + 1] = { section = head.section, key = "classes", value = classes }
    edits[#edits + 1] = { section = head.section, key = "counters_per_class" } -- of the old classes
  end
  for i = #layers, 1, -1 do
    if #resized == 0 and layers[i].kind.size_key then resize(layers[i], classes) end
  end
  if #resized == 0 then errors.raise "replace_head: the net has no layer with weights" end
  return self:edited(edits), resized
end

return Definition
