-- Lets an eager backward pass skip building its graph. Passes are of one kind if their nodes were
-- made by the same kinds of call and are linked alike. The first of each kind is logged, and later
-- ones replay it on the memory that their own nodes have saved.
local Replay = require "dnnlua.tensor.replay"
local Saved = require "dnnlua.tensor.saved"
local bounded = require "dnnlua.util.bounded"
local core = require "dnnlua.core"
local state = require "dnnlua.tensor.state"

---What a pass has done. Nodes are given by their positions in its list.
---@class dnn.BackwardResult
---@field reached integer[] the nodes that passed a gradient on
---@field leaves integer[] those of the parameters that get one
---@field totals dnn.Tensor[] the new `grad` of each leaf
---@field scalers dnn.Scaler[] the scale that each of those carries, if any

---@class dnn.BackwardMemo
---@field replay dnn.Replay
---@field result dnn.BackwardResult with the places of its totals in place of those

local MOST_KINDS = 256

---@type table<integer, dnn.BackwardMemo|false>
local memos = bounded(MOST_KINDS)

---Lists what a pass's program depends on, and the memory that it may read.
---@param nodes dnn.Node[]
---@param only? table<dnn.TensorState, true>
---@return any[]? facts nil if the pass has to be built
---@return dnn.Tensor[]? buffers
local function describe(nodes, only)
  local facts, count, buffers, positions, places = {}, 0, {}, {}, {}
  local function note(fact)
    count = count + 1
    facts[count] = fact
  end
  local function note_buffer(tensor, memory)
    if not places[memory] then
      buffers[#buffers + 1], places[memory] = tensor, #buffers + 1
    end
    note(places[memory])
  end
  for i = 1, #nodes do
    positions[nodes[i]] = i
  end
  for _, node in ipairs(nodes) do
    local parameter = node.parameter
    if getmetatable(node.backward) == Saved then
      local saved = node.backward --[[@as dnn.Saved]]
      local template = saved.template
      note(template.id)
      for i, place in ipairs(template.reads) do
        local tensor, is_public = saved[i], template.is_public[place]
        if is_public and state.is_written_since(tensor, saved.time) then return nil end
        note_buffer(tensor, is_public and state.of(tensor).cell.buffer or tensor)
      end
    elseif node.backward then
      if not (node.call and node.call.key) then return nil end
      note(node.call.key)
    elseif parameter and (not only or only[parameter]) then
      if parameter.grad_scaler then return nil end
      note(parameter.grad ~= nil)
      if parameter.grad then note_buffer(parameter.grad, parameter.grad) end
    else
      note "unwanted"
    end
    for i = 1, node.arguments or 0 do
      note(positions[node.parents[i]] or 0)
    end
  end
  return facts, buffers
end

---@param buffers dnn.Tensor[]
---@param differentiate fun(): dnn.BackwardResult
---@return dnn.BackwardResult
---@return dnn.BackwardMemo|false
local function learn(buffers, differentiate)
  local log, result = Replay.log(differentiate)
  local replay, places = Replay.new(log, buffers)
  local kept = { reached = result.reached, leaves = result.leaves, totals = {}, scalers = {} }
  for i, total in ipairs(result.totals) do
    kept.totals[i] = places[total]
  end
  return result, replay ~= nil and { replay = replay, result = kept }
end

---Does what `differentiate` would, which must change nothing but the memory that it takes.
---@param nodes dnn.Node[] as `autograd.ancestry` lists them; the first is not a leaf
---@param seed number
---@param only? table<dnn.TensorState, true>
---@param differentiate fun(): dnn.BackwardResult
---@return dnn.BackwardResult
return function(nodes, seed, only, differentiate)
  local facts, buffers = describe(nodes, only)
  local key = facts and core.signature(seed, facts)
  local memo = memos[key]
  if not key or memo == false then return differentiate() end
  ---@cast buffers -?
  if not memo then
    local result, learnt = learn(buffers, differentiate)
    memos[key] = learnt
    return result
  end
  memo.replay:run(buffers)
  local known, totals = memo.result, {}
  for i, place in ipairs(known.totals) do
    totals[i] = buffers[place]
  end
  return { reached = known.reached, leaves = known.leaves, totals = totals, scalers = known.scalers }
end
