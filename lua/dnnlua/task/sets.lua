-- Opens a user's images as a model wants them: the set to train on, and those to score.
local channels = require "dnnlua.nn.channels"
local choose_task = require "dnnlua.task.choose"
local console = require "dnnlua.util.console"
local decoding = require "dnnlua.data.source.decoding"
local delimited = require "dnnlua.util.delimited"
local depth = require "dnnlua.data.source.depth"
local duplicates = require "dnnlua.data.duplicates"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local host = require "dnnlua.tensor.host"
local lists = require "dnnlua.data.read.lists"
local nn = require "dnnlua.nn"
local numbers = require "dnnlua.util.numbers"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local reader_for = require "dnnlua.data.read"
local record_sets = require "dnnlua.data.read.record_sets"
local registry = require "dnnlua.task.registry"
local scope = require "dnnlua.util.scope"
local shapes = require "dnnlua.graph.shape"
local splits = require "dnnlua.data.read.splits"

local sets = {}

---@class dnn.OpenDataOptions
---@field resize? boolean false leaves out the net's resizing and cropping, for `augment` to do
---@field mean? number|number[] in place of the net's
---@field std? number|number[] likewise
---@field channels? integer likewise, such as 4 for colour and depth
---@field task? dnn.Task|string whose targets are read; "classify" by default
---@field val? string the path of the held-out set, if the data has none
---@field test? string the path of a third set
---@field spare_test? boolean the data's own test part comes third, and never stands in for `val`
---@field classes? string[]|string as dnn.data.open takes it, as are all that follow
---@field short_side? integer
---@field alpha? "white"|"drop"
---@field exif? "all"|"jpeg"
---@field range? number[]|"auto"|false
---@field encoding? string
---@field skip_bad? boolean
---@field resident? boolean
---@field raw_order? "rgb"|"bgr"
---@field labels? string
---@field void? integer|string|false
---@field masks? string
---@field root? string
---@field path_column? string|integer
---@field split_column? string|integer|false
---@field group_column? string|integer|boolean
---@field label_column? string|integer|string[]

local PIXELS = {
  short_side = { "count" },
  alpha = { decoding.OPTIONS.alpha[1] },
  exif = { decoding.OPTIONS.exif[1] },
  range = decoding.OPTIONS.range,
}

local FOR_READERS = {
  skip_bad = { "boolean" },
  resident = { "boolean" },
  raw_order = { { "rgb", "bgr" } },
  labels = { "string" },
  void = { "whole|string|boolean" },
  masks = { "string" },
}

local FOR_LISTS = {
  root = { "string" },
  path_column = { "string|count" },
  split_column = { "string|count|boolean" },
  group_column = { "string|count|boolean" },
  label_column = { "string|count|table" },
}

local OPTIONS = options.merge(PIXELS, FOR_READERS, FOR_LISTS, {
  resize = { "boolean", true },
  mean = { "number|table" },
  std = { "number|table" },
  classes = { "table|string" },
  channels = { "count" },
  encoding = { "string" },
  task = { "string|table" },
  val = { "string" },
  test = { "string" },
  spare_test = { "boolean" },
})

local TASKS_BY_TARGETS = { labels = "multilabel", numbers = "regress" }

---@param settings table
---@param spec table
---@return table those of the settings that the spec has
local function only(settings, spec)
  local chosen = {}
  for name in pairs(spec) do
    chosen[name] = settings[name]
  end
  return chosen
end

---Image files are read with any net's channels, but IDX and CIFAR files have their own.
---@param net dnn.Model
---@param path string
---@param settings dnn.OpenDataOptions
---@return table net or as much of it as tells its input, had it the files' channels
local function with_channels_of(net, path, settings)
  local reader, count = reader_for(path), settings.channels
  if not net.input_shape then return net end
  if not reader.has_records then
    count = reader.open(path, { labels = settings.labels }).shape[1]
  end
  if not count or count == net.input_shape[1] then return net end
  return {
    usual_preprocessing = net.usual_preprocessing,
    input_shape = shapes.with(net.input_shape, 1, count),
    preprocessing = channels.preprocessing(net.preprocessing, count),
  }
