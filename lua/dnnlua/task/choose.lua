-- Which task a net or a data set is for.
local classify = require("dnnlua.task.classify").task
local detect = require "dnnlua.task.detect.task"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local folders = require "dnnlua.data.read.folders"
local mask_sets = require "dnnlua.data.read.mask_sets"
local multilabel = require "dnnlua.task.multilabel"
local reader_for = require "dnnlua.data.read"
local registry = require "dnnlua.task.registry"
local regress = require "dnnlua.task.regress"
local segment = require "dnnlua.task.segment.task"
local yolo = require "dnnlua.task.detect.yolo"

local choose = {}

-- The usual task for each kind of target but a single label.
local BY_TARGETS = { boxes = detect, labels = multilabel, mask = segment, numbers = regress }

---A net from another tool, or from the first release, names no task. Its layers then tell.
---@param net dnn.Module
---@return string
function choose.name_of(net)
  if type(net.task) == "string" then return net.task end
  return yolo.has_heads(net) and detect.name or classify.name
end

---The task that a net is for.
---@param net dnn.Module
---@return dnn.Task
function choose.of_net(net) return registry.get(choose.name_of(net)) end

---The task that a Caffe net's loss shows, unless the net names one. It binds only predictions,
---since a script may train such a net with any loss.
---@param net dnn.Module
---@return string?
function choose.hint_of(net)
  local hint = type(net.task) ~= "string" and net.task_of_loss
  return type(hint) == "string" and hint or nil
end

---The task that reads a net's predictions.
---@param net dnn.Module
---@return dnn.Task
function choose.of_predictions(net)
  local hint = choose.hint_of(net)
  return hint and registry.get(hint) or choose.of_net(net)
end

---The task that is asked for, or else the net's, or else the one that suits the set's targets.
---@param given? dnn.Task|string
---@param net? dnn.Module
---@param set dnn.Dataset
---@param owner string
---@return dnn.Task
function choose.of_run(given, net, set, owner)
  local named = given
  if not named and net and type(net.task) == "string" and net.task ~= classify.name then
    named = net.task
  end
  if not named then
    -- A classifier also takes plain tensors of probabilities, or of a label for each pixel.
    if set.targets == "numbers" and not set.target_names then return classify end
    if set.targets == "mask" and (set.source or {}).targets ~= "mask" then return classify end
    return BY_TARGETS[set.targets] or classify
  end
  local task = registry.get(named)
  registry.check_targets(task, set, owner)
  return task
end

---@param path string of a data set
---@param settings table how a list is read
---@return dnn.Task
function choose.of_data(path, settings)
  path = files.trim(path)
  local reader = reader_for(path)
  if reader == folders and mask_sets.is_meant(path) then return segment end
  local targets = reader.find_targets and reader.find_targets(path, settings) or reader.targets
  return BY_TARGETS[targets] or classify
end

---The options with which dnn.data.open gives a task its targets.
---@param task dnn.Task
---@return table
function choose.reading(task)
  local kind = task.targets[1]
  return { targets = kind ~= "label" and kind or nil }
end

---A net that a task has built around a backbone has no head that another task could replace.
---@param net dnn.Module
---@param task dnn.Task
function choose.expect_adaptable(net, task)
  local name = choose.name_of(net)
  for _, own in ipairs(registry.built_in()) do
    if own.name == name and own.build and own ~= task then
      errors.raise('the model is for the task "%s", and cannot be made to %s', name, task.name)
    end
  end
end

---Has a net name its task, unless it would be taken for that one anyway.
---@param net dnn.Module
---@param task dnn.Task
function choose.tell(net, task)
  local is_free = net.task == nil or type(net.task) == "string" -- a layer may have that name
  if is_free and choose.name_of(net) ~= task.name then net.task = task.name end
end

---Targets in columns are matched by name.
---@param names? string[] of the targets that are expected
---@param set dnn.Dataset
---@param owner string whose names they are
function choose.expect_targets(names, set, owner)
  if not (names and set.target_names) then return end
  local wanted, found = table.concat(names, ", "), table.concat(set.target_names, ", ")
  if wanted == found then return end
  local message = "%s has the targets %s, but the set has %s; open it with those as its classes"
  errors.raise(message, owner, wanted, found)
end

return choose
