-- AnnotatedData: images and their boxes, from a database that SSD's convert_annoset has written.
--
-- The second top is [N, 1, most, 8], with room for the most boxes that any image has. A row is
-- Caffe's: the image, the label, the instance, the corners and whether the box is difficult. Rows
-- that are left over hold -1, which Caffe's layers pass over too.
local columns = require("dnnlua.data.transform.boxes").columns
local core = require "dnnlua.core"
local create = require "dnnlua.ops.create"
local devices = require "dnnlua.device"
local distort = require "dnnlua.interop.caffe.ssd.distort"
local effects = require "dnnlua.data.transform.effects"
local errors = require "dnnlua.util.errors"
local images = require "dnnlua.interop.caffe.job.sources.images"
local message = require "dnnlua.util.protobuf.message"
local moves = require "dnnlua.interop.caffe.ssd.moves"
local options = require "dnnlua.util.options"
local order = require "dnnlua.interop.caffe.job.sources.order"
local pixels = require "dnnlua.interop.caffe.job.sources.pixels"
local rearrange = require "dnnlua.ops.rearrange"
local schema = require "dnnlua.interop.caffe.schema"
local transform = require "dnnlua.interop.caffe.job.transform"

local FIELDS = {
  batch_sampler = message.list(moves.SAMPLER),
  label_map_file = message.text(),
  anno_type = schema.enum(nil, { "BBOX" }),
}

---@param constraint? dnn.proto.Message
---@param box dnn.ssd.Corners
---@param shown dnn.ssd.Corners what the crops have left of its image
---@return dnn.Tensor is_kept
---@return dnn.ssd.Corners rest what they have left of the box
local function cut(constraint, box, shown)
  local rest, share, has_centre = {}, 1, 1 ---@type dnn.Tensor[], any, any
  for low = 1, 2 do
    local high = low + 2
    local centre = (box[low] + box[high]) / 2
    rest[low], rest[high] = box[low]:maximum(shown[low]), box[high]:minimum(shown[high])
    share = share * (rest[high] - rest[low]):maximum(0) / (box[high] - box[low])
    has_centre = has_centre * centre:ge(shown[low]) * centre:le(shown[high])
  end
  if not constraint then return share:gt(0), rest end
  if constraint.emit_type == "CENTER" then return share:gt(0) * has_centre, rest end
  return share:gt(math.max(constraint.emit_overlap, 0)), rest
end

---Moves boxes as their images were moved.
---@param objects dnn.Tensor [N, most, 7], as core.record_objects gives them
---@param framings dnn.Tensor
---@param constraint? dnn.proto.Message
---@return dnn.Tensor top
local function follow(objects, framings, constraint)
  local label, instance, left, top, right, bottom, is_difficult = columns(objects)
  local across, _, x0, _, down, y0 = columns(framings:unsqueeze(2))
  local shown = { columns(framings:unsqueeze(2):slice(3, 7, 10)) }
  local is_kept, box = cut(constraint, { left, top, right, bottom }, shown)
  local first, last = across * box[1] + x0, across * box[3] + x0 -- a mirror swaps them
  local rows = rearrange.cat({
    effects.places(label, 1) + 0 * label,
    label,
    instance,
    first:minimum(last),
    down * box[2] + y0,
    first:maximum(last),
    down * box[4] + y0,
    is_difficult,
  }, 3)
  return (is_kept * label:ge(0)):where(rows, -1):unsqueeze(2)
end

---A label that the net has no output for would be trained as no class at all.
---@param objects dnn.Tensor
---@param records dnn.core.Records
---@param range dnn.caffe.LabelRange
local function check_labels(objects, records, range)
  if not range.classes then return end
  local labels = objects:select(3, 1)
  local is_bad = labels:ge(range.classes) + labels:eq(range.background or range.classes)
  if is_bad:max():item() == 0 then return end
  local index = is_bad:max(2):argmax():item()
  local label = labels[index][is_bad[index]:argmax():item()]:item()
  if label == range.background then
    local problem =
      "%s: a box has the label %d, which is the background's; count the classes from 1"
    errors.raise(problem, (records:name(index)), label)
  end
  local problem =
    "%s: a box has the label %d, but num_classes is %d, and that counts the background too"
  errors.raise(problem, (records:name(index)), label, range.classes)
end

---@param levels dnn.Levels
---@return dnn.Tensor|number levels that broadcast over a batch
local function broadcast(levels)
  if type(levels) == "number" then return levels end
  if levels.shape then return levels:to(devices.default()) end
  return create.tensor(levels --[[@as number[] ]]):reshape(-1, 1, 1)
end

---@param layer dnn.proto.Message
---@param changes dnn.proto.Message
---@param phase "TRAIN"|"TEST"
---@return dnn.AugmentList
local function steps_of(layer, changes, phase)
  local steps, usual = moves.of(layer, changes), transform.steps(changes, phase)
  table.move(usual, 1, #usual, #steps + 1, steps)
  if message.given(changes, "distort_param") then
    table.insert(steps, distort.step(changes.distort_param))
  end
  local modes = changes.resize_param.interp_mode
  return options.merge(steps, {
    antialias = #modes == 1 and modes[1] == "AREA",
    fill = changes.resize_param.pad_mode == "CONSTANT" and distort.PADDING or "edge",
  })
end

---@type dnn.caffe.Opener
local function open(layer, phase, settings)
  local changes = transform.of(layer)
  local steps = steps_of(layer, changes, phase)
  -- A resize that comes first is done as the image is read, which gives OpenCV's very pixels.
  local is_resized_first = (steps[1] or {}).name == "resize" and not steps.antialias
  local set = images.database_set(layer, is_resized_first and table.remove(steps, 1).size or nil)
  local records = assert(set.source.stream).records
  local objects = core.record_objects(records)
  set:augment(steps):normalize { mean = 0, std = 1 }
  local mean = broadcast(transform.mean(changes, set.shape))
  local padding = mean
  if not message.given(changes, "expand_param") then
    local given = changes.resize_param.pad_value
    padding = broadcast(#given == set.shape[1] and given or given[1] or 0)
  end
  local wanted, on_device = order.of(layer.data_param, settings), objects:to(devices.default())
  local source = { records = #set }
  source.shapes = {
    { wanted.size, table.unpack(set.shape) },
    layer.top[2] and { wanted.size, 1, objects:size(2), 8 },
  }
  function source.start(batches, labels)
    check_labels(objects, records, labels)
    local next_raw = order.feed(set, wanted, phase, batches)
    return function()
      local raw = assert(next_raw())
      pixels.warn_of_damage(records)
      return raw
    end
  end
  function source.prepare(raw)
    local x, own = set:prepare(raw), on_device:index_select(1, raw.indices, { checked = false })
    x = (x:lt(0):where(padding, x) - mean) * changes.scale
    return x, follow(own, raw.framings, message.given(changes, "emit_constraint"))
  end
  return source
end

---@type dnn.caffe.LayerType
return { bottoms = 0, is_input = true, fields = { annotated_data_param = FIELDS }, open = open }
