-- A data set: examples from a source, in an order, as batches that a net can take.
--
-- The work is split so that a training step can absorb most of it. `feed` does what the host must
-- and yields raw batches; `prepare` is tensor ops alone, and is traced into the step.
local Normalization = require "dnnlua.data.transform.normalization"
local Pass = require "dnnlua.data.epoch"
local Pipeline = require "dnnlua.data.transform.pipeline"
local arity = require "dnnlua.util.arity"
local compile = require "dnnlua.jit"
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local depth = require "dnnlua.data.source.depth"
local devices = require "dnnlua.device"
local duplicates = require "dnnlua.data.duplicates"
local errors = require "dnnlua.util.errors"
local host = require "dnnlua.tensor.host"
local masks = require "dnnlua.data.transform.masks"
local matching = require "dnnlua.data.classes"
local multiscale = require "dnnlua.data.transform.multiscale"
local numbers = require "dnnlua.util.numbers"
local options = require "dnnlua.util.options"
local sampling = require "dnnlua.data.sampling"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local statistics = require "dnnlua.data.statistics"
local survey = require "dnnlua.data.source.survey"
local trace = require "dnnlua.graph.trace"

---What `feed` gives to `prepare`. Its form is internal.
---@alias dnn.RawBatch dnn.Tensor|dnn.RawImages|table

---@class dnn.RawImages
---@field views dnn.Tensor how each sample is cut from the pixels
---@field framings dnn.Tensor where each sample's image went: core/loader/pipeline.h's dnn_framing
---@field size? dnn.BatchSize in place of the pipeline's
---@field draws? dnn.Tensor f32 [N, K]: each sample's random numbers
---@field pixels? dnn.Tensor unless the source keeps them on the device
---@field indices? dnn.Tensor
---@field labels? dnn.Tensor

---What a set's targets are: one class, a class or numbers for each pixel, dnn.Boxes, or any others.
---@alias dnn.Targets "label"|"labels"|"mask"|"boxes"|"numbers"

---Where a set's examples are kept.
---@class dnn.Source
---@field count integer
---@field shape dnn.Shape of the first input
---@field dtype dnn.Dtype of the inputs
---@field is_bgr? boolean
---@field has_unknown_colours? boolean its file does not say in which order they are
---@field target_shape? dnn.Shape of one example's, unless that is a single number
---@field targets? dnn.Targets if their shape does not tell
---@field target_names? string[]
---@field groups? string[] each example's, such as its patient
---@field stream? dnn.Stream the records that it reads, or was read from
---@field reopen? fun(changes: table): dnn.Source reads those again, with changes to their decoding
---@field split? dnn.Split the part of a data set that it is, if it is a held-out one
---@field empty_class? string why it cannot be trained on, if its numbers leave a class empty
---@field feed fun(self, pass: dnn.Pass, pipeline: dnn.Pipeline): fun(): dnn.RawBatch?
---@field unpack fun(self, raw: dnn.RawBatch, pipeline: dnn.Pipeline): dnn.Tensor, dnn.Tensor
---@field labels_of fun(self, indices: dnn.Tensor): dnn.Tensor on the CPU

---@class dnn.Dataset
---@field classes? string[] names by label; nil if the targets are not classes
---@field targets dnn.Targets
---@field target_names? string[] of a list's several labels or numbers
---@field shape dnn.Shape of one input, after augmentation
---@field skipped string[] why each example that was left out could not be read
---@field normalization dnn.Normalization internal
---@field source dnn.Source internal
---@field pipeline dnn.Pipeline internal
---@field sizes? dnn.SizeSchedule internal
---@field members? dnn.Tensor internal: the source's examples that it has, unless it has all
---@field balanced_groups? integer[][] internal
---@field cut? { whole: dnn.Dataset, share: number, seed: integer, side: 1|2 } internal: its split
---@field release? string internal: the earlier release by whose rules it is read
---@field package has_checked_order? boolean
---@field package passes integer how often `batches` has chosen the epoch itself
---@field package compiled_prepare dnn.Compiled
---@operator len: integer
local Dataset = { __name = "dnn.Dataset" }

