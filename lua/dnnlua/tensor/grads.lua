-- A parameter's `grad`. In a trace it is a traced tensor, which goes straight to the optimizer.
-- Only one that is still there when the function returns is written to memory of its own.
local core = require "dnnlua.core"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.compile.trace"

local grads = {}

---@param own dnn.TensorState
---@return dnn.Tensor
local function buffer(own)
  own.grad_buffer = own.grad_buffer or core.empty(own.device, own.dtype, own.shape)
  return own.grad_buffer
end

---@param to dnn.Tensor
---@param from dnn.Tensor
local function copy(to, from)
  if to ~= from then state.update(to, function(old) return old:assign(state.value(from)) end) end
end

---@param active dnn.Trace
---@param own dnn.TensorState
---@param grad dnn.Tensor|false
local function note(active, own, grad)
  if active.notes[own] == nil then
    table.insert(active.finishers, function()
      local last = active.notes[own]
      if last then copy(buffer(own), last) end
      local kept = last and buffer(own) or nil
      trace.after(function() own.grad = kept end)
    end)
  end
  active.notes[own] = grad
end

---@param own dnn.TensorState
---@return dnn.Tensor?
function grads.get(own)
  local active = trace.active
  if not active then return own.grad end
  if active.notes[own] == nil then
    local exists = trace.depend(function() return own.grad ~= nil end)
    note(active, own, exists and buffer(own))
    if exists then table.insert(active.before, function() copy(buffer(own), own.grad) end) end
  end
  return active.notes[own] or nil
end

---@param own dnn.TensorState
---@param grad? dnn.Tensor
function grads.set(own, grad)
  if trace.active then
    note(trace.active, own, grad or false)
  else
    own.grad = grad
  end
end

return grads
