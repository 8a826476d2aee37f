-- A training job: Darknet's net, data and timetable as a plan for the training loop.
--
-- As in Darknet, each of N GPUs takes a whole batch, so a step counts as N iterations, at N times
-- the rate.
local Average = require "dnnlua.interop.darknet.average"
local Backups = require "dnnlua.interop.darknet.backups"
local Display = require "dnnlua.train.display"
local Health = require "dnnlua.train.health"
local JobFolder = require "dnnlua.train.job_folder"
local Loop = require "dnnlua.train.loop"
local Progress = require "dnnlua.interop.darknet.progress"
local adversarial = require "dnnlua.interop.darknet.adversarial"
local console = require "dnnlua.util.console"
local errors = require "dnnlua.util.errors"
local objective = require "dnnlua.interop.darknet.objective"
local optim = require "dnnlua.optim"
local ranks = require "dnnlua.device.ranks"
local rates = require "dnnlua.interop.darknet.rates"
local sizes = require "dnnlua.interop.darknet.sizes"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

---@class dnn.darknet.JobOptions
---@field show fun(line: dnn.darknet.Line)
---@field score? fun(valid: dnn.Dataset): dnn.Score
---@field show_score? fun(score: dnn.Score)
---@field metric? string the score's figure that chooses the best weights; the higher the better
---@field epochs? integer between two scores
---@field save_every integer iterations between two numbered backups

---@class dnn.darknet.Job
---@field net dnn.darknet.Net
---@field train dnn.Dataset
---@field batch integer the images in an iteration
---@field optimizer dnn.Optimizer
---@field package data dnn.darknet.Data
---@field package options dnn.darknet.JobOptions
---@field package settings dnn.darknet.Settings
---@field package loss dnn.Loss
---@field package backups? dnn.darknet.Backups on rank 0 alone
---@field package average? dnn.darknet.Average
---@field package valid? dnn.Dataset
---@field package next_score? integer
---@field package is_cut boolean some layers are frozen, so no gradient reaches the images
---@field package next_thaw number the iteration after which more layers learn
local Job = {}
Job.__index = Job

local LEAST_BETWEEN_SCORES, ENDLESS = 100, (1 << 31) - 1

-- The keys of [net] that the report lists.
-- stylua: ignore
local REPORTED = {
  "batch", "subdivisions", "width", "height", "learning_rate", "policy", "burn_in", "momentum", "decay",
}

---These two keys win back some of the statistics that small subdivisions lose. A job runs without.
---@param definition dnn.darknet.Definition
local function warn_of_subdivisions(definition)
  local settings = definition.settings
  if settings.dynamic_minibatch then
    local message = "%s: dynamic_minibatch is ignored, so small sizes get no larger batches"
    console.tell(message, settings.section:place "dynamic_minibatch")
  end
  for _, layer in ipairs(definition.layers) do
    if layer.keys.cbn and settings.subdivisions > 1 then
      local message =
        "%s: with cbn, each subdivision is normalised alone, as by Darknet's CPU build"
      return console.tell(message, layer.section:place "cbn")
    end
  end
end

---@param net dnn.darknet.Net
local function check_trainable(net)
  local settings = net.definition.settings
  local section, obstacle = settings.section, settings.section.obstacle or net.definition.obstacle
  if obstacle then errors.raise("%s", obstacle) end
  if settings.adversarial_lr ~= 0 and not net.definition.heads[1] then
    section:reject("adversarial_lr", "only a detector can have adversarial_lr; delete that line")
  end
  warn_of_subdivisions(net.definition)
  if settings.max_batches == 0 then
    if net.definition.heads[1] or settings.policy == "poly" then
      section:reject("max_batches", "training needs max_batches=, the number of iterations")
    end
    console.tell("%s: without max_batches=, training goes on until it is stopped", section:place())
    settings.max_batches = ENDLESS
  end
  if settings.subdivisions > settings.batch then
    local message = "%s: as in Darknet, each of the %d subdivisions of batch=%d has one image"
    console.tell(message, section:place "batch", settings.subdivisions, settings.batch)
    settings.batch = settings.subdivisions
  elseif settings.batch == 1 then
    console.tell("%s: batch=1 is meant for testing; 64 trains well", section:place "batch")
  end