end

---@param how dnn.Preprocessing
---@return dnn.Preprocessing how for images of any size
local function colours_alone(how)
  return preprocessing.new(options.merge(preprocessing.NEW_RULES, {
    channels = how.channels,
    bgr = how.bgr,
    filter = how.filter,
    mean = preprocessing.by_channel(how.mean),
    std = preprocessing.by_channel(how.std),
  }))
end

---@param how dnn.Preprocessing
---@param path string
---@param reading table options for its reader
---@return dnn.Dataset set
---@return dnn.Dataset? held_out
local function open_one(how, path, reading)
  local reader = reader_for(path, reading.targets)
  reading = options.merge(reading)
  if TASKS_BY_TARGETS[reading.targets] and reader ~= lists then
    errors.raise("%s is no list; this task needs a CSV file with each image's targets", path)
  end
  if not reader.has_records then reading.encoding = nil end
  if reader ~= lists and type(reading.group_column) == "boolean" then
    reading.group_column = nil
  elseif reader ~= lists and reading.group_column and reading.group_column ~= "folder" then
    local message = '%s is no list, so it has no columns; %s may only be "folder"'
    errors.raise(message, path, errors.option "group_column")
  end
  local is_open, set, held_out = errors.try(preprocessing.open, how, path, reading)
  if is_open then return set, held_out end
  local count = errors.without_place(set):match "it has (%d+) channels, but the set has"
  if count then
    local message = "%s; to train on such images, set %s to %s"
    errors.reword(set, message, errors.without_place(set), errors.option "channels", count)
  end
  local meant = TASKS_BY_TARGETS[errors.failure(set).kind]
  if not meant then error(set, 0) end
  local advice = ("to predict such targets, set %s to %s"):format(errors.option "task", meant)
  return errors.reword(set, "%s; %s", errors.without_place(set), advice) --[[@as dnn.Dataset]]
end

