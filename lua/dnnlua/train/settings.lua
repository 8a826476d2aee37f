-- A Solver's options, and the checks that need no tensor to be run.
local bundle = require "dnnlua.run.bundle"
local choose_task = require "dnnlua.task.choose"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local first_release = require "dnnlua.data.first_release"
local nn = require "dnnlua.nn"
local options = require "dnnlua.util.options"
local precision = require "dnnlua.device.precision"
local preprocessing = require "dnnlua.data.transform.preprocessing"

---Gives a mean over the batch, and then any terms that are to be logged.
---@alias dnn.Loss fun(output: any, target: dnn.Tensor): dnn.Tensor, dnn.Figures?

---@class dnn.Callbacks
---@field step? fun(solver: dnn.Solver) after each update, which the device may not have finished
---@field log? fun(solver: dnn.Solver, record: dnn.TrainRecord) the steps since the last log
---@field epoch? fun(solver: dnn.Solver, record: dnn.TrainRecord) the epoch that has just ended
---@field test? fun(solver: dnn.Solver, score: dnn.Score)
---@field warning? fun(solver: dnn.Solver, text: string, kind: dnn.WarningKind) in place of printing

---@class dnn.SolverOptions
---@field net dnn.Module
---@field train dnn.Dataset
---@field test? dnn.Dataset
---@field optimizer dnn.Optimizer
---@field batch_size integer
---@field test_batch_size? integer `batch_size` by default
---@field epochs? integer
---@field steps? integer updates, in place of `epochs`
---@field seed? integer of the data's order and of dropout
---@field precision? dnn.Precision
---@field memory_limit? number bytes on the device; by default all that is free
---@field recompute? boolean true: save memory even without need; false: never recompute
---@field task? dnn.Task|string by default the net's, or else the one that suits the targets
---@field loss? dnn.Loss the task's by default
---@field forward? fun(...: dnn.Tensor): any is run on each batch in place of the net
---@field step? fun(...: any): dnn.Tensor, dnn.Figures? trains on a batch, updates included
---@field test_step? fun(...: any): dnn.Tensor, dnn.Figures? scores a batch of the test set
---@field state? dnn.Bundle what else checkpoints hold: nets, optimizers, tensors and plain values
---@field metrics? table<string, dnn.Loss> further means to log in training and in tests
---@field metric? string the figure by which the best test is chosen; the task's by default
---@field better? "higher"|"lower" for a `metric` of your own
---@field patience? integer stop after so many tests without a better one
---@field test_every? integer steps; by default an epoch's
---@field log_every? integer steps; by default it goes by the clock
---@field average? number the decay of a running average of the weights, which is tested and kept
---@field keep? "last"|"best" which weights the run ends with
---@field out? string a folder for checkpoints, records and the result; a run in it is resumed
---@field restart? boolean move the run in `out` aside, and start afresh
---@field checkpoint_every? integer steps; by default an epoch's. Five minutes are the most.
---@field checkpoints? integer how many of the latest are kept
---@field recipe? table further settings that a run must share to be resumed
---@field sync_batch_norm? boolean take batch norm's statistics over the batches of all ranks
---@field deterministic? boolean on a GPU, give the same bits in every run
---@field compile? boolean false runs each step eagerly, in fp32
---@field callbacks? dnn.Callbacks
---@field quiet? boolean print no progress

local OPTIONS = {
  net = { "any", required = true },
  train = { "any", required = true },
  test = { "any" },
  optimizer = { "any", required = true },
  batch_size = { "count", required = true },
  test_batch_size = { "count" },
  epochs = { "count" },
  steps = { "count" },
  seed = { "integer", 0 },
  precision = { precision.NAMES },
  memory_limit = { "positive" },
  recompute = { "boolean" },
  task = { "string|table" },
  loss = { "function" },
  forward = { "function" },
  step = { "function" },
  test_step = { "function" },
  state = { "table" },
  metrics = { "table" },
  metric = { "string" },
  better = { { "higher", "lower" } },
  patience = { "count" },
  test_every = { "count" },
  log_every = { "count" },
  average = { "fraction" },
  keep = { { "last", "best" }, "last" },
  out = { "string" },
  restart = { "boolean", false },
  checkpoint_every = { "count" },
  checkpoints = { "count", 3 },
  recipe = { "table" },
  sync_batch_norm = { "boolean", false },
  deterministic = { "boolean", false },
  compile = { "boolean", true },
  callbacks = { "table" },
  quiet = { "boolean", false },
}

