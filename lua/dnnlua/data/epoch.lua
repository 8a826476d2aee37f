-- One pass over a set: which examples each batch has, and the keys of their random choices.
local errors = require "dnnlua.util.errors"
local random = require "dnnlua.ops.random"
local ranks = require "dnnlua.device.ranks"
local trace = require "dnnlua.graph.trace"

---A stretch of one epoch's order. A sample's choices follow from `key` and its place in the order.
---@class dnn.Span
---@field order dnn.Tensor i32 on the CPU
---@field key integer
---@field first integer
---@field count integer

---A batch. It has several spans only if it wraps.
---@class dnn.Spans: { [integer]: dnn.Span }
---@field count integer
---@field height integer with `width`, the size that its images are stretched to last; or 0
---@field width integer

---@class dnn.Pass
---@field size integer the most samples that it gives at once
---@field batch integer the size of a full batch, of which this rank may have a shard
---@field device dnn.Device
---@field threads? integer
---@field view? integer passes that differ in this have one order, but other augmentation
---@field is_exact? boolean samples must be read at the stored size, and all have the same
---@field next_size? fun(): integer, integer gives each batch its `height` and `width`
---@field first_size? dnn.BatchSize the first of those, which is usually the largest
---@field package settings dnn.FeedOptions
---@field package arrange fun(key?: integer): dnn.Tensor
---@field package count integer
---@field package position integer the samples since the start of `settings.epoch`
---@field package last number the position at which it ends
---@field package trace? dnn.Trace in which it began
---@field package current? { epoch: integer, order: dnn.Tensor, key: integer }
local Pass = {}
Pass.__index = Pass

-- Keeps augmentation's random numbers apart from the order's.
local AUGMENT_STREAM = 0x6175676d

---@param count integer of the examples in an epoch
---@param arrange fun(key?: integer): dnn.Tensor gives an epoch's order, shuffled if there is a key
---@param settings dnn.FeedOptions
---@param device dnn.Device
---@return dnn.Pass
function Pass.new(count, arrange, settings, device)
  local size, start, last = settings.size, settings.start or 0, math.huge
  if not settings.wrap then
    if settings.drop_last and size > count then
      errors.raise("%d examples cannot fill a batch of %d, and drop_last is set", count, size)
    elseif start > count then
      errors.raise("a pass over %d examples cannot start after %d of them", count, start)
    end
    local stop = math.min(settings.stop or count, count)
    size = math.min(size, count)
    last = math.max(settings.drop_last and stop - (stop - start) % size or stop, start)
  end
  if settings.shard and not (settings.drop_last or settings.wrap) then
    errors.raise "shard needs drop_last or wrap, so that every rank has a part of every batch"
  elseif settings.shard and size < ranks.count then
    errors.raise("a batch of %d cannot be shared by %d ranks; make it larger", size, ranks.count)
  end
  return setmetatable({
    size = settings.shard and -(-size // ranks.count) or size,
    batch = size,
    device = device,
    threads = settings.threads,
    settings = settings,
    arrange = arrange,
    count = count,
    position = start,
    last = last,
    trace = trace.active,
  }, Pass)
end

---@param epoch integer
---@package
function Pass:enter(epoch)
  local settings, current = self.settings, self.current
  if current and current.epoch == epoch then return end
  local seed = settings.seed or 0
  local order
  if settings.shuffle then
    order = self.arrange(random.stream(seed, epoch)())
  else
    order = current and current.order or self.arrange()
  end
  self.current = {
    epoch = epoch,
    order = order,
    key = random.stream(AUGMENT_STREAM + (self.view or 0), seed, epoch)(),
  }
end

---Whether it is known which epoch this is. Plain passes over a set would all count as the first.
---@return boolean
function Pass:has_epochs() return self.settings.epoch ~= nil or self.settings.wrap == true end

---@return dnn.Spans? batch
function Pass:next()
  if trace.active and (trace.active ~= self.trace or self.settings.shuffle) then
    errors.raise "the next batch cannot be fetched inside dnn.compile; pass it as an argument"
  end
  local whole = math.min(self.batch, self.last - self.position) --[[@as integer]]
  if whole == 0 then return nil end
  local before, left, finish = 0, whole, self.position + whole
  if self.settings.shard then
    before, left = ranks.part(whole)
  end
  self.position = self.position + before
  local spans = { count = left, height = 0, width = 0 }
  if self.next_size then
    spans.height, spans.width = self.next_size()
  end
  while left > 0 do
    self:enter((self.settings.epoch or 1) + self.position // self.count)
    local done, current = self.position % self.count, assert(self.current)
    local count = math.min(left, self.count - done)
    spans[#spans + 1] =
      { order = current.order, key = current.key, first = done + 1, count = count }
    self.position, left = self.position + count, left - count
  end
  self.position = finish
  return spans
end

return Pass