---@class dnn.FeedOptions
---@field size integer examples in a batch
---@field shuffle? boolean
---@field seed? integer
---@field epoch? integer with `seed`, decides the shuffled order and the augmentation
---@field drop_last? boolean leave out a last batch that would be smaller
---@field wrap? boolean never end: go on into the next epoch, within a batch too
---@field start? integer the examples to pass over first
---@field stop? integer the place in the epoch after which it ends, without `wrap`
---@field shard? boolean give this rank only its part of each batch
---@field threads? integer that read and decode
---@field device? string|dnn.Device

local FEED_OPTIONS = {
  size = { "count", required = true },
  shuffle = { "boolean" },
  seed = { "integer", 0 },
  epoch = { "whole" },
  drop_last = { "boolean", false },
  wrap = { "boolean", false },
  start = { "whole", 0 },
  stop = { "whole" },
  shard = { "boolean", false },
  threads = { "count" },
  device = { "any" },
}

local SPLIT_OPTIONS = { share = { "fraction", required = true }, seed = { "integer", 0 } }

local CLASSES_SHOWN = 10
local LABELS_SAMPLED = 4096 -- to tell whether a set is sorted

---@param source dnn.Source
---@param classes? string[]
---@return dnn.Targets
local function targets_of(source, classes)
  if source.targets then return source.targets end
  if masks.are_targets_of(source) then return "mask" end
  return classes and "label" or "numbers"
end

---@param source dnn.Source
---@param classes? string[]
---@param members? dnn.Tensor
---@return dnn.Dataset
function Dataset.new(source, classes, members)
  local shape, levels = source.shape, { std = decoding.gives_levels(source) and 255 or 1 }
  local self = setmetatable({
    source = source,
    classes = classes,
    targets = targets_of(source, classes),
    target_names = source.target_names,
    members = members,
    shape = shapes.printable(shape),
    skipped = {},
    pipeline = Pipeline.new({}, source, classes),
    normalization = Normalization.new(shape, shape, levels),
    passes = 0,
  }, Dataset)
  self.compiled_prepare = compile(function(raw) return self:prepare(raw) end)
  self.normalization.is_default = true
  return self
end

---@return integer
function Dataset:__len() return self.members and #self.members or self.source.count end