end

---@param net dnn.darknet.Net
---@param batch integer
---@return dnn.Optimizer
local function new_optimizer(net, batch)
  local settings, done = net.definition.settings, net.seen // batch
  if done >= settings.max_batches then
    local message =
      "the weights have had %d iterations, and max_batches is %d; raise it, or pass -clear to count from 0"
    settings.section:reject("max_batches", message, done, settings.max_batches)
  end
  local rate, count = rates(settings), ranks.count
  local given = {
    lr = function(steps) return count * rate(count * steps) end,
    weight_decay = settings.decay,
    accumulate = settings.subdivisions,
  }
  local optimizer
  if settings.adam then
    -- Darknet's Adam decays every parameter, and its epsilon stands beside the sum over a batch.
    given.beta1, given.beta2, given.eps = settings.B1, settings.B2, settings.eps / batch
    optimizer = optim.Adam(net:set_multipliers { decay_mult = 1 }, given)
  else
    given.momentum = settings.momentum
    optimizer = optim.SGD(net, given)
  end
  optimizer:resume(done // count, {})
  return optimizer
end

---@param net dnn.darknet.Net whose `seen` says where to start
---@param data dnn.darknet.Data
---@param given dnn.darknet.JobOptions
---@return dnn.darknet.Job
function Job.new(net, data, given)
  check_trainable(net)
  local settings, heads = net.definition.settings, net.definition.heads
  local self = setmetatable({ net = net, data = data, options = given, settings = settings }, Job)
  self.loss = objective(net, function() return (self:done() + ranks.count) * self.batch end)
  self.batch = settings.batch // settings.subdivisions * settings.subdivisions
  self.optimizer = new_optimizer(net, self.batch)
  self.train, self.valid = data:train_set(net), given.score and data:valid_set(net)
  if heads[1] and heads[#heads].keys.random > 0 then
    local size_after = sizes(settings, heads[#heads].keys.random, self:iteration())
    self.train:multiscale {
      sizes = function(passes) return size_after(passes // settings.subdivisions * ranks.count) end,
    }
  end
  self:freeze_layers()
  return self
end

---@return integer done
---@package
function Job:iteration() return self.optimizer.iteration * ranks.count end

---@return dnn.Tensor iterations before the one that reads this
---@package
function Job:done()
  local device = self.net:parameters()[1].device
  return state.wrap(trace.feed(device, "f32", function() return self:iteration() end), device)
end

---`stopbackward=N` freezes a layer and all before it for the first N iterations; 1 means for good.
---@package
function Job:freeze_layers()
  local layers, thaw = self.net.definition.layers, 0.0
  self.next_thaw = math.huge
  for i = #layers, 1, -1 do
    local stop, module = layers[i].keys.stopbackward, self.net[layers[i].index]
    thaw = math.max(thaw, stop == 1 and math.huge or stop)
    if thaw > self:iteration() then
      module:freeze()
      self.next_thaw = math.min(self.next_thaw, thaw)
    else
      module:unfreeze()
    end
  end
  self.is_cut = thaw > self:iteration()
end

---@package
function Job:plan_score()
  local between = math.max(self.options.epochs * #self.train // self.batch, LEAST_BETWEEN_SCORES)
  self.next_score =
    math.min(math.max(self:iteration() + between, self.settings.burn_in), self.settings.max_batches)
end

---@return dnn.Score
---@package
function Job:test()
  local given = self.options
  local function score()
    return given.score(self.valid --[[@as dnn.Dataset]])
  end
  local found = score()
  given.show_score(found)
  assert(self.backups):keep_if_best(
    found[given.metric],
    function() return score()[given.metric] end
  )
  self:plan_score()
  return found
end

---Darknet has no epochs, and a set may be smaller than a batch.
---@return dnn.Loop
function Job:new_loop()
  local net, train, settings = self.net, self.train, self.settings
  local size, device = self.batch // settings.subdivisions * ranks.count, net:parameters()[1].device
  local function feed(_, done)
    local order = { size = size, shuffle = true, epoch = 1, start = done * size }
    order.wrap, order.drop_last, order.shard, order.device = true, true, true, device
    return train:feed(order)
  end
  local has_drop_block = false
  for _, layer in ipairs(net.definition.layers) do
    has_drop_block = has_drop_block or layer.keys.dropblock
  end
  local function loss(x, targets)
    if settings.adversarial_lr ~= 0 and not self.is_cut then
      x = adversarial.step(net, self.loss, x, self:done())
    end
    local outputs = { net(x, has_drop_block and self:done() / settings.max_batches or nil) }
    return self.loss(#outputs > 1 and outputs or outputs[1], targets)
  end
  local function is_saved(step)
    return Backups.has_passed(step, self.options.save_every)
      or Backups.has_passed(step, self.data.savelast)
  end
  return Loop.new {
    net = net,
    optimizer = self.optimizer,
    batch_size = size,
    steps = -(-settings.max_batches // ranks.count),
    epoch_steps = math.max(#train // (self.batch * ranks.count), 1),
    is_endless = true,
    seed = 0,
    feed = feed,
    prepare = function(raw) return train:prepare(raw) end,
    loss = loss,
    has_several_sizes = train.sizes ~= nil,
    compile = {},
    kept_losses = Progress.MOST_WAITING,
    test = function() return self:test() end,
    timetable = {
      log = Loop.every(Progress.MOST_WAITING),
      log_seconds = Progress.LONGEST_SILENCE,
      test = function() return self.next_score ~= nil and self:iteration() >= self.next_score end,
      save = is_saved,
    },
  }
end

---Darknet cuts a cfg's name at its first dot, which gives "lr0.1" and "lr0.01" the same files.
---@param loop dnn.Loop
---@return dnn.JobFolder
---@package
function Job:open_folder(loop)
  local name, given = self.net.definition.path:match "[^/]*$":gsub("%.[^.]*$", ""), self.options
  local stem, settings = self.data.backup .. "/" .. name, { net = name }
  for _, key in ipairs(REPORTED) do
    settings[key] = self.settings[key]
  end
  local folder = JobFolder.open(stem, loop, {
    option = "backup",
    tell = console.tell,
    has_snapshots = true,
    settings = settings,
    ranking = given.metric and { metric = given.metric, better = "higher" },
    test_set = self.valid,
  })
  self.backups = Backups.new {
    loop = loop,
    folder = folder,
    stem = stem,
    batch = self.batch,
    numbered_every = given.save_every,
    last_every = self.data.savelast,
    average = self.average,
  }
  return folder
end

function Job:run()
  local loop <close> = self:new_loop()
  local layers = self.net.definition.layers
  local health = Health.new(loop, layers[#layers].name == "softmax" and self.net.class_count or nil)
  local upkeep = {}
  function upkeep.log() self.data.warn_of_damage(self.train) end
  function upkeep.step()
    if self:iteration() >= self.next_thaw then self:freeze_layers() end
  end
  loop.listeners =
    { Progress.new(loop, self.options.show, self.batch, #self.train), health, upkeep }
  if self.settings.ema_alpha > 0 then
    self.average = Average.new(loop)
    table.insert(loop.listeners, self.average)
  end
  local folder <close> = ranks.rank == 0 and self:open_folder(loop) or nil
  loop.writer = self.backups
  local _ <close> = loop:seed_random()

  local text = "training in %s on %s: %d images a step"
  console.tell(text, loop.precision, Display.place(loop.device), loop.step_size)
  if folder and self.valid then self:plan_score() end
  if self.valid and not self.data.valid then
    loop:warn(
      "no_test_set",
      "the .data file has no valid=, so the scores are those of the training set"
    )
  end
  health:check_weights()
  local has_ended, problem = pcall(loop.train, loop)
  if not has_ended then
    local failure = errors.failure(problem)
    if failure.kind ~= "batch too large" then error(problem, 0) end
    errors.reword(problem, "%s; raise subdivisions (%s)", failure.shortage, failure.share)
  end
  if folder then
    assert(self.backups):save "final"
    folder:finish(true)
  end
  loop:obey_signals()
end

return Job
