-- Caffe's policies for the rate, the momentum and the weight decay, as schedules.
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"

local rates = {}

---@class dnn.caffe.Start Where a run begins.
---@field iteration integer
---@field current_step integer how often a multistep policy has dropped before it

---How often the rate has dropped by an iteration. A multistep policy drops once at most in each.
---@param solver dnn.proto.Message
---@param start dnn.caffe.Start
---@param it integer
---@return integer
function rates.drops(solver, start, it)
  if solver.lr_policy == "step" then return math.max(it, 0) // solver.stepsize end
  local drops, earliest = start.current_step, math.max(start.iteration, solver.rampup_interval)
  while solver.stepvalue[drops + 1] and math.max(solver.stepvalue[drops + 1], earliest) <= it do
    drops, earliest = drops + 1, math.max(solver.stepvalue[drops + 1], earliest) + 1
  end
  return drops
end

---@type table<string, fun(s: dnn.proto.Message, it: integer, start: dnn.caffe.Start): number>
local POLICIES = {
  fixed = function(s) return s.base_lr end,
  step = function(s, it, start) return s.base_lr * s.gamma ^ rates.drops(s, start, it) end,
  exp = function(s, it) return s.base_lr * s.gamma ^ it end,
  inv = function(s, it) return s.base_lr * (1 + s.gamma * it) ^ -s.power end,
  poly = function(s, it) return (s.base_lr - s.min_lr) * (1 - it / s.max_iter) ^ s.power + s.min_lr end,
  sigmoid = function(s, it) return s.base_lr / (1 + math.exp(-s.gamma * (it - s.stepsize))) end,
}
POLICIES.multistep = POLICIES.step

---@param solver dnn.proto.Message
---@param start dnn.caffe.Start
---@return dnn.Schedule
function rates.lr(solver, start)
  -- A job without steps only tests or saves, and needs no rate.
  local policy = solver.max_iter == 0 and POLICIES.fixed
    or POLICIES[message.need(solver, "lr_policy")]
  local base = solver.base_lr
  if solver.max_iter > 0 and not message.given(solver, "base_lr") then
    log.warn("%s: without a base_lr, no weight will change", message.place(solver))
  end
  if solver.lr_policy == "step" and solver.stepsize <= 0 then
    message.reject(solver, "lr_policy", 'lr_policy "step" needs a stepsize')
  end
  local ramp, floor = solver.rampup_interval, solver.min_lr
  return function(it)
    if it >= ramp then return math.max(policy(solver, it, start), floor) end
    return math.max(solver.rampup_lr + (base - solver.rampup_lr) * (it / ramp) ^ 2, floor)
  end
end

---@param first number
---@param last number
---@param power number
---@param steps integer
---@return dnn.Schedule
local function rising(first, last, power, steps)
  return function(it) return first + (last - first) * (it / steps) ^ power end
end

---@param solver dnn.proto.Message
---@param lr dnn.Schedule
---@return number|dnn.Schedule
function rates.momentum(solver, lr)
  local policy, cap = solver.momentum_policy, message.given(solver, "max_momentum") or math.huge
  if policy == "fixed" then return solver.momentum end
  if policy == "opt" then
    return function(it) return math.min((1 - 0.5 * math.sqrt(lr(it))) ^ 2, cap) end
  end
  return rising(solver.momentum, solver.max_momentum, solver.momentum_power, solver.max_iter)
end

---@param solver dnn.proto.Message
---@return number|dnn.Schedule
function rates.weight_decay(solver)
  local first, last = solver.weight_decay, solver.max_weight_decay
  if solver.weight_decay_policy == "fixed" then return first end
  return rising(first, last, solver.weight_decay_power, solver.max_iter)
end

return rates
