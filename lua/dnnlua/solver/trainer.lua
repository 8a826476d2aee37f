-- The Solver's step, compiled so that it fits in memory. The compiler tries a smaller workspace and
-- recomputing by itself. If that is not enough, the batch is split into parts, whose gradients
-- add up.
local compile = require "dnnlua.compile"
local map_nested = require "dnnlua.compile.nested"
local objective = require "dnnlua.solver.objective"
local state = require "dnnlua.tensor.state"

---@class dnn.Trainer
---@field parts integer
---@field classes? integer once the net is known to be a classifier
---@field heavy dnn.Compiled the function that takes the memory
---@field package settings dnn.SolverOptions
---@field package total dnn.Tensor each batch's loss is added to it
---@field package shadows dnn.Shadows
---@field package train fun(raw: any)
local Trainer = {}
Trainer.__index = Trainer

---@param f function
---@return dnn.Compiled
---@package
function Trainer:compile(f) return compile(f, objective.compile_options(self.settings)) end

---@package
function Trainer:step()
  if self.settings.optimizer:step() then self.shadows:follow() end
end

---@param x dnn.Tensor|dnn.Tensor[]
---@param target dnn.Tensor
---@return dnn.Tensor
---@package
function Trainer:loss(x, target)
  local settings = self.settings
  local loss, output = objective.compute(settings, x, target)
  local classes = settings.train.classes
  if classes and (not settings.loss or objective.is_classification(settings, output, target)) then
    self.classes = #classes
  end
  return loss
end

---Nothing is returned, so that the device never has to be waited for.
---@package
function Trainer:compile_whole()
  local settings = self.settings
  self.heavy = self:compile(function(raw)
    local loss = self:loss(settings.train:prepare(raw))
    settings.optimizer:backward(loss)
    self:step()
    self.total:add_(loss:detach())
  end)
  self.train = function(raw) self.heavy(raw) end
end

---@param batch table as from table.pack
---@return dnn.Tensor[]
local function tensors_of(batch)
  local tensors = {}
  map_nested(
    batch,
    function(item) tensors[#tensors + 1] = state.is_tensor(item) and item or nil end
  )
  return tensors
end

---The prepared batch stays in one place, so that dead copies of it do not pile up.
---@param raw any
---@package
function Trainer:compile_parts(raw)
  local settings, size = self.settings, self.settings.batch_size
  local batch =
    table.pack(self:compile(function(given) return settings.train:prepare(given) end)(raw))
  local prepare = self:compile(function(given)
    local fresh = tensors_of(table.pack(settings.train:prepare(given)))
    for i, tensor in ipairs(tensors_of(batch)) do
      tensor:copy_(fresh[i])
    end
  end)
  local update = self:compile(function() self:step() end)
  self.heavy = self:compile(function(share, x, target)
    local loss = self:loss(x, target) * share
    settings.optimizer:backward(loss)
    self.total:add_(loss:detach())
  end)
  self.train = function(given)
    prepare(given)
    for part = 1, self.parts do
      local first, last = (part - 1) * size // self.parts + 1, part * size // self.parts
      local function cut(item) return state.is_tensor(item) and item:slice(1, first, last) or item end
      self.heavy((last - first + 1) / size, table.unpack(map_nested(batch, cut), 1, 2))
    end
    update()
  end
end

---How many parts might fit, if the last try failed for want of memory and more parts can help.
---@return integer?
---@package
function Trainer:more_parts()
  if self.settings.train.sizes then return nil end -- the prepared batch has room for one size
  local memory, size = self.heavy.memory, self.settings.batch_size
  local room = memory and memory.limit - (memory.needed - memory.arena)
  if not memory or memory.needed <= memory.limit or room <= 0 or self.parts == size then
    return nil
  end
  return math.min(math.max(math.ceil(self.parts * memory.arena / room), self.parts + 1), size)
end

---Trains on a run's first batch, in as few parts as fit.
---@param raw any
function Trainer:fit(raw)
  local ok, problem = pcall(self.train, raw)
  while not ok do
    self.parts = self:more_parts() or error(problem, 0)
    self.settings.optimizer:zero_grad()
    self.total:zero_()
    self:compile_parts(raw)
    ok, problem = pcall(self.train, raw)
  end
end

---@param raw any
function Trainer:run(raw) self.train(raw) end

---@param settings dnn.SolverOptions
---@param total dnn.Tensor
---@param shadows dnn.Shadows
---@return dnn.Trainer
function Trainer.new(settings, total, shadows)
  local self =
    setmetatable({ settings = settings, total = total, shadows = shadows, parts = 1 }, Trainer)
  local stream = settings.train --[[@as any]] -- a Caffe net brings its own data and loss
  self.classes = stream.scored_classes and stream:scored_classes()
  self:compile_whole()
  return self
end

return Trainer
