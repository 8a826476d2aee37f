-- dnn.models.adapt: gives a model the input and the head that a set and its task need.
local choose_task = require "dnnlua.task.choose"
local errors = require "dnnlua.util.errors"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local outputs = require "dnnlua.task.classify.outputs"
local preprocessing = require "dnnlua.data.transform.preprocessing"

---@param net dnn.Model
---@param set dnn.Dataset
local function set_input(net, set)
  local own, shape = net.input_shape, set.shape
  if own and #own == 3 and #shape == 3 and own[1] ~= shape[1] then
    net:set_input_channels(shape[1])
  end
  net.input_shape, net.preprocessing = shape, preprocessing.of(set)
end

---@param net dnn.Model
---@param own? dnn.Shape the input that it had before
local function expect_new_size(net, own)
  local shape = net.input_shape
  if not (own and #own == 3 and #shape == 3) then return end
  if own[2] == shape[2] and own[3] == shape[3] then return end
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

---Takes off the layers that an earlier task has put after the net's heads.
---@param net dnn.Model
local function bare_heads(net)
  for _, layer in ipairs(net:modules()) do
    if layer.is_task_head then swap_layer(net, layer, layer:modules()[2]) end
  end
end

---@param net dnn.Model
---@param task dnn.Task
---@param set dnn.Dataset
---@param train dnn.Dataset
---@return string|string[] head
local function fit_head(net, task, set, train)
  local names = assert(set.classes or set.target_names)
  if set.source.targets == "mask" then
    errors.raise("the set has masks; set %s to segment", errors.option "task")
  end
  local is_fitted = task.name == choose_task.name_of(net)
    and table.concat(net.classes or {}, "\0") == table.concat(names, "\0")
  if not is_fitted then
    bare_heads(net)
    net:replace_head(task.head and task.head(set) or #names)
  end
  outputs.remove_softmax(net)
  if not is_fitted and task.after_head then
    for _, path in ipairs(net.head_paths or { outputs.head(net) }) do
      local head = net:get(path)
      local holder = nn.Sequential { head, task.after_head(train) }
      holder.is_task_head = true
      swap_layer(net, head, holder)
    end
  end
  return net.head_paths or outputs.head(net)
end

---Readies a model for training on a set. It takes the set's input shape and preprocessing, gets a
---new head unless it has these very classes for this task, and loses a closing Softmax.
---@param net dnn.Module
---@param set dnn.Dataset the held-out one, as its images are what the net will be given
---@param given? { task: (dnn.Task|string)?, train: dnn.Dataset? } `train` gives the targets' scale
---@return string|string[] head the path of its new layers
---@return dnn.Model model the net itself, or one that holds it if the task adds more than a layer
return function(net, set, given)
  local owner = "dnn.models.adapt"
  if not nn.is_module(net) then
    errors.raise("%s takes a net first, not %s", owner, errors.show(net))
  end
  local settings = options.read(owner, given, { task = { "string|table" }, train = { "table" } })
  local names = type(set) == "table" and set.feed and (set.classes or set.target_names)
  if not names then
    errors.raise("%s needs a data set with classes, not %s", owner, errors.show(set))
  end
  ---@cast net dnn.Model
  ---@cast names string[]
  local task, own_shape = choose_task.of_run(settings.task, nil, set, owner), net.input_shape
  choose_task.expect_adaptable(net, task)
  set_input(net, set)
  net:train()
  local head
  if task.build then
    net, head = task.build(net, set, settings.train or set)
    net.input_shape, net.preprocessing = set.shape, preprocessing.of(set)
  else
    expect_new_size(net, own_shape)
    head = fit_head(net, task, set, settings.train or set)
  end
  net.classes = names
  choose_task.tell(net, task)
  return head, net
end