---@param train dnn.Dataset
---@param held_out dnn.Dataset
---@param path string of that one
---@param role? string what the first set's images do
local function tell_of_shared_groups(train, held_out, path, role)
  local trained, held = train.source.groups, held_out.source.groups
  if not (trained and held) then return end
  local is_trained, shared = {}, {}
  for _, index in ipairs(host.numbers(train:indices())) do
    is_trained[trained[index]] = true
  end
  for _, index in ipairs(host.numbers(held_out:indices())) do
    if is_trained[held[index]] then table.insert(shared, held[index]) end
  end
  if not shared[1] then return end
  local message = '%s of the images of %s are of groups that %s, such as "%s", '
    .. "so the scores will be too high"
  console.tell(message, numbers.commas(#shared), path, role or "are trained on", shared[1])
end

---Nothing else would tell that a random split puts one patient's images on both sides.
---@param set dnn.Dataset
---@param path string
local function suggest_folders(set, path)
  local stream = set.source.stream
  if not (stream and stream.labels) then return end
  local is_seen, count = {}, 0
  for _, name in ipairs(record_sets.folder_names(stream.records)) do
    count, is_seen[name] = count + (is_seen[name] and 0 or 1), true
  end
  if count <= (set.targets == "label" and #set.classes or 1) or count == #set then return end
  local message = "the images of %s lie in %s folders; if each is a patient, a video or the like, "
    .. "set %s to folder, or the scores will be too high"
  console.tell(message, path, numbers.commas(count), errors.option "group_column")
end

---Opens a set that is only scored, with the training set's classes and levels. It may be of another
---kind than that one.
---@param how dnn.Preprocessing
---@param path string
---@param reading table the training set's
---@param train dnn.Dataset
---@param split dnn.Split the part to take, if the data has several
---@return dnn.Dataset
local function open_held_out(how, path, reading, train, split)
  reading = options.merge(reading, { classes = train.classes or train.target_names })
  reading.labels = nil
  local reader = reader_for(path, reading.targets)
  if reader == lists then
    reading.split = split
    if type(reading.group_column) == "string" then
      reading.group_column = { reading.group_column }
    end
  elseif reader.targets then
    reading.split = split
  else
    local keeps_groups = reader.has_records and reading.group_column == "folder"
    for name in pairs(FOR_LISTS) do
      if not (keeps_groups and name == "group_column") then reading[name] = nil end
    end
  end
  how = options.merge(how, { range = depth.range_of(train.source) })
  local set, second = open_one(how, path, reading)
  if second then errors.raise("%s holds two sets; name the one to score", path) end
  tell_of_shared_groups(train, set, path)
  return set
end

---@param a dnn.Dataset
---@param b dnn.Dataset
---@return boolean
local function are_same(a, b)
  if #a ~= #b or not (a.source.stream and b.source.stream) then return false end
  local function first_of(set)
    return (set.source.stream.records:name(host.numbers(set:indices())[1]))
  end
  return first_of(a) == first_of(b) or files.are_same(first_of(a), first_of(b))
end

---@param path string
---@param own? dnn.Dataset its held-out part
---@param test? dnn.Dataset the one that the user has named
---@param spares_test? boolean
---@return dnn.Dataset? val
---@return dnn.Dataset? test
local function assign_own_part(path, own, test, spares_test)
  if own and test and are_same(own, test) then return nil, test end
  if not (own and spares_test and own.source.split == "test") then return own, test end
  if test then
    console.tell("passed over the test part of %s, as %s names another", path, errors.option "test")
  end
  return nil, test or own
end

---Opens a data set as `dnn.data.open` does, with a model's preprocessing, or else with what is
---usual for its kind. IDX and CIFAR files keep their own channels.
---@param net dnn.Model
---@param path string
---@param given? dnn.OpenDataOptions
---@return dnn.Dataset set
---@return dnn.Dataset? held_out `val`, or else the data's own held-out part unless that is `test`
---@return dnn.Dataset? test
function sets.open(net, path, given)
  local owner = "dnn.models.open_data"
  if not nn.is_module(net) then
    errors.raise("%s takes a net first, not %s", owner, errors.show(net))
  end
  options.check(owner, "the path", path, "string")
  local settings = options.read(owner, given, OPTIONS)
  local task = registry.get(settings.task or "classify")
  choose_task.expect_adaptable(net, task)
  local how = preprocessing.for_model(with_channels_of(net, path, settings), settings)
  how = options.merge(settings.resize and how or colours_alone(how), only(settings, PIXELS))
  local reading =
    options.merge(only(settings, FOR_READERS), only(settings, FOR_LISTS), choose_task.reading(task))
  reading.classes, reading.encoding = settings.classes, settings.encoding
  if type(settings.classes) == "string" then
    reading.classes = delimited.names(tostring(settings.classes), settings.encoding)
  end
  local _ <close> = scope.set(splits, "scored_apart", settings.test)
  local train, own = open_one(how, path, reading)
  local named = settings.test and open_held_out(how, settings.test, reading, train, "test") or nil
  if named and are_same(named, train) then
    errors.raise("%s has no test part, and its images are those that are trained on", settings.test)
  end
  local val, test = assign_own_part(path, own, named, settings.spare_test)
  local is_list = reader_for(path, reading.targets) == lists -- which tells of its own groups
  if own and not is_list then tell_of_shared_groups(train, own, path) end
  if settings.group_column == true and not (is_list or val or settings.val) then
    suggest_folders(train, path)
  end
  if settings.val and val then
    local message = "%s has a val set of its own; leave out %s, or name its training set"
    errors.raise(message, path, errors.option "val")
  end
  val = val or settings.val and open_held_out(how, settings.val, reading, train, "val") or nil
  if not (val and test) then return train, val, test end
  if are_same(test, val) then
    if not named then return train, val end
    local message = "%s and %s are the same set, but a test set must choose nothing"
    errors.raise(message, errors.option "val", errors.option "test")
  end
  duplicates.tell_of_shared(val, test, "choose the weights")
  tell_of_shared_groups(val, test, settings.test or path, "choose the weights")
  return train, val, test
end

return sets
