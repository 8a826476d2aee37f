-- dnn.Solver: the training loop.
--
-- The step number alone says where a run is: the epoch, the place in the data, the random numbers
-- and the rate all follow from it. So a run that stops and goes on equals one that never stopped.
local Display = require "dnnlua.solver.display"
local Meter = require "dnnlua.solver.meter"
local Tester = require "dnnlua.solver.tester"
local Trainer = require "dnnlua.solver.trainer"
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local folder = require "dnnlua.solver.folder"
local precision = require "dnnlua.precision"
local random = require "dnnlua.ops.random"
local read_settings = require "dnnlua.solver.settings"
local scope = require "dnnlua.util.scope"

---@class dnn.TrainRecord Means over a stretch of training.
---@field step integer its last
---@field epoch integer
---@field loss number
---@field lr number of the last step
---@field images_per_second number
---@field data_wait number the part of the time that went on waiting for batches

---@class dnn.Result
---@field loss number on the test set; without one, the mean of the last epoch's training
---@field accuracy? number on the test set
---@field samples? integer in the test set
---@field steps integer
---@field seconds number

---@class dnn.Solver The fields are read only.
---@field net dnn.Module
---@field optimizer dnn.Optimizer
---@field device dnn.Device
---@field precision dnn.Precision
---@field step integer the updates done
---@field steps integer
---@field epoch integer the one that the last update was in
---@field epochs integer
---@field step_size integer the samples in an update
---@field tester? dnn.Tester internal
---@field package settings dnn.SolverOptions
---@field package epoch_steps integer
---@field package trainer dnn.Trainer
---@field package is_fitted? boolean
---@field package meter dnn.Meter
---@field package display dnn.Display
---@field package due { log: number, bar: number } by the clock
---@field package logged_step integer
---@field package tested_step? integer
---@field package score? dnn.Score
---@field package is_stopping boolean
local Solver = { __name = "dnn.Solver" }
Solver.__index = Solver

local LOG_SECONDS, BAR_SECONDS = 5, 0.25

-- A loss scale falls from its largest to 1 in 24 skipped updates, so more are no mere overflow.
local MOST_SKIPS = 30

-- Keeps a step's random numbers apart from others that are drawn from the same seed.
local STEP_STREAM = 0x73746570

---A set without a length is an endless stream that keeps its own place. Its run is one epoch.
---@return boolean
---@package
function Solver:is_streaming() return not (getmetatable(self.settings.train) or {}).__len end

