-- Trades time for memory, by choosing which values to drop and compute again.
--
-- A drop that lowers one peak may raise another, by having its neighbours restored early. So the
-- search visits all drops several times, and may take one back. Work is dear at first, and gets
-- cheaper with each round, so the drops that free the most for their work are made first.
local drops = require "dnnlua.compile.drops"
local options = require "dnnlua.util.options"
local plan = require "dnnlua.compile.plan"

-- The percent of memory that one percent of work has to save, in each round.
local PRICES = { 2, 1, 0.25 }
local PRICES_IN_NEED = { 2, 1, 0.25, 0.05, 0 }

-- The peak is smoothed to this norm of the bytes alive, so that lowering one of several counts.
local NORM = 16

---@class dnn.Recomputed
---@field kernels dnn.Kernel[]
---@field peak number the most bytes alive at once
---@field strain number the logarithm of the smoothed peak
---@field work number what the drops add, as a part of the original's work

---@class dnn.Recomputer
---@field best dnn.Recomputed the schedule with the drops made so far
---@field package original dnn.Kernel[]
---@field package original_work number
---@field package gauge fun(kernels: dnn.Kernel[]): integer[]
---@field package stored dnn.InMemory
---@field package possible dnn.Drop[]
---@field package chosen table<dnn.Value, dnn.Drop>
local Recomputer = {}
Recomputer.__index = Recomputer

---Each try walks the whole schedule, so this bounds a round's groups times the kernels.
Recomputer.MOST_EFFORT = 1500000

---@param kernels dnn.Kernel[]
---@param stored dnn.InMemory
---@return number
local function total_work(kernels, stored)
  local work = 1 -- It is divided by, and a program may be empty.
  for _, kernel in ipairs(kernels) do
    work = work + drops.work_of(kernel, stored)
  end
  return work
end

---@param kernels dnn.Kernel[]
---@return dnn.Recomputed
---@package
function Recomputer:assess(kernels)
  local peak, sum = 0, 0
  for _, alive in ipairs(self.gauge(kernels)) do
    peak, sum = math.max(peak, alive), sum + alive ^ NORM
  end
  local work = total_work(kernels, self.stored) / self.original_work - 1
  return { kernels = kernels, peak = peak, strain = math.log(sum) / NORM, work = work }
end

---Changes what becomes of some values, if the outcome is better.
---@param group dnn.Drop[]
---@param fate "kept"|"dropped"|"fleeting"
---@param is_better fun(outcome: dnn.Recomputed): boolean
---@return boolean changed
---@package
function Recomputer:try(group, fate, is_better)
  local chosen = options.merge(self.chosen)
  for _, drop in ipairs(group) do
    if fate == "fleeting" then drop = options.merge(drop, { is_fleeting = true }) end
    chosen[drop.value] = fate ~= "kept" and drop or nil
  end
  local outcome = self:assess(drops.schedule(self.original, chosen))
  if not is_better(outcome) then return false end
  self.best, self.chosen = outcome, chosen
  return true
end

---Drops the values of at least `bytes` that cost only one more write: those that an op calls cheap,
---and those that need no kernel of their own.
---@param bytes number
function Recomputer:drop_cheap(bytes)
  for _, drop in ipairs(self.possible) do
    local is_cheap = drop.value.is_cheap
    if drop.bytes >= bytes and (is_cheap or not drop.kernel.call) then
      self:try({ drop }, "dropped", function(outcome)
        local best = self.best
        return outcome.strain < best.strain
          and outcome.peak <= best.peak
          and (is_cheap or #outcome.kernels == #best.kernels)
      end)
    end
  end
end

---The drops that matter, each alone or, in a very long program, several to a group.
---@return dnn.Drop[][]
---@package
function Recomputer:groups()
  local large, groups = {}, {}
  for _, drop in ipairs(self.possible) do
    if drop.bytes > self.best.peak / 4096 then table.insert(large, drop) end
  end
  local size = #large * #self.original // Recomputer.MOST_EFFORT + 1
  for first = 1, #large, size do
    table.insert(groups, table.move(large, first, first + size - 1, 1, {}))
  end
  return groups
end

---Tries the fates next to a group's present one, in the order kept, dropped, fleeting.
---@param group dnn.Drop[]
---@param is_better fun(outcome: dnn.Recomputed): boolean
---@package
function Recomputer:reconsider(group, is_better)
  local present = self.chosen[group[1].value]
  if not present or present.is_fleeting then
    self:try(group, "dropped", is_better)
  elseif not self:try(group, "kept", is_better) then
    self:try(group, "fleeting", is_better)
  end
end

---@param prices number[]
---@param bytes number a peak that is low enough
---@param work number the most to add
---@package
function Recomputer:search(prices, bytes, work)
  local groups = self:groups()
  for _, price in ipairs(prices) do
    local function is_better(outcome)
      local saved, added = self.best.strain - outcome.strain, outcome.work - self.best.work
      return saved > price * added and outcome.work <= work
    end
    for _, group in ipairs(groups) do
      if self.best.peak <= bytes then return end
      self:reconsider(group, is_better)
    end
  end
end

---Makes the drops that are worth their work, as far as they add at most `work`.
---@param work number
function Recomputer:drop_worthwhile(work) self:search(PRICES, 0, work) end

---Drops values until the peak is at most `bytes`, whatever the work.
---@param bytes number
---@return boolean is_reached
function Recomputer:drop_until(bytes)
  self:search(PRICES_IN_NEED, bytes, math.huge)
  return self.best.peak <= bytes
end

---@param kernels dnn.Kernel[]
---@param outputs dnn.Value[]
---@param stored dnn.InMemory
---@return dnn.Recomputer
function Recomputer.new(kernels, outputs, stored)
  local self = setmetatable({
    original = kernels,
    original_work = total_work(kernels, stored),
    gauge = plan.gauge(outputs, stored),
    stored = stored,
    possible = drops.find(kernels, outputs, stored),
    chosen = {},
  }, Recomputer)
  self.best = self:assess(kernels)
  return self
end

return Recomputer
