-- Brings a model and a user's images together, which is how any fine-tuning begins.
local channels = require "dnnlua.nn.channels"
local choose_task = require "dnnlua.task.choose"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local lists = require "dnnlua.data.read.lists"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local outputs = require "dnnlua.task.classify.outputs"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local reader_for = require "dnnlua.data.read"
local registry = require "dnnlua.task.registry"
local shapes = require "dnnlua.graph.shape"

local adapt = {}

---@class dnn.OpenDataOptions
---@field resize? boolean false leaves out the net's resizing and cropping, for `augment` to do
---@field mean? number|number[] in place of the net's
---@field std? number|number[] likewise
---@field classes? string[]|string their names, or a file of them
---@field channels? integer in place of the net's, such as 4 for colour and depth
---@field encoding? string of a list, or of that file
---@field skip_bad? boolean
---@field task? dnn.Task|string whose targets are read; "classify" by default
---@field root? string for a list, as are the next three
---@field path_column? string|integer
---@field group_column? string|integer
---@field label_column? string|integer|string[]

local OPTIONS = {
  resize = { "boolean", true },
  mean = { "number|table" },
  std = { "number|table" },
  classes = { "table|string" },
  channels = { "count" },
  encoding = { "string" },
  skip_bad = { "boolean" },
  task = { "string|table" },
  root = { "string" },
  path_column = { "string|count" },
  group_column = { "string|count" },
  label_column = { "string|count|table" },
}

local TASKS_BY_TARGETS = { labels = "multilabel", numbers = "regress" }

---@param owner string
---@param net any
local function expect_classifier(owner, net)
  if not nn.is_module(net) then
    errors.raise("%s takes a net first, not %s", owner, errors.show(net))
  elseif choose_task.name_of(net) == "detect" then
    errors.raise "the model is a detector; `dnnlua detector train` fine-tunes those"
  end
end

---Image files are read with any net's channels, but IDX and CIFAR files have their own.
---@param net dnn.Model
---@param path string
---@param count? integer the channels that the user has asked for
---@return table net or as much of it as tells its input, had it the files' channels
local function with_channels_of(net, path, count)
  local reader = reader_for(path)
  if not net.input_shape then return net end
  if not reader.has_records then count = reader.open(path).shape[1] end
  if not count or count == net.input_shape[1] then return net end
  return {
    kind = net.kind,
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

---Opens a data set as `dnn.data.open` does, with a classifier's preprocessing, or else with what is
---usual for its kind. IDX and CIFAR files keep their own channels.
---@param net dnn.Model
---@param path string
---@param given? dnn.OpenDataOptions
---@return dnn.Dataset set
---@return dnn.Dataset? held_out if `path` has a training part and a validation or test part
function adapt.open_data(net, path, given)
  local owner = "dnn.models.open_data"
  expect_classifier(owner, net)
  options.check(owner, "the path", path, "string")
  local settings = options.read(owner, given, OPTIONS)
  local how, classes =
    preprocessing.for_model(with_channels_of(net, path, settings.channels), settings),
    settings.classes
  local reading = choose_task.reading(registry.get(settings.task or "classify"))
  if reading.targets and reader_for(path) ~= lists then
    errors.raise("%s is no list; this task needs a CSV file with each image's targets", path)
  end
  local is_open, set, held_out =
    errors.try(preprocessing.open, settings.resize and how or colours_alone(how), path, {
      targets = reading.targets,
      root = settings.root,
      path_column = settings.path_column,
      label_column = settings.label_column,
      group_column = settings.group_column,
      classes = type(classes) == "string" and delimited.names(classes, settings.encoding)
        or classes,
      encoding = reader_for(path).has_records and settings.encoding or nil,
      skip_bad = settings.skip_bad,
    })
  if is_open then return set, held_out end
  local meant = TASKS_BY_TARGETS[errors.failure(set).kind]
  if not meant then error(set, 0) end
  local advice = ("to predict such targets, set %s to %s"):format(errors.option "task", meant)
  return errors.reword(set, "%s; %s", errors.without_place(set), advice) --[[@as dnn.Dataset]]
end

---@param net dnn.Model
---@param set dnn.Dataset
local function set_input(net, set)
  local own, shape = net.input_shape, set.shape
  local takes_images = own and #own == 3 and #shape == 3
  if takes_images and own[1] ~= shape[1] then net:set_input_channels(shape[1]) end
  net.input_shape, net.preprocessing = shape, preprocessing.of(set)
  if not takes_images or own[2] == shape[2] and own[3] == shape[3] then return end
  local fits, problem = errors.try(outputs.are_probabilities, net) -- which tries the shapes
  if fits then return end
  local message = "the model is made for %dx%d, and does not take %dx%d; leave out %s: %s"
  local option, cause = errors.option "size", errors.without_place(problem)
  errors.raise(message, own[3], own[2], shape[3], shape[2], option, cause)
end

---@param net dnn.Module
---@param old dnn.Module
---@param new dnn.Module
local function swap_layer(net, old, new)
  for _, module in ipairs(net:modules()) do
    module:each_member(function(_, member, holder, key)
      if member == old then holder[key] = new end
    end)
  end
end

---@param net dnn.Model
---@return dnn.Module layer
---@return dnn.Module? holder of that layer and of the one that an earlier task has put after it
local function head_of(net)
  local path, by_path, layers, paths = outputs.head(net), {}, net:modules()
  for i, layer in ipairs(layers) do
    by_path[paths[i]] = layer
  end
  local holder = by_path[path:match "^(.*)%."]
  return by_path[path], holder and holder.is_task_head and holder or nil
end

---Readies a model for training on a set. It takes the set's input shape and preprocessing, gets a
---new head unless it has these very classes for this task, and loses a closing Softmax.
---@param net dnn.Module
---@param set dnn.Dataset the held-out one, as its images are what the net will be given
---@param given? { task: (dnn.Task|string)?, train: dnn.Dataset? } `train` gives the targets' scale
---@return string head the path of its last Linear or Conv2d
function adapt.run(net, set, given)
  local owner = "dnn.models.adapt"
  expect_classifier(owner, net)
  local settings = options.read(owner, given, { task = { "string|table" }, train = { "table" } })
  local names = type(set) == "table" and set.feed and (set.classes or set.target_names)
  if not names then
    errors.raise("%s needs a data set with classes, not %s", owner, errors.show(set))
  end
  ---@cast net dnn.Model
  ---@cast names string[]
  local task = choose_task.of_run(settings.task, nil, set, owner)
  set_input(net, set)
  net:train()
  local is_fitted = task.name == choose_task.name_of(net)
    and table.concat(net.classes or {}, "\0") == table.concat(names, "\0")
  if not is_fitted then
    local head, holder = head_of(net)
    if holder then swap_layer(net, holder, head) end
    net:replace_head(task.head and task.head(set) or #names)
  end
  outputs.remove_softmax(net)
  if not is_fitted and task.after_head then
    local head = head_of(net)
    local holder = nn.Sequential { head, task.after_head(settings.train or set) }
    holder.is_task_head = true
    swap_layer(net, head, holder)
  end
  net.classes = names
  choose_task.tell(net, task)
  return outputs.head(net)
end

return adapt
