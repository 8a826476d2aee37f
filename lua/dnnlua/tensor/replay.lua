-- Repeats eager work on other tensors, from a log of what it did. That skips the lowering and the
-- passes, which take far longer than a small op runs.
--
-- A replay's buffers are listed by place: first those that it is given, and then the rest.
local bounded = require "dnnlua.util.bounded"
local core = require "dnnlua.core"
local scope = require "dnnlua.util.scope"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

---One of a program, numbers to feed, memory to keep using and an action.
---@class dnn.ReplayStep
---@field prepared? dnn.EagerProgram
---@field places? integer[] of the program's buffers
---@field verify? fun(buffer: dnn.Tensor) checks the program's result
---@field sources? integer[] the places of the given buffers that alone decide that result
---@field passed? table<integer, true> the stamps of sources that it need not check again
---@field feeds? dnn.FeedGroup
---@field kept? dnn.Tensor the same for every run
---@field place? integer of what is verified, fed or kept
---@field action? fun()

---@class dnn.Replay
---@field given integer how many of the buffers it is given
---@field written integer[] the places of those, and of the kept ones, that it changes
---@field has_feeds boolean
---@field package steps dnn.ReplayStep[]
local Replay = {}
Replay.__index = Replay

local MOST_PASSED = 256

local run_on, state_of, stamp_of = core.run_on, state.of, state.stamp

---Calls `f`, and logs the eager work that it does.
---@param f function
---@param ... any
---@return dnn.EagerEvent[] log
---@return any ... what `f` returned
function Replay.log(f, ...)
  local log = {}
  local _ <close> = scope.set(trace, "log", log)
  return log, f(...)
end

---The given buffers from which the last of some steps computes its results.
---@param steps dnn.ReplayStep[]
---@param given integer
---@return integer[]? places nil if anything else takes part
local function find_sources(steps, given)
  local is_needed, sources = {}, {}
  for i = #steps, 1, -1 do
    local places, is_used = steps[i].places or { steps[i].place }, i == #steps
    for _, place in ipairs(places) do
      if place > given and is_needed[place] then is_used = true end
    end
    if is_used and not steps[i].prepared then return nil end
    for _, place in ipairs(is_used and places or {}) do
      if place <= given and not is_needed[place] then table.insert(sources, place) end
      is_needed[place] = true
    end
  end
  return sources
end

---@param log dnn.EagerEvent[]
---@param tensors dnn.Tensor[] that each run will be given anew
---@param keeps_others? boolean any other memory that the work used is the same in each run
---@return dnn.Replay? replay nil if the work used memory that a run would not have
---@return table<dnn.Tensor, integer> places of the buffers in the log
function Replay.new(log, tensors, keeps_others)
  local steps, places, count, outlives = {}, {}, #tensors, {}
  local self = { steps = steps, given = count, written = {}, has_feeds = false }
  for place = count, 1, -1 do
    places[tensors[place]], places[state_of(tensors[place]).cell.buffer] = place, place
    outlives[place] = true
  end
  local function add(buffer)
    count = count + 1
    places[buffer] = count
    return count
  end
  local function find(buffer)
    if not places[buffer] and keeps_others then
      table.insert(steps, { kept = buffer, place = add(buffer) })
      outlives[count] = true
    end
    return places[buffer]
  end
  for _, event in ipairs(log) do
    if event.prepared then
      local own_places, existing = {}, #event.buffers - #event.prepared.allocations
      for i, buffer in ipairs(event.buffers) do
        own_places[i] = i > existing and add(buffer) or find(buffer)
        if not own_places[i] then return nil, places end
      end
      table.insert(steps, { prepared = event.prepared, places = own_places })
    elseif event.verify then
      local step = steps[#steps]
      step.verify, step.place = event.verify, places[event.buffer]
      if not self.written[1] then step.sources = find_sources(steps, self.given) end
      step.passed = bounded(MOST_PASSED)
    elseif event.feeds then
      table.insert(steps, { feeds = event.feeds, place = add(event.buffer) })
      self.has_feeds = true
    elseif event.action then
      table.insert(steps, event)
    elseif outlives[places[event.written]] then
      table.insert(self.written, places[event.written])
    end
  end
  return setmetatable(self, Replay), places
end

---Joins a stamp to the digest of others.
---@param digest integer
---@param tensor dnn.Tensor
---@return integer
function Replay.join_stamp(digest, tensor)
  digest = (digest ~ digest >> 31) * 0x9e3779b97f4a7c15 + stamp_of(tensor)
  return (digest ~ digest >> 29) * 0xbf58476d1ce4e5b9
end

---A check waits for the device, so it is not made twice for the same numbers.
---@param step dnn.ReplayStep
---@param buffers dnn.Tensor[]
local function check(step, buffers)
  local sources, stamps = step.sources, 0
  if sources then
    for i = 1, #sources do
      stamps = Replay.join_stamp(stamps, buffers[sources[i]])
    end
    if step.passed[stamps] then return end
  end
  run_on(step.prepared.program, step.prepared.stand_ins, buffers, step.places)
  step.verify(buffers[step.place])
  if not sources then return end
  step.passed[stamps] = true
end

---@param buffers dnn.Tensor[] it has the given ones, and gains the rest
function Replay:run(buffers)
  local steps, written = self.steps, self.written
  for i = 1, #steps do
    local step = steps[i]
    if step.verify then
      check(step, buffers)
    elseif step.prepared then
      run_on(step.prepared.program, step.prepared.stand_ins, buffers, step.places)
    elseif step.action then
      step.action()
    else
      buffers[step.place] = step.kept or trace.fed_buffer(step.feeds)
    end
  end
  for i = 1, #written do
    state.invalidate(state_of(buffers[written[i]]).cell)
  end
end

return Replay
