-- Choosing examples by their classes: stratified splits and balanced epochs.
local core = require "dnnlua.core"
local host = require "dnnlua.tensor.host"
local random = require "dnnlua.ops.random"

local sampling = {}

---@param list integer[]
---@return dnn.Tensor
function sampling.indices(list) return core.from_numbers("i32", { #list }, list) end

---@param list integer[]
---@param key integer
---@return integer[]
local function shuffled(list, key)
  local result = host.numbers(core.permutation(#list, key))
  for i, place in ipairs(result) do
    result[i] = list[place]
  end
  return result
end

---The members of each class that has any, in the order of the labels.
---@param members dnn.Tensor
---@param labels? dnn.Tensor theirs; without them, all are one class
---@return integer[][]
function sampling.groups(members, labels)
  local all = host.numbers(members)
  if not labels then return { all } end
  local by_label, found, groups = {}, {}, {}
  for i, label in ipairs(host.numbers(labels)) do
    if not by_label[label] then
      by_label[label], found[#found + 1] = {}, label
    end
    table.insert(by_label[label], all[i])
  end
  table.sort(found)
  for i, label in ipairs(found) do
    groups[i] = by_label[label]
  end
  return groups
end

---Holds out a share of each group, but never all of it. What rounding leaves over passes on to the
---next group, so that many small classes still give the share. A member counts with all that must
---go with it, and is kept if that many would overshoot the share.
---@param groups integer[][]
---@param share number
---@param seed integer
---@param repeats table<integer, integer> for each member that must go with another, that other
---@return integer[] kept, integer[] held_out
function sampling.split(groups, share, seed, repeats)
  local kept, held_out, seen, next_key = {}, {}, 0, random.stream(seed)
  local side_of, followers, held = {}, {}, 0
  for _, original in pairs(repeats) do
    followers[original] = (followers[original] or 0) + 1
  end
  for _, members in ipairs(groups) do
    local group, size = {}, 0
    for _, member in ipairs(members) do
      if not repeats[member] then
        group[#group + 1], size = member, size + 1 + (followers[member] or 0)
      end
    end
    seen = seen + size
    local goal, limit, left = math.floor(seen * share + 0.5), held + math.ceil(size * share), #group
    if group[1] then
      for _, member in ipairs(shuffled(group, next_key())) do
        local count = 1 + (followers[member] or 0)
        side_of[member] = kept
        if left > 1 and held < limit and held + count / 2 <= goal then
          side_of[member], held, left = held_out, held + count, left - 1
        end
        table.insert(side_of[member], member)
      end
    end
  end
  for member, original in pairs(repeats) do
    table.insert(side_of[original], member)
  end
  table.sort(kept)
  table.sort(held_out)
  return kept, held_out
end

---An epoch with equally many of each group. No member comes again before all of its group have.
---@param groups integer[][]
---@param count integer
---@param key integer
---@return dnn.Tensor
function sampling.balanced(groups, count, key)
  local picks, next_key = {}, random.stream(key)
  for turn, which in ipairs(host.numbers(core.permutation(#groups, next_key()))) do
    local goal = count * turn // #groups
    while #picks < goal do
      local round = shuffled(groups[which], next_key())
      table.move(round, 1, math.min(#round, goal - #picks), #picks + 1, picks)
    end
  end
  return sampling.indices(shuffled(picks, next_key()))
end

---Whether labels come class by class, in runs too long for chance.
---@param labels number[]
---@return boolean
function sampling.is_sorted(labels)
  local seen, classes, longest, run = {}, 0, 0, 0
  for i, label in ipairs(labels) do
    if label ~= labels[i - 1] then
      if seen[label] then return false end
      seen[label], classes, run = true, classes + 1, 0
    end
    run = run + 1
    longest = math.max(longest, run)
  end
  return classes > 1 and longest > 1 and #labels - classes >= 8
end

return sampling
