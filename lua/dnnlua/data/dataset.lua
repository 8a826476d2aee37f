-- A data set: examples from a source, in an order, as batches that a net can take.
--
-- The work is split so that a training step can absorb most of it. `feed` does what the host must
-- and yields raw batches; `prepare` is tensor ops alone, and is traced into the step.
local Normalization = require "dnnlua.data.normalization"
local commas = require "dnnlua.util.commas"
local compile = require "dnnlua.compile"
local core = require "dnnlua.core"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local random = require "dnnlua.ops.random"
local shapes = require "dnnlua.compile.shape"
local statistics = require "dnnlua.data.statistics"
local trace = require "dnnlua.compile.trace"

---@alias dnn.RawBatch dnn.Tensor|table

---Where a set's examples are kept.
---@class dnn.Source
---@field count integer
---@field shape dnn.Shape of one input
---@field dtype dnn.Dtype of the inputs
---@field feed fun(self, order: dnn.Tensor, size: integer, device: dnn.Device): fun(): dnn.RawBatch?
---@field unpack fun(self, raw: dnn.RawBatch): dnn.Tensor, dnn.Tensor inputs as kept, and labels

---@class dnn.Dataset
---@field classes? string[] names by label; nil if the targets are not classes
---@field shape dnn.Shape of one input
---@field normalization dnn.Normalization
---@field package source dnn.Source
---@field package passes integer how often `batches` has chosen the epoch itself
---@field package compiled_prepare dnn.Compiled
---@operator len: integer
local Dataset = { __name = "dnn.Dataset" }
Dataset.__index = Dataset

---@class dnn.FeedOptions
---@field size integer examples in a batch
---@field shuffle? boolean
---@field seed? integer
---@field epoch? integer with `seed`, decides the shuffled order
---@field drop_last? boolean leave out a last batch that would be smaller
---@field device? string|dnn.Device

local FEED_OPTIONS = {
  size = { "count", required = true },
  shuffle = { "boolean", false },
  seed = { "integer", 0 },
  epoch = { "whole" },
  drop_last = { "boolean", false },
  device = { "any" },
}

local CLASSES_SHOWN = 10

---@param source dnn.Source
---@param classes? string[]
---@return dnn.Dataset
function Dataset.new(source, classes)
  local self = setmetatable({
    source = source,
    classes = classes,
    shape = shapes.copy(source.shape),
    normalization = Normalization.new(source.shape, { std = source.dtype == "u8" and 255 or 1 }),
    passes = 0,
  }, Dataset)
  self.compiled_prepare = compile(function(raw) return self:prepare(raw) end)
  return self
end

---@return integer
function Dataset:__len() return self.source.count end

---@return string
function Dataset:__tostring()
  local text = ("Dataset: %s example%s of %s %s"):format(
    commas(#self),
    #self == 1 and "" or "s",
    self.source.dtype,
    shapes.format(self.shape)
  )
  local classes = self.classes
  if not classes then return text .. ", with numbers as targets" end
  local names = table.concat(classes, ", ", 1, math.min(#classes, CLASSES_SHOWN))
  if #classes > CLASSES_SHOWN then names = names .. ", ..." end
  return ("%s in %s class%s (%s)"):format(text, commas(#classes), classes[2] and "es" or "", names)
end

---Iterates over one epoch's raw batches, which mean something only to `prepare`.
---@param settings dnn.FeedOptions
---@return fun(): dnn.RawBatch?
function Dataset:feed(settings)
  settings = options.read("feed", settings, FEED_OPTIONS)
  local device = settings.device and devices.get(settings.device) or devices.default()
  local size = settings.size
  local key = settings.shuffle and random.stream(settings.seed, settings.epoch or 1)() or nil
  local order = core.permutation(#self, key)
  if settings.drop_last then
    if size > #self then
      errors.raise("%d examples cannot fill a batch of %d, and drop_last is set", #self, size)
    end
    order = order:slice(1, 1, #self - #self % size)
  end
  self.normalization:on(device)
  return self.source:feed(order, size, device)
end

---Turns a raw batch into normalised f32 inputs and their labels. It can be traced.
---@param raw dnn.RawBatch
---@return dnn.Tensor x
---@return dnn.Tensor labels
function Dataset:prepare(raw)
  local inputs, labels = self.source:unpack(raw)
  return trace.depend(function() return self.normalization end):apply(inputs), labels
end

---Iterates over one epoch's inputs and labels. Without `epoch`, each call shuffles anew.
---@param settings dnn.FeedOptions
---@return fun(): dnn.Tensor?, dnn.Tensor?
function Dataset:batches(settings)
  settings = options.read("batches", settings, FEED_OPTIONS)
  if settings.shuffle and not settings.epoch then
    self.passes = self.passes + 1
    settings.epoch = self.passes
  end
  local next_raw = self:feed(settings)
  return function()
    local raw = next_raw()
    if raw then return self.compiled_prepare(raw) end
  end
end

---From now on, batches hold (x - mean) / std of the inputs as they are kept: 0 to 255 for images.
---@param settings dnn.NormalizeOptions
---@return dnn.Dataset self
function Dataset:normalize(settings)
  self.normalization = Normalization.new(self.shape, settings)
  return self
end

---The mean of the inputs as they are kept, as an f32 tensor of the set's shape.
---@return dnn.Tensor
function Dataset:mean_image() return statistics.mean_input(self.source):to(devices.default()) end

---Each channel's mean and standard deviation, in the form that `normalize` takes.
---@return { mean: number[], std: number[] }
function Dataset:statistics() return statistics.per_channel(self.source) end

return Dataset