local CALLBACK = { "function" }
local CALLBACKS =
  { step = CALLBACK, log = CALLBACK, epoch = CALLBACK, test = CALLBACK, warning = CALLBACK }

---@param settings dnn.SolverOptions
local function check_kinds(settings)
  if not nn.is_module(settings.net) then
    errors.raise "Solver: net must be a module, such as nn.Sequential { ... }"
  elseif not settings.net.training then
    errors.raise "Solver: the net is in eval mode; call net:train(), then :eval() on any layers to keep so"
  elseif not bundle.is_optimizer(settings.optimizer) then
    errors.raise "Solver: optimizer must come from dnn.optim, such as dnn.optim.SGD(net, options)"
  end
  for _, name in ipairs { "train", "test" } do
    local set = settings[name]
    if set ~= nil and not (type(set) == "table" and set.feed) then
      errors.raise("Solver: %s must be a data set, such as dnn.data.open(path)", name)
    end
  end
end

---A test set that has not been normalised gets the levels that the net is trained on.
---@param train dnn.Dataset
---@param test dnn.Dataset
local function share_levels(train, test)
  local own, trained = test.normalization, train.normalization
  if not (own and trained and own.is_default) or trained.is_default then return end
  local is_alike = test.source.dtype == train.source.dtype and test.shape[1] == train.shape[1]
  if is_alike then test.normalization = trained end
end

---Fills in the task, and what its tests are ranked by.
---@param settings dnn.SolverOptions
local function settle_task(settings)
  local task = choose_task.of_run(settings.task, settings.net, settings.train, "Solver")
  for name, metric in pairs(settings.metrics or {}) do
    options.check("Solver", "a metric's name", name, "string")
    options.check("Solver", ('the metric "%s"'):format(name), metric, "function")
  end
  -- The task's loss takes the place of the one that a Caffe net came with.
  if not settings.loss and choose_task.hint_of(settings.net) then
    settings.net.task_of_loss = false
  end
  choose_task.tell(settings.net, task)
  settings.task, settings.metric = task, settings.metric or task.metric
  if settings.metric == task.metric then
    settings.better = settings.better or task.better
  elseif settings.metric == "loss" then
    settings.better = settings.better or "lower"
  elseif not settings.better then
    errors.raise(
      'Solver: "%s" is not the task\'s metric; rank by it with better = "higher" or "lower"',
      settings.metric
    )
  end
end

---@param given dnn.SolverOptions
---@return dnn.SolverOptions
return function(given)
  local settings = options.read("Solver", given, OPTIONS)
  check_kinds(settings)
  bundle.check("Solver", settings.state or {})
  if (settings.epochs == nil) == (settings.steps == nil) then
    errors.raise 'Solver needs exactly one of the options "epochs" and "steps"'
  elseif settings.test_every and not settings.test then
    errors.raise 'Solver got "test_every", but no "test" set'
  elseif settings.keep == "best" and not settings.test then
    errors.raise 'Solver: keep = "best" needs a "test" set to go by'
  elseif settings.test_step and not settings.test then
    errors.raise 'Solver got "test_step", but no "test" set'
  elseif settings.patience and not settings.test then
    errors.raise 'Solver: patience needs a "test" set to go by'
  elseif settings.out == "" then
    errors.raise 'Solver: out must name a folder, such as "runs/first"'
  end
  settings.out = settings.out and files.trim(settings.out)
  if settings.out and not settings.restart then
    first_release.match_run(settings.out, settings.train, settings.test)
  end
  local source = settings.train.source
  if source and source.empty_class and not settings.train.release then
    errors.raise("%s", source.empty_class)
  end
  if settings.test and settings.test.held_out_from then
    share_levels(settings.train, settings.test)
    settings.test = settings.test:held_out_from(settings.train)
  end
  preprocessing.hand_to(settings.net, settings.test or settings.train)
  if settings.test then
    choose_task.expect_targets(settings.train.target_names, settings.test, "the training set")
  end
  settle_task(settings)
  settings.callbacks = options.read("Solver's callbacks", settings.callbacks, CALLBACKS)
  return settings
end
