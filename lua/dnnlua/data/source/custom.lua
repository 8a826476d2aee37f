-- dnn.data.custom: a data set whose examples a Lua function makes, as each batch needs them.
local Dataset = require "dnnlua.data.dataset"
local Resident = require "dnnlua.data.source.resident"
local core = require "dnnlua.core"
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local host = require "dnnlua.tensor.host"
local labels = require "dnnlua.data.labels"
local options = require "dnnlua.util.options"
local random = require "dnnlua.ops.random"
local scope = require "dnnlua.util.scope"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

local NAME = "dnn.data.custom"

---@class dnn.CustomOptions
---@field count integer
---@field get fun(index: integer): dnn.Tensor, dnn.Tensor|number an input and its label or target
---@field classes? string[]|integer without them, the second result is a target in f32

local OPTIONS = {
  count = { "count", required = true },
  get = { "function", required = true },
  classes = { "table|count" },
}

---@class dnn.Custom: dnn.Source
---@field package get function
---@field package classes? string[]
local Custom = {}
Custom.__index = Custom

---@param index integer
---@param key? integer of the random numbers that `get` draws, so that a resumed run repeats them
---@return dnn.Tensor input
---@return dnn.Shape shape of the target
---@return number[] target
---@package
function Custom:example(index, key)
  local _ <close> = key and scope.set(random, "next_key", random.stream(key, index))
  local _ <close> = key and scope.set(random, "shard", nil)
  local input, target = self.get(index)
  local owner = ("%s, example %d"):format(NAME, index)
  options.check(owner, "the input", input, "tensor")
  local is_tensor = state.is_tensor(options.check(owner, "the label", target, "number|tensor"))
  local numbers = is_tensor and host.numbers(target) or { target }
  if self.classes then
    for _, label in ipairs(numbers) do
      if label ~= label // 1 or label < 1 or label > #self.classes then
        local message = "%s: label %.10g, but there are %d classes (labels 1 to %d)"
        errors.raise(message, owner, label, #self.classes, #self.classes)
      end
    end
  end
  return input.dtype == "f64" and input:to "f32" or input, is_tensor and target.shape or {}, numbers
end

---@param indices integer[]
---@param inputs? string[] receives their bytes
---@param keys? integer[]
---@return dnn.Tensor targets on the CPU
---@package
function Custom:gather(indices, inputs, keys)
  local function describe(dtype, shape, target_shape)
    return ("%s %s with a target %s"):format(
      dtype,
      shapes.format(shape),
      shapes.format(target_shape)
    )
  end
  local targets, wanted = {}, describe(self.dtype, self.shape, self.target_shape)
  for i, index in ipairs(indices) do
    local input, target_shape, numbers = self:example(index, keys and keys[i])
    local found = describe(input.dtype, input.shape, target_shape)
    if found ~= wanted then
      errors.raise("%s: example %d is %s, but the first is %s", NAME, index, found, wanted)
    end
    table.move(numbers, 1, #numbers, #targets + 1, targets)
    if inputs then inputs[i] = input:tobytes() end
  end
  return core.from_numbers(
    self.classes and "i32" or "f32",
    { #indices, table.unpack(self.target_shape) },
    targets
  )
end

---@param indices dnn.Tensor
---@return dnn.Tensor
function Custom:labels_of(indices) return self:gather(host.numbers(indices)) end

---Replaces the spans' examples by their places in the batch, and returns the examples.
---@param spans dnn.Spans
---@param scratch dnn.Tensor[] orders to write in, as long as an epoch's
---@return integer[]
local function renumber(spans, scratch)
  local indices = {}
  for i, span in ipairs(spans) do
    local last, before = span.first + span.count - 1, #indices
    table.move(
      host.numbers(span.order:slice(1, span.first, last)),
      1,
      span.count,
      before + 1,
      indices
    )
    scratch[i] = scratch[i] or span.order:clone()
    scratch[i]
      :slice(1, span.first, last)
      :copy_(create.range(before + 1, #indices, 1, { dtype = "i32", device = "cpu" }))
    span.order = scratch[i]
  end
  return indices
end

---@param spans dnn.Spans
---@return integer[] keys one for each sample, which follows from its epoch and its place
local function keys_of(spans)
  local keys = {}
  for _, span in ipairs(spans) do
    for place = span.first, span.first + span.count - 1 do
      keys[#keys + 1] = random.stream(span.key, place)()
    end
  end
  return keys
end

---@param pass dnn.Pass
---@param pipeline dnn.Pipeline
---@return fun(): dnn.RawBatch?
function Custom:feed(pass, pipeline)
  local device, scratch = pass.device, {}
  local plan = not pipeline.is_empty
    and pipeline:planner(
      Resident.equal_sizes(pass.size, self.shape),
      pass,
      function() return NAME end
    )
  return function()
    local spans, inputs = pass:next(), {}
    if not spans then return nil end
    local keys = pass:has_epochs() and keys_of(spans) or nil
    local targets = self:gather(renumber(spans, scratch), inputs, keys)
    local raw = plan and plan(spans) or {}
    raw.pixels = core
      .from_bytes(self.dtype, { #inputs, table.unpack(self.shape) }, table.concat(inputs))
      :to(device)
    raw.labels = targets:to(device)
    return raw
  end
end

---@param raw dnn.RawImages
---@param pipeline dnn.Pipeline
---@return dnn.Tensor inputs
---@return dnn.Tensor labels
function Custom:unpack(raw, pipeline) -- luacheck: ignore self
  return raw.views and pipeline:resample(raw.pixels, raw) or raw.pixels, raw.labels
end

---A set whose examples a function gives, one at a time.
---@param settings dnn.CustomOptions
---@return dnn.Dataset
return function(settings)
  settings = options.read(NAME, settings, OPTIONS)
  local classes = settings.classes and labels.names(NAME, settings.classes, 1)
  local source =
    setmetatable({ count = settings.count, get = settings.get, classes = classes }, Custom)
  local first, target_shape = source:example(1)
  source.shape, source.dtype, source.target_shape =
    shapes.copy(first.shape), first.dtype, target_shape
  return Dataset.new(source, classes)
end