---@return string
function Dataset:__tostring()
  local text = ("Dataset: %s example%s of %s %s"):format(
    numbers.commas(#self),
    #self == 1 and "" or "s",
    self.source.dtype,
    shapes.format(self.shape)
  )
  local classes = self.classes
  if not classes then return text .. ", with numbers as targets" end
  local names = table.concat(classes, ", ", 1, math.min(#classes, CLASSES_SHOWN))
  if #classes > CLASSES_SHOWN then names = names .. ", ..." end
  if self.targets == "boxes" then text = text .. ", with boxes" end
  return ("%s in %s class%s (%s)"):format(
    text,
    numbers.commas(#classes),
    classes[2] and "es" or "",
    names
  )
end

---The source's indices of the examples at some places, or of all. Internal.
---@param places? dnn.Tensor
---@return dnn.Tensor
function Dataset:indices(places)
  if not places then return self.members or core.permutation(#self) end
  return self.members and self.members:index_select(1, places) or places
end

---Every example's label or target, on the CPU.
---@return dnn.Tensor
function Dataset:labels() return self.source:labels_of(self:indices()) end

---Whether the examples are stored class by class, which is no order to train in.
---@return boolean
function Dataset:is_sorted()
  local labels = self.source:labels_of(self:indices(survey.spread(#self, LABELS_SAMPLED)))
  return labels:dim() == 1 and sampling.is_sorted(host.numbers(labels))
end

---@param settings dnn.FeedOptions
---@package
function Dataset:check_order(settings)
  local looks_like_training = settings.wrap or settings.drop_last
  if self.has_checked_order or settings.shuffle ~= nil or not looks_like_training then return end
  self.has_checked_order = true
  if not self:is_sorted() then return end
  local advice = "pass { shuffle = true }, or { shuffle = false } if that order is meant"
  console.tell("the data is sorted by class, so batches in its order will train badly; %s", advice)
end

---Internal.
---@param settings dnn.FeedOptions
---@return dnn.Pass
function Dataset:pass(settings)
  local function arrange(key)
    local groups = key and self.balanced_groups
    if groups then return sampling.balanced(groups, #self, key) end
    return self:indices(key and core.permutation(#self, key))
  end
  local device = settings.device and devices.get(settings.device) or devices.default()
  return Pass.new(#self, arrange, settings, device)
end

---Iterates over raw batches, which mean something only to `prepare`, and only until the next one.
---@param settings dnn.FeedOptions
---@return fun(): dnn.RawBatch?
function Dataset:feed(settings) return self:feed_view(settings, 0) end

---The same, with one of many augmentations of the same order. Internal.
---@param settings dnn.FeedOptions
---@param view integer
---@return fun(): dnn.RawBatch?
function Dataset:feed_view(settings, view)
  settings = options.read("feed", settings, FEED_OPTIONS)
  self:check_order(settings)
  local pass, levels = self:pass(settings), self.normalization
  pass.view = view
  pass.is_exact = levels:follows_pixels "mean" or levels:follows_pixels "std"
  levels:on(pass.device)
  if self.sizes and settings.shuffle then return multiscale.feed(self, pass, settings) end
  return self.source:feed(pass, self.pipeline)
end

---Turns a raw batch into augmented, normalised f32 inputs and their labels. It can be traced.
---@param raw dnn.RawBatch
---@return dnn.Tensor x
---@return dnn.Tensor labels
function Dataset:prepare(raw)
  local pipeline = trace.depend(function() return self.pipeline end)
  local normalization = trace.depend(function() return self.normalization end)
  local x, labels = pipeline:apply("stored", raw, self.source:unpack(raw, pipeline))
  return pipeline:apply("normalized", raw, normalization:apply(x, pipeline, raw), labels)
end

---Iterates over inputs and labels. Without `epoch`, each call shuffles anew.
---@param settings dnn.FeedOptions
---@return fun(): dnn.Tensor?, dnn.Tensor?
function Dataset:batches(settings)
  settings = options.read("batches", settings, FEED_OPTIONS)
  if settings.shuffle and not settings.epoch and not settings.wrap then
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
  self.normalization = Normalization.new(self.source.shape, self.shape, settings)
  if decoding.gives_levels(self.source) and self.normalization:suits_unit_colours() then
    local advice = "multiply the mean and std by 255"
    console.tell(
      "normalize takes levels from 0 to 255, and these seem meant for 0 to 1; %s",
      advice
    )
  end
  return self
end

---From now on, inputs go through these steps of dnn.data.augment, in place of any earlier ones.
---@param steps dnn.AugmentList
---@return dnn.Dataset self
function Dataset:augment(steps)
  self.pipeline = Pipeline.new(steps, self.source, self.classes)
  self.shape = shapes.printable(self.pipeline.shape)
  return self
end

---From now on, shuffled batches take turns at several sizes, in place of the augmentation's own.
---@param settings dnn.MultiscaleOptions
---@return dnn.Dataset self
function Dataset:multiscale(settings)
  self.sizes = multiscale.schedule(settings)
  return self
end

---@return integer[][]? groups the members of each class, if each example has one class
---@package
function Dataset:groups()
  local labels = self.classes and self:labels()
  return labels and labels:dim() == 1 and sampling.groups(self:indices(), labels) or nil
end

---The groups that a split divides alike: the classes, or else the whole set. Internal.
---@return integer[][]
function Dataset:strata() return self:groups() or sampling.groups(self:indices()) end

---From now on, a shuffled epoch has equally many samples of each class. Its length stays.
---@return dnn.Dataset self
function Dataset:balance()
  self.balanced_groups = self:groups() or errors.raise "balance needs one class for each example"
  return self
end

---Two sets that share this one's examples, with each class divided alike. An image that it has
---several times goes to one side. They start with its normalisation, and with no augmentation.
---@param settings { share: number, seed: integer? } the share that the second gets
---@return dnn.Dataset kept
---@return dnn.Dataset held_out
function Dataset:split(settings)
  settings = options.read("split", settings, SPLIT_OPTIONS)
  local companions = duplicates.companions(self, true)
  local parts = { sampling.split(self:strata(), settings.share, settings.seed, companions) }
  if #parts[2] == 0 then
    errors.raise("split: a share of %g of these %d examples holds out none", settings.share, #self)
  end
  local sets = {}
  for i, members in ipairs(parts) do
    sets[i] = Dataset.new(self.source, self.classes, sampling.indices(members))
    sets[i].normalization = self.normalization
    sets[i].cut = { whole = self, share = settings.share, seed = settings.seed, side = i }
  end
  duplicates.tell_of_leaks(sets[1], sets[2])
  return sets[1], sets[2]
end

---A set of the examples at some places. It shares them with this one, and starts with its
---normalisation and with no augmentation.
---@param places integer[]|dnn.Tensor from 1
---@return dnn.Dataset
function Dataset:subset(places)
  options.check("subset", "the places", places, "table|tensor")
  local list = state.is_tensor(places) and host.numbers(places) or places
  for i = 1, math.max(#list, 1) do
    if options.check("subset", "each place", list[i], "count") > #self then
      errors.raise("there is no example %d in a set of %d", list[i], #self)
    end
  end
  local set = Dataset.new(self.source, self.classes, self:indices(sampling.indices(list)))
  set.normalization = self.normalization
  return set
end

---`set[i]` is an example, normalised but not augmented, as { input, target }.
---@param key any
---@return any
function Dataset:__index(key)
  if math.type(key) ~= "integer" then return Dataset[key] end
  if key < 1 or key > #self then return nil end
  local one = self:subset { key }
  local x, targets = one:prepare(assert(one:feed { size = 1, threads = 1 }()))
  return { x[1]:clone(), targets[1]:clone() }
end

---A set like this one, whose labels are those that its classes have among `names`. Internal.
---@param names string[]
---@param owner string who has those names, for messages
---@return dnn.Dataset
function Dataset:with_classes(names, owner)
  local labels = matching.match(self, names, owner)
  local set = setmetatable(options.merge(self, { classes = names }), Dataset)
  set.source = labels and matching.relabel(self.source, labels) or self.source
  set.pipeline = setmetatable(options.merge(self.pipeline, { classes = names }), Pipeline)
  set.compiled_prepare = compile(function(raw) return set:prepare(raw) end)
  return set
end

---This set, with other labels if its classes have other places among `names`. Internal.
---@param names string[]
---@param owner string who has those names, for messages
---@return dnn.Dataset
function Dataset:matched_to(names, owner)
  if not (self.classes and matching.match(self, names, owner)) then return self end
  return self:with_classes(names, owner)
end

---This set as the held-out one of `train`: with its labels, and with a notice if the two share
---images. Internal.
---@param train dnn.Dataset
---@return dnn.Dataset
function Dataset:held_out_from(train)
  duplicates.tell_of_leaks(train, self)
  if self.pipeline.has_function and self ~= train then
    console.tell "the test set has a step in Lua, which a model file cannot hold; put it in the net"
  end
  depth.expect_range(self.source, depth.range_of(train.source), "the training set")
  return train.classes and self:matched_to(train.classes, "the training set") or self
end

---The mean of the inputs as they are kept, as an f32 tensor of their shape.
---@return dnn.Tensor
function Dataset:mean_image() return statistics.mean_input(self):to(devices.default()) end

---Each channel's mean and standard deviation, in the form that `normalize` takes.
---@return { mean: number[], std: number[] }
function Dataset:statistics() return statistics.per_channel(self) end

-- stylua: ignore
arity.need_colon(Dataset, "set", {
  "augment", "balance", "batches", "feed", "is_sorted", "labels", "mean_image",
  "multiscale", "normalize", "prepare", "split", "statistics", "subset",
})

return Dataset