---An epoch is a whole number of updates. What is left over differs each time, with the order.
---@package
function Solver:measure_run()
  local settings, done = self.settings, self.optimizer.iteration
  self.step_size = settings.batch_size * self.optimizer.accumulate
  self.epoch_steps = self:is_streaming() and settings.steps or #settings.train // self.step_size
  if self.epoch_steps == 0 then
    local message = "Solver: a step takes %d samples, but train has only %d; lower batch_size"
    errors.raise(message, self.step_size, #settings.train)
  end
  self.steps = settings.steps or settings.epochs * self.epoch_steps
  if done >= self.steps then
    local message = "Solver: the optimizer has already made %d updates, and this run ends at %d; "
      .. "make the run longer, or use a new optimizer"
    errors.raise(message, done, self.steps)
  end
  self.epochs = (self.steps - 1) // self.epoch_steps + 1
  self.step, self.logged_step, self.epoch = done, done, done // self.epoch_steps + 1
end

---@param given dnn.SolverOptions
---@return dnn.Solver
local function new(given)
  local settings = read_settings(given)
  local device = settings.optimizer:parameters()[1].device
  local self = setmetatable({
    settings = settings,
    net = settings.net,
    optimizer = settings.optimizer,
    device = device,
    precision = precision.choose(settings.precision, device),
    meter = Meter.new(device),
    tester = settings.test and Tester.new(settings, device),
  }, Solver)
  self:measure_run()
  self.display, self.trainer =
    Display.new(self, settings.quiet), Trainer.new(settings, self.meter.loss)
  return self
end

---@param event "log"|"epoch"|"test"
---@param record table
---@package
function Solver:announce(event, record)
  self.display[event](self.display, record)
  local callback = self.settings.callbacks[event]
  if callback then callback(self, record) end
  self.meter:restart_clock()
end

---@param loss number
---@package
function Solver:check_finite(loss)
  local status = self.optimizer:status()
  local never_finite = self.step == self.steps and status.steps == 0 and loss - loss ~= 0
  if status.skipped_in_a_row > MOST_SKIPS or never_finite then
    local message = "training has diverged: every gradient since step %d has been NaN or infinite; "
      .. "lower the rate, or look for such numbers in the data"
    errors.raise(message, self.step - status.skipped_in_a_row + 1)
  end
end

---Waits for the device.
---@param name dnn.WindowName
---@return dnn.TrainRecord
---@package
function Solver:record(name)
  local window = self.meter:read(name)
  self:check_finite(window.loss)
  return {
    step = self.step,
    epoch = self.epoch,
    loss = window.loss / window.batches,
    lr = self.optimizer:setting("lr", self.step - 1),
    images_per_second = window.batches * self.settings.batch_size / window.seconds,
    data_wait = window.waited / window.seconds,
  }
end

---@package
function Solver:log()
  if self.logged_step == self.step then return end
  self.logged_step = self.step
  self:announce("log", self:record "log")
  self.meter:empty "log"
  self.due.log = core.clock() + LOG_SECONDS
end

---@package
function Solver:test()
  if not self.tester or self.tested_step == self.step then return end
  self:log()
  self.tested_step, self.score = self.step, self.tester:run()
  self:announce("test", self.score)
end

---@package
function Solver:draw()
  self.display:draw(self:record "bar")
  self.meter:empty "bar"
  self.due.bar = core.clock() + BAR_SECONDS
end

---@package
function Solver:after_update()
  local settings, step, now = self.settings, self.step, core.clock()
  if settings.callbacks.step then settings.callbacks.step(self) end
  local every = settings.log_every
  if every and step % every == 0 or not every and now >= self.due.log then self:log() end
  if self.display.has_bar and now >= self.due.bar then self:draw() end
  if step % (settings.test_every or self.epoch_steps) == 0 then self:test() end
  if step % self.epoch_steps == 0 then self:announce("epoch", self:record "epoch") end
end

---@return boolean
---@package
function Solver:is_over() return self.is_stopping or self.step >= self.steps end

---@param done integer the batches to pass over
---@return function batches the rest of the current epoch's
---@package
function Solver:feed(done)
  return self.settings.train:feed {
    size = self.settings.batch_size,
    shuffle = true,
    seed = self.settings.seed,
    epoch = self.epoch,
    start = done * self.settings.batch_size,
    drop_last = true,
    device = self.device,
  }
end

---@param raw any
---@package
function Solver:train_batch(raw)
  if self.is_fitted then return self.trainer:run(raw) end
  self.trainer:fit(raw)
  self.is_fitted = true
  self.display:fitted(self.trainer.heavy.memory, self.trainer.parts)
end

---Trains from the current step to the end of its epoch, or of the run.
---@package
function Solver:train_epoch()
  local settings, parts = self.settings, self.optimizer.accumulate
  self.epoch = self.step // self.epoch_steps + 1
  local batch = self.step % self.epoch_steps * parts
  if batch == 0 then self.meter:empty "epoch" end
  local asked = core.clock()
  for raw in self:feed(batch) do
    batch = batch + 1
    self.meter:count_batch(core.clock() - asked)
    random.next_key = random.stream(STEP_STREAM, settings.seed, self.epoch, batch)
    self:train_batch(raw)
    if batch % parts == 0 then
      self.step = self.step + 1
      self:after_update()
      if self:is_over() or self.step % self.epoch_steps == 0 then return end
    end
    asked = core.clock()
  end
  errors.raise("the training set ended after %d batches, fewer than its length promises", batch)
end

---What would fail at the first test or at the end fails here, before any time is spent.
---@package
function Solver:begin()
  if self.settings.out then folder.prepare(self.settings.out, "out") end
  self.display:start()
  if self.tester then self.tester:fit() end
  self.optimizer.steps, self.is_stopping, self.due = self.steps, false, { log = 0, bar = 0 }
  self.meter:restart_clock()
end

---@param started number
---@return dnn.Result
---@package
function Solver:finish(started)
  self:log()
  self:test()
  local out, score = self.settings.out, self.score or { loss = self:record("epoch").loss }
  local weights = out and folder.save_weights(out, self.net)
  local result = {
    loss = score.loss,
    accuracy = score.accuracy,
    samples = score.samples,
    steps = self.step,
    seconds = core.clock() - started,
  }
  self.display:finish(result, weights)
  return result
end

---Trains to the last step, or until a callback calls `stop`. Calling it again goes on from there.
---@return dnn.Result
function Solver:run()
  local started = core.clock()
  local _ <close> = self.display
  local _ <close> = scope(random, "next_key", random.stream(STEP_STREAM, self.settings.seed))
  self:begin()
  while not self:is_over() do
    self:train_epoch()
  end
  return self:finish(started)
end

---Ends the run after the current step, with a last test. For callbacks.
function Solver:stop() self.is_stopping = true end

return new
