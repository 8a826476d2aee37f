-- Lets an eager op skip its lowering. The first call of each kind is logged, and later ones replay
-- that log on their own tensors. Calls are of one kind if their arguments differ only in what their
-- tensors hold, so a lowering must depend on nothing else.
local Replay = require "dnnlua.tensor.replay"
local Saved = require "dnnlua.tensor.saved"
local Template = require "dnnlua.graph.template"
local arity = require "dnnlua.util.arity"
local autograd = require "dnnlua.tensor.autograd"
local build = require "dnnlua.compile.build"
local bounded = require "dnnlua.util.bounded"
local core = require "dnnlua.core"
local public = require "dnnlua.ops.public"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

---@class dnn.Memo
---@field replay dnn.Replay which is given the tensors among the arguments
---@field result integer its place
---@field like dnn.TensorKind of the result
---@field stamp? integer if its result may serve as indices, and follows from its arguments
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

---Whether the call changes a parameter whose 16-bit copy must change too.
---@param memo dnn.Memo
---@param tensors dnn.Tensor[]
---@return boolean
local function writes_twice(memo, tensors)
  local written = memo.replay.written
  for i = 1, #written do
    if state_of(tensors[written[i]]).cell.half then return true end
  end
  return false
end

---@param memo dnn.Memo
---@param buffers dnn.Tensor[] it has the arguments, and gains the rest
---@return dnn.Tensor result
---@return dnn.Backward?
local function replay(memo, buffers)
  local given = memo.replay.given
  memo.replay:run(buffers)
  local result = buffers[memo.result]
  if memo.result > given then state.adopt(result, memo.like) end
  local stamp = memo.stamp
  if stamp then
    for i = 1, given do
      stamp = Replay.join_stamp(stamp, buffers[i])
    end
    state_of(result).cell.stamp = stamp
  end
  if not memo.gradient then return result end
  return result, Saved.new(memo.gradient, buffers) --[[@as dnn.Backward]]
end

---@param log dnn.EagerEvent[]
---@param tensors dnn.Tensor[] among the call's arguments
---@param result dnn.Tensor
---@param backward? dnn.Backward
---@return dnn.Memo|false memo false if the call used memory that a later one would not have
local function learn(log, tensors, result, backward)
  local own, steps, places = state_of(result), Replay.new(log, tensors)
  if not (steps and places[result]) then return false end
  local like = { device = own.device, dtype = own.dtype, shape = own.shape }
  local memo = { replay = steps, result = places[result], like = like }
  if own.dtype == "i32" and not steps.has_feeds and not steps.written[1] then
    memo.stamp = state.stamp(result) * 0x94d049bb133111eb -- It is far from those of other memos.
  end
  if not backward then return memo end
  local is_public = { [memo.result] = true }
  for place = 1, #tensors do
    is_public[place] = true
  end
  memo.gradient = Template.new(own, backward, places, is_public)
  return memo.gradient ~= nil and memo
end

---Wraps an op that gives a new tensor and its gradient, or that changes and returns an argument.
---@param op fun(...: any): dnn.Tensor, dnn.Backward?, ...
---@param is_composite? boolean it is made of public ops, which record their own gradients
---@return fun(...: any): dnn.Tensor, dnn.Backward?, ... the rest only if it was lowered
local function memoise(op, is_composite)
  local memos, is_seen = bounded(MOST_KINDS), bounded(MOST_KINDS)

  local function first_calls(key, needs_gradient, tensors, ...)
    if not is_seen[key] then
      is_seen[key] = true
      -- A log has every part lowered, which a kind of call that never comes again would not repay.
      if is_composite then return op(...) end
    end
    local log, result, backward = Replay.log(op, ...)
    memos[key] = learn(log, tensors, result, needs_gradient and backward or nil)
    if is_composite then return result end
    return result, backward
  end

  return function(...)
    if trace.active or trace.log or build.poisons then return op(...) end
    local digest, tensors = signature(...)
    local key, needs_gradient = identify(digest, tensors)
    if is_composite and (needs_gradient or public.watcher) then return op(...) end
    local memo = memos[key]
    if memo and not writes_twice(memo, tensors) then return replay(memo, tensors) end
    if key and memo == nil then return first_calls(key, needs_gradient, tensors, ...) end
    return op(...)
  end
end

---Wraps a function of public ops that gives one new tensor. It is replayed whole unless it needs a
---gradient.
---@param op fun(...: any): dnn.Tensor
---@return fun(...: any): dnn.Tensor
local function composite(op) return arity.declare(memoise(op, true), arity.of(op)) end

---@param ops table<string, function>
---@param names string of those to wrap with `composite`, with spaces between them
local function composites(ops, names)
  for name in names:gmatch "%S+" do
    ops[name] = composite(ops[name])
  end
end

return { op = memoise, composite = composite, composites = composites }
