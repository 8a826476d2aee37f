-- From an image file to its mask, at the file's own size.
local autograd = require "dnnlua.tensor.autograd"
local compile = require "dnnlua.jit"
local core = require "dnnlua.core"
local create = require "dnnlua.ops.create"
local devices = require "dnnlua.device"
local draw = require "dnnlua.task.segment.draw"
local errors = require "dnnlua.util.errors"
local host = require "dnnlua.tensor.host"
local image = require "dnnlua.data.image"
local json = require "dnnlua.util.json"
local module = require "dnnlua.nn.module"
local options = require "dnnlua.util.options"
local picture_of = require "dnnlua.task.dense.picture"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local rearrange = require "dnnlua.ops.rearrange"
local sample = require "dnnlua.ops.sample"
local tensors = require "dnnlua.data.source.tensors"
local tiles = require "dnnlua.task.segment.tiles"

local predict = {}

local TILES_AT_ONCE = 4
local MOST_SCORES = 1 << 26 -- that are enlarged at one time

---Enlarges a few classes at a time, so that a large image with many classes fits in memory.
---@param scores dnn.Tensor [1, classes, h, w]
---@param size integer[]
---@return dnn.Tensor labels u8 [H, W] on the CPU
local function labels_of(scores, size)
  if scores:isnan():any():item() ~= 0 then
    errors.raise "the model gives NaN; its weights are damaged"
  end
  local step, best, labels = math.max(MOST_SCORES // (size[1] * size[2]), 1), nil, nil
  for first = 1, scores:size(2), step do
    local some = scores:slice(2, first, math.min(first + step - 1, scores:size(2)))
    some = sample.upsample(some, { size = size, mode = "bilinear" })
    local highest, found = some:max(2), some:argmax(2) + (first - 1)
    labels = best and highest:gt(best):where(found, labels) or found
    best = best and best:maximum(highest) or highest
  end
  return assert(labels):to("u8"):to("cpu")[1]
end

---@param net dnn.Model
---@param mirrors? boolean
---@return fun(x: dnn.Tensor): dnn.Tensor probabilities
local function compiled(net, mirrors)
  local function run(x) return net(x):to("f32"):softmax(2) end
  local forward = compile(
    function(x) return mirrors and (run(x) + run(x:flip(4)):flip(4)) / 2 or run(x) end
  )
  return function(x)
    local _ <close> = module.eval_mode(net)
    return autograd.no_grad(function() return forward(x) end)
  end
end

---@class dnn.SegmentOptions
---@field window? dnn.Pair the size of a tile; one as large as the image takes it whole
---@field tta? boolean average with the mirrored image

---Compiles a model once, for any number of files.
---@param net dnn.Model
---@param settings dnn.SegmentOptions
---@return fun(path: string): dnn.Tensor, integer gives the labels, and the number of tiles
local function segmenter(net, settings)
  local how, forward = preprocessing.for_model(net, {}), compiled(net, settings.tta)
  local reading, trained = preprocessing.reading(how), tiles.trained_size(net, how)
  local stretch = options.merge(how, { steps = {}, size = { table.unpack(net.input_shape, 2) } })
  reading.size, reading.short_side, stretch.short_side = nil, nil, nil
  local device = net:parameters()[1].device
  local function probabilities(pixels, some)
    local windows = {}
    for i, tile in ipairs(some) do
      windows[i] = pixels[{ {}, table.unpack(tile.window) }]
    end
    local set = tensors(rearrange.stack(windows), create.zeros(#some, { device = "cpu" }))
    local raw = preprocessing.apply(stretch, set):feed { size = #some, device = device }()
    return forward((set:prepare(assert(raw))))
  end
  return function(path)
    local pixels = image.load(path, reading)
    local mask = core.empty(devices.get "cpu", "u8", { pixels:size(2), pixels:size(3) })
    local all, size = tiles.of(mask.shape, trained, settings.window)
    for axis, length in ipairs(mask.shape) do
      if length < size[axis] then pixels = pixels:pad(axis + 1, 0, size[axis] - length) end
    end
    for first = 1, #all, TILES_AT_ONCE do
      local some = table.move(all, first, math.min(first + TILES_AT_ONCE - 1, #all), 1, {})
      local scores = probabilities(pixels, some)
      for i, tile in ipairs(some) do
        mask[tile.to]:copy_(labels_of(scores:slice(1, i, i), size)[tile.from])
      end
    end
    return mask, #all
  end
end

---A model's mask for an image file.
---@param net dnn.Model
---@param path string
---@param given? dnn.SegmentOptions
---@return dnn.Tensor labels u8 [H, W] on the CPU, from 1
function predict.segment(net, path, given)
  local owner = "dnn.segmentation.segment"
  local settings = options.read(owner, given, { window = { "counts" }, tta = { "boolean" } })
  if not (module.is_module(net) and net.task == "segment") then
    errors.raise('%s takes a model whose task is "segment"', owner)
  end
  return (segmenter(net, settings)(options.check(owner, "the path", path, "string")))
end

---@param prediction table
---@return string
local function as_text(prediction)
  local words = {}
  for i, entry in ipairs(prediction.classes) do
    words[i] = ("%s %.1f%%"):format(entry.class, 100 * entry.share)
  end
  if prediction.tiles > 1 then table.insert(words, ("in %d tiles"):format(prediction.tiles)) end
  return table.concat(words, ", ")
end

---@param net dnn.Model
---@param settings dnn.SegmentOptions
---@return fun(path: string): table
function predict.file(net, settings)
  local segment = segmenter(net, settings)
  return function(path)
    local labels, count = segment(path)
    local classes, last = {}, host.numbers(labels:max())[1]
    for label = 1, last do
      local pixels = labels:eq(label):sum():item()
      local name = net.classes and net.classes[label] or tostring(label - 1)
      local entry = { class = name, pixels = pixels, share = json.rounded(pixels / labels:numel()) }
      if pixels > 0 then table.insert(classes, entry) end
    end
    local hidden = { labels = labels, net = net } -- These stay out of the prediction's JSON.
    return setmetatable(
      { classes = classes, tiles = count },
      { __tostring = as_text, __index = hidden }
    )
  end
end

---@param prediction table
---@param path string of the image
---@param pictures string[] for the mask and the overlay
function predict.draw(prediction, path, pictures)
  local net = prediction.net
  image.save(pictures[1], draw.file(prediction.labels, net.mask_values))
  image.save(pictures[2], draw.overlay(picture_of(net, path), prediction.labels, net.classes))
end

return predict
