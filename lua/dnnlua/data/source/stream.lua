-- A source that reads its records as they are needed, on the loader's threads.
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local survey = require "dnnlua.data.source.survey"

---A loader, and the pass that it serves.
---@class dnn.LoaderInUse
---@field loader dnn.core.Loader
---@field purpose string what a pass must share with this one to take the loader over
---@field pending integer the batches that have been asked for and not taken
---@field user { pass: dnn.Pass? } weak

---@class dnn.Stream: dnn.Source
---@field records dnn.core.Records
---@field decoding dnn.Decoding
---@field first_index integer of the record that gave `shape`
---@field labels? dnn.Tensor on the CPU; without them, each record has its own
---@field raw_labels? boolean a record's label is given as it is, in f32
---@field class_count? integer what a record's label has to be below
---@field ignore? integer a label that may be anything
---@field size_advice? string what to do about images of several sizes
---@field is_encoded boolean its first record is an image file
---@field knows_colours boolean false for raw Datums in an order that nothing has told
---@field package copies table<dnn.Device, dnn.Tensor> of the labels
---@field package loaders table<dnn.Pipeline, dnn.LoaderInUse>
local Stream = {}
Stream.__index = Stream

-- A sample that is scaled may send twice its result's height and width, or this many pixels. If it
-- reads more than that, the loader resamples it, and sends the result's floats in the same room.
local LEAST_CAPACITY, FILTER_MARGIN = 256 * 256, 8

---@param fields table all but those that follow from them
---@return dnn.Stream
function Stream.new(fields)
  fields.count, fields.stream, fields.copies = #fields.records, fields, {}
  fields.loaders = setmetatable({}, { __mode = "k" })
  return setmetatable(fields, Stream)
end

---@param stored dnn.Tensor as records have them
---@return dnn.Tensor
function Stream:convert_labels(stored)
  return self.raw_labels and stored:to "f32" or (stored + 1):to "i32"
end

---@param indices dnn.Tensor
---@return dnn.Tensor
function Stream:labels_of(indices)
  if self.labels then return self.labels:index_select(1, indices) end
  return self:convert_labels(
    survey.column(survey.facts(self.records, self.decoding, indices), "label")
  )
end

---The most pixels that one sample sends to the device.
---@param pass dnn.Pass
---@param pipeline dnn.Pipeline
---@return integer
---@package
function Stream:capacity(pass, pipeline)
  local stored, height, width = self.shape[2] * self.shape[3], pipeline.shape[2], pipeline.shape[3]
  if not pipeline.resamples then return height * width end
  if pass.is_exact then return stored end
  if pass.first_size then
    height, width = math.max(height, pass.first_size.height), math.max(width, pass.first_size.width)
  end
  local wanted =
    math.max((2 * height + FILTER_MARGIN) * (2 * width + FILTER_MARGIN), LEAST_CAPACITY)
  if pipeline.needs_one_size or self.decoding.height > 0 then wanted = math.min(wanted, stored) end
  return wanted
end

---@param pass dnn.Pass
---@param pipeline dnn.Pipeline
---@param threads integer
---@return dnn.core.Loader
---@package
function Stream:new_loader(pass, pipeline, threads)
  return core.loader(self.records, self.decoding, pipeline, {
    height = self.shape[2],
    width = self.shape[3],
    holds_floats = self.dtype == "f32",
    first_index = self.first_index,
    needs_one_size = pipeline.needs_one_size or pass.is_exact,
    size_advice = self.size_advice,
    may_shrink = pipeline.draft and pipeline.antialias and not pass.is_exact,
    capacity = self:capacity(pass, pipeline),
    size = pass.size,
    class_count = self.class_count or 0,
    ignored = self.ignore or 0,
    threads = math.min(threads, pass.size * core.loader_depth),
  }, pass.device)
end

---Only the collector knows whether a loop was left early. An iterator's closing value would tell,
---but Lua 5.4.4 can fail at a `break` from a loop that has one.
---@param in_use dnn.LoaderInUse
---@return boolean
local function has_ended(in_use)
  if in_use.pending == 0 then return true end
  collectgarbage()
  return in_use.user.pass == nil
end

---A loader's memory is costly to pin, so each pipeline's last one serves its next pass too.
---@param pass dnn.Pass
---@param pipeline dnn.Pipeline
---@return dnn.LoaderInUse
---@package
function Stream:take_loader(pass, pipeline)
  local threads, last, loader = pass.threads or core.thread_count(), self.loaders[pipeline], nil
  local purpose = ("%s %d %d %s %d"):format(
    pass.device,
    pass.size,
    threads,
    pass.is_exact,
    self:capacity(pass, pipeline)
  )
  if last and has_ended(last) then
    self.loaders[pipeline] = nil
    for _ = 1, last.pending do
      last.loader:take()
    end
    loader = last.purpose == purpose and last.loader or last.loader:close()
  end
  self.loaders[pipeline] = {
    loader = loader or self:new_loader(pass, pipeline, threads),
    purpose = purpose,
    pending = 0,
    user = setmetatable({ pass = pass }, { __mode = "v" }),
  }
  return self.loaders[pipeline]
end

---@param pass dnn.Pass
---@param pipeline dnn.Pipeline
---@return fun(): dnn.RawImages?
function Stream:feed(pass, pipeline)
  local device, in_use = pass.device, self:take_loader(pass, pipeline)
  self.copies[device] = self.copies[device] or self.labels and self.labels:to(device)
  local function ask()
    local spans = pass:next()
    if not spans then return end
    in_use.loader:submit(spans)
    in_use.pending = in_use.pending + 1
  end
  for _ = 1, core.loader_depth do
    ask()
  end
  return function()
    if in_use.pending == 0 then return nil end
    local raw, why = in_use.loader:take()
    in_use.pending = in_use.pending - 1
    ask()
    return raw or errors.raise("%s", why)
  end
end

---@param raw dnn.RawImages
---@param pipeline dnn.Pipeline
---@return dnn.Tensor inputs
---@return dnn.Tensor labels
function Stream:unpack(raw, pipeline)
  local labels = raw.labels and self:convert_labels(raw.labels)
    or self.copies[raw.views.device]:index_select(1, raw.indices, { checked = false })
  return pipeline:resample(raw.pixels, raw), labels
end

return Stream
