-- Cross-validation: dividing a set into folds, and pooling their scores.
local core = require "dnnlua.core"
local duplicates = require "dnnlua.data.duplicates"
local errors = require "dnnlua.util.errors"
local host = require "dnnlua.tensor.host"
local numbers = require "dnnlua.util.numbers"
local options = require "dnnlua.util.options"
local random = require "dnnlua.ops.random"
local registry = require "dnnlua.task.registry"

local folds = {}

local SUSPECTS_LISTED, SUSPECTS_SHOWN = 24, 10

---Examples that stay together, such as one patient's.
---@class dnn.Unit
---@field places integer[] in the set
---@field counts table<number, integer> by label

---@param set dnn.Dataset
---@return dnn.Unit[] units
---@return table<number, integer> totals by label
local function units_of(set)
  local companions = set.source and duplicates.companions(set) or {}
  local indices = host.numbers(set.source and set:indices() or core.permutation(#set))
  local labels = set.targets == "label" and host.numbers(set:labels()) or {}
  local units, by_first, totals = {}, {}, {}
  for place, index in ipairs(indices) do
    local first, label = companions[index] or index, labels[place] or 1
    if not by_first[first] then
      by_first[first] = { places = {}, counts = {} }
      table.insert(units, by_first[first])
    end
    local unit = by_first[first]
    table.insert(unit.places, place)
    unit.counts[label], totals[label] = (unit.counts[label] or 0) + 1, (totals[label] or 0) + 1
  end
  return units, totals
end

---@param parts dnn.Unit[]
---@param unit dnn.Unit
---@param totals table<number, integer>
---@return dnn.Unit part that has the least of the unit's classes so far; of such, the smallest
local function emptiest_for(parts, unit, totals)
  local labels, best, least = options.sorted_keys(unit.counts), parts[1], math.huge
  for _, part in ipairs(parts) do
    local overlap = 0
    for _, label in ipairs(labels) do
      overlap = overlap + (part.counts[label] or 0) * unit.counts[label] / totals[label] ^ 2
    end
    if overlap < least or overlap == least and #part.places < #best.places then
      best, least = part, overlap
    end
  end
  return best
end

---Deals a set's examples into parts that have about as many of each class. A group is never
---divided, so the largest groups are dealt first.
---@param set dnn.Dataset
---@param count integer
---@param seed integer
---@return integer[][] parts the places in each; fewer than `count` if the set has fewer groups
function folds.deal(set, count, seed)
  local units, totals = units_of(set)
  local order, sizes, parts = host.numbers(core.permutation(#units, random.stream(seed)())), {}, {}
  for i, unit in ipairs(order) do
    sizes[i] = #units[unit].places
  end
  for i = 1, math.min(count, #units) do
    parts[i] = { places = {}, counts = {} }
  end
  for _, i in ipairs(numbers.ranking(sizes)) do
    local unit = units[order[i]]
    local part = emptiest_for(parts, unit, totals)
    table.move(unit.places, 1, #unit.places, #part.places + 1, part.places)
    for label, more in pairs(unit.counts) do
      part.counts[label] = (part.counts[label] or 0) + more
    end
  end
  for i, part in ipairs(parts) do
    table.sort(part.places)
    parts[i] = part.places
  end
  return parts
end

---@param parts integer[][]
---@param left_out integer
---@return integer[] places of all the other parts, in order
function folds.others(parts, left_out)
  local places = {}
  for i, part in ipairs(parts) do
    if i ~= left_out then table.move(part, 1, #part, #places + 1, places) end
  end
  table.sort(places)
  return places
end

---Divides a set for cross-validation. Each example is held out in one fold, with all of its group.
---The sets start with no augmentation.
---@param set dnn.Dataset
---@param count integer
---@param given? { seed: integer? }
---@return { train: dnn.Dataset, val: dnn.Dataset }[] folds
function folds.of(set, count, given)
  local owner = "dnn.task.folds"
  if type(set) ~= "table" or not set.subset then
    errors.raise("%s takes a data set, not %s", owner, errors.show(set))
  end
  count = options.check(owner, "the number of folds", count, "count")
  local seed = options.read(owner, given, { seed = { "integer", 0 } }).seed
  if count < 2 then errors.raise "cross-validation needs at least 2 folds" end
  local parts, list = folds.deal(set, count, seed), {}
  if #parts < count then
    local what = set.source.groups and "groups" or "examples"
    errors.raise("%d folds need as many %s, and the set has %d", count, what, #parts)
  end
  for i, part in ipairs(parts) do
    list[i] = { train = set:subset(folds.others(parts, i)), val = set:subset(part) }
  end
  return list
end

---The scores of all folds. It prints as a summary.
---@class dnn.PooledScore
---@field mean table<string, number> of each of the task's metrics, over the folds
---@field deviation table<string, number> their sample standard deviation
---@field per_image dnn.PerImage the folds' rows, with the fold as the second column
---@field suspects { name: string, text: string }[] the likeliest wrong targets, the likeliest first
local Pooled = {}

---@return string
function Pooled:__tostring()
  local lines = {}
  for _, name in ipairs(options.sorted_keys(self.mean)) do
    local line = "  %s %.4g, with a standard deviation of %.2g"
    table.insert(lines, line:format(name, self.mean[name], self.deviation[name]))
  end
  if self.suspects[1] then table.insert(lines, "the likeliest wrong labels:") end
  for i = 1, math.min(#self.suspects, SUSPECTS_SHOWN) do
    table.insert(lines, ("  %s %s"):format(self.suspects[i].name, self.suspects[i].text))
  end
  return "the mean over the folds:\n" .. table.concat(lines, "\n")
end

---@param scores dnn.Score[]
---@param name string
---@return number? mean unless a score lacks that figure
---@return number? deviation
local function spread_of(scores, name)
  local mean, squares = 0, 0
  for _, score in ipairs(scores) do
    if not score[name] then return nil end
    mean = mean + score[name] / #scores
  end
  for _, score in ipairs(scores) do
    squares = squares + (score[name] - mean) ^ 2
  end
  return mean, math.sqrt(squares / math.max(#scores - 1, 1))
end

---@param pooled dnn.PooledScore
---@param scores dnn.Score[]
local function join_images(pooled, scores)
  local rows, doubts, doubted = pooled.per_image, {}, {}
  for fold, score in ipairs(scores) do
    local own = assert(score.per_image)
    rows.header = { own.header[1], "fold", table.unpack(own.header, 2) }
    for _, row in ipairs(own) do
      table.insert(rows, table.move(row, 2, #row, 3, { row[1], fold }))
      if row.doubt then
        table.insert(doubts, row.doubt)
        table.insert(doubted, { name = tostring(row[1]), text = row.text })
      end
    end
  end
  for rank, i in ipairs(numbers.ranking(doubts)) do
    if rank <= SUSPECTS_LISTED then pooled.suspects[rank] = doubted[i] end
  end
end

---Pools the scores that `dnn.evaluate` has given the folds with `per_image = true`.
---@param task dnn.Task|string
---@param scores dnn.Score[]
---@return dnn.PooledScore
function folds.pool(task, scores)
  task = registry.get(task)
  local pooled = { mean = {}, deviation = {}, per_image = {}, suspects = {} }
  for i = 1, math.max(#options.check("dnn.task.pool", "the scores", scores, "table"), 1) do
    if type(scores[i]) ~= "table" or not scores[i].per_image then
      errors.raise("dnn.task.pool: score %d must come from dnn.evaluate with per_image = true", i)
    end
  end
  for name in pairs(task.metrics) do
    pooled.mean[name], pooled.deviation[name] = spread_of(scores, name)
  end
  join_images(pooled, scores)
  return setmetatable(pooled, Pooled)
end

return folds
