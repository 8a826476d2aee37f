-- Lets an eager op skip its lowering. The first call of each kind is logged, and later ones replay
-- that log on their own tensors. Calls are of one kind if their arguments differ only in what their
-- tensors hold, so a lowering must depend on nothing else.
--
-- A call's buffers are listed by place: first the tensors among its arguments, and then the memory
-- that it takes.
local Template = require "dnnlua.graph.template"
local autograd = require "dnnlua.tensor.autograd"
local build = require "dnnlua.compile.build"
local core = require "dnnlua.core"
local scope = require "dnnlua.util.scope"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

---One of a program, a number to feed and an action.
---@class dnn.MemoStep
---@field prepared? dnn.EagerProgram
---@field places? integer[] of the program's buffers
---@field feed? dnn.Feed
---@field kept? dnn.Tensor the same for every call
---@field place? integer of what is fed or kept
---@field action? fun()

---@class dnn.Memo
---@field steps dnn.MemoStep[]
---@field given integer how many of the buffers are arguments
---@field written integer[] the places of the arguments that it changes
---@field result integer its place
---@field like dnn.TensorState the result's device, dtype and shape
---@field gradient? dnn.Template

-- Each new number is a new kind of call, so an op starts afresh after this many.
local MOST_KINDS = 512

local signature, state_of = core.signature, state.of

---Completes a call's signature with what only Lua knows of its tensors.
---@param key? integer
---@param tensors dnn.Tensor[]
---@return integer? key nil if the call must be lowered
---@return boolean? needs_gradient
local function identify(key, tensors)
  if not key then return nil end
  local is_followed = false
  for i = 1, #tensors do
    local own = state_of(tensors[i])
    if own.strides then key = signature(key, own.cell.buffer) end
    if own.requires_grad or own.node or own.is_cut then is_followed = true end
  end
  if is_followed and autograd.enabled then return ~key, true end
  return key, false
end

---@param memo dnn.Memo
---@param buffers dnn.Tensor[]
---@return dnn.Backward
local function bind_gradient(memo, buffers)
  local template, saved = memo.gradient, {}
  ---@cast template -?
  for i = 1, #template.reads do
    local place = template.reads[i]
    -- What users can change is saved as a value, which a write marks as superseded.
    local is_theirs = place <= memo.given or place == memo.result
    saved[place] = is_theirs and state.value(buffers[place]):root() or buffers[place]
  end
  return function(dy) return template:gradients(saved, dy) end
end

---Whether the call changes a parameter whose 16-bit copy must change too.
---@param memo dnn.Memo
---@param tensors dnn.Tensor[]
---@return boolean
local function writes_twice(memo, tensors)
  for i = 1, #memo.written do
    if state_of(tensors[memo.written[i]]).cell.half then return true end
  end
  return false
end

---@param memo dnn.Memo
---@param buffers dnn.Tensor[] it has the arguments, and gains the rest
---@return dnn.Tensor result
---@return dnn.Backward?
local function replay(memo, buffers)
  local steps, written, result = memo.steps, memo.written, memo.result
  for i = 1, #steps do
    local step = steps[i]
    if step.prepared then
      core.run_on(step.prepared.program, step.prepared.stand_ins, buffers, step.places)
    elseif step.action then
      step.action()
    else
      buffers[step.place] = step.kept or trace.fed_buffer(step.feed)
    end
  end
  for i = 1, #written do
    state.invalidate(state_of(buffers[written[i]]).cell)
  end
  if result > memo.given then state.adopt(buffers[result], memo.like) end
  return buffers[result], memo.gradient and bind_gradient(memo, buffers)
end

---@param log dnn.EagerEvent[]
---@param tensors dnn.Tensor[] among the call's arguments
---@param result dnn.Tensor
---@param backward? dnn.Backward
---@return dnn.Memo|false memo false if the call used memory that a later one would not have
local function learn(log, tensors, result, backward)
  local own, places, count = state_of(result), {}, #tensors
  local like = { device = own.device, dtype = own.dtype, shape = own.shape }
  local memo = { steps = {}, given = count, written = {}, like = like }
  for place = count, 1, -1 do
    places[tensors[place]], places[state_of(tensors[place]).cell.buffer] = place, place
  end
  local function add(buffer)
    count = count + 1
    places[buffer] = count
    return count
  end
  for _, event in ipairs(log) do
    if event.prepared then
      local own_places, given = {}, #event.buffers - #event.prepared.allocations
      for i, buffer in ipairs(event.buffers) do
        own_places[i] = i > given and add(buffer) or places[buffer]
        if not own_places[i] then return false end
      end
      table.insert(memo.steps, { prepared = event.prepared, places = own_places })
    elseif event.action then
      table.insert(memo.steps, event)
    elseif not event.written then
      local place = add(event.buffer or event.kept)
      table.insert(memo.steps, { feed = event.feed, kept = event.kept, place = place })
    elseif places[event.written] <= memo.given then
      table.insert(memo.written, places[event.written])
    end
  end
  memo.result = places[result]
  if not backward then return memo end
  memo.gradient = Template.new(own, backward, places)
  return memo.gradient ~= nil and memo
end

---Wraps an op that gives a new tensor and its gradient, or that changes and returns an argument.
---@param op fun(...: any): dnn.Tensor, dnn.Backward?, ...
---@return fun(...: any): dnn.Tensor, dnn.Backward?, ... the rest only if it was lowered
return function(op)
  local memos, kinds = {}, 0

  local function log_call(key, needs_gradient, tensors, ...)
    local log = {}
    local _ <close> = scope.set(trace, "log", log)
    local result, backward = op(...)
    if kinds == MOST_KINDS then
      memos, kinds = {}, 0
    end
    local memo = learn(log, tensors, result, needs_gradient and backward or nil)
    memos[key], kinds = memo, kinds + 1
    return result, backward
  end

  return function(...)
    if trace.active or trace.log or build.poisons then return op(...) end
    local digest, tensors = signature(...)
    local key, needs_gradient = identify(digest, tensors)
    local memo = memos[key]
    if memo and not writes_twice(memo, tensors) then return replay(memo, tensors) end
    if key and memo == nil then return log_call(key, needs_gradient, tensors, ...) end
    return op(...)
  end
end
