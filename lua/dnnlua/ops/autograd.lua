-- Reverse-mode differentiation. Backward only builds values, so it is the same at once and in a
-- trace, and its work is fused and pruned like any other.
local Value = require "dnnlua.compile.views"
local build = require "dnnlua.compile.build"
local errors = require "dnnlua.util.errors"
local grads = require "dnnlua.tensor.grads"
local scope = require "dnnlua.util.scope"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.compile.trace"

local autograd = {}

---@alias dnn.Backward fun(dy: dnn.Value): dnn.Value?, ... a gradient for each argument, or nil

---@class dnn.Node
---@field id integer
---@field shape dnn.Shape
---@field dtype dnn.Dtype
---@field parameter? dnn.TensorState set for a leaf; other nodes have the rest
---@field parents? table<integer, dnn.Node> by the position of the argument
---@field arguments? integer
---@field backward? dnn.Backward nil once it has been used

autograd.enabled = true

local last_id = 0

---@param own dnn.TensorState
---@param node table
---@return dnn.Node
local function attach(own, node)
  last_id = last_id + 1
  node.id, node.shape, node.dtype = last_id, own.shape, own.dtype
  own.node = node
  return node
end

---The node through which a gradient reaches a tensor, if one should.
---@param tensor dnn.Tensor
---@return dnn.Node?
function autograd.node(tensor)
  local own = state.of(tensor)
  if not autograd.enabled then return nil end
  -- What was computed before a trace began is a constant to it.
  if not own.is_parameter then
    return (not trace.active or own.traced_by == trace.active) and own.node or nil
  end
  if not trace.depend(function() return own.requires_grad end) then return nil end
  return own.node or attach(own, { parameter = own })
end

---Notes that `result` was computed from `arguments`.
---@param result dnn.Tensor
---@param arguments table as from table.pack
---@param backward dnn.Backward
---@return boolean needs_gradient
function autograd.record(result, arguments, backward)
  local parents = {}
  for i = 1, arguments.n do
    parents[i] = state.is_tensor(arguments[i]) and autograd.node(arguments[i]) or nil
  end
  if not next(parents) then return false end
  local own = state.of(result)
  attach(own, { parents = parents, arguments = arguments.n, backward = backward })
  own.traced_by = trace.active
  return true
end

---Calls `f` without recording anything for backward.
---@param f function
---@param ... any
---@return any ...
function autograd.no_grad(f, ...)
  local _ <close> = scope(autograd, "enabled", false)
  return f(...)
end

---@param root dnn.Node
---@return dnn.Node[] nodes each one before its parents
local function ancestry(root)
  local nodes, seen = { root }, { [root] = true }
  for _, node in ipairs(nodes) do
    if not node.parameter and not node.backward then
      errors.raise "backward has already run through this tensor; give it { keep_graph = true }"
    end
    for i = 1, node.arguments or 0 do
      local parent = node.parents[i]
      if parent and not seen[parent] then
        seen[parent], nodes[#nodes + 1] = true, parent
      end
    end
  end
  table.sort(nodes, function(a, b) return a.id > b.id end)
  return nodes
end

---@param node dnn.Node
---@param gradients table<dnn.Node, dnn.Value>
local function propagate(node, gradients)
  local shares = { node.backward(gradients[node]) }
  for i = 1, node.arguments do
    local parent, share = node.parents[i], shares[i]
    if parent and share then
      share = share:sum_to(parent.shape):cast(parent.dtype)
      gradients[parent] = gradients[parent] and gradients[parent] + share or share
    end
  end
end

---Adds to the parameters' gradients.
---@param device dnn.Device
---@param leaves dnn.Node[]
---@param gradients table<dnn.Node, dnn.Value>
local function deposit(device, leaves, gradients)
  local totals = {}
  for i, leaf in ipairs(leaves) do
    local before = grads.get(leaf.parameter)
    totals[i] = before and state.value(before) + gradients[leaf] or gradients[leaf]:copy()
  end
  if not trace.active then build.now(device, totals) end
  for i, leaf in ipairs(leaves) do
    grads.set(leaf.parameter, totals[i].buffer or state.wrap(totals[i], device))
  end
end

---@param tensor dnn.Tensor
---@param seed dnn.Operand the gradient with respect to `tensor`
---@param keep_graph? boolean
function autograd.backward(tensor, seed, keep_graph)
  local own, root = state.of(tensor), autograd.node(tensor)
  if not root then
    return errors.raise(
      "backward has nothing to do: this tensor depends on no parameter that is not frozen"
    )
  end
  local gradients, leaves = { [root] = Value.of(seed):copy(own.shape, own.dtype) }, {}
  gradients[root].device = own.device
  local nodes = ancestry(root)
  for _, node in ipairs(nodes) do
    if gradients[node] and node.parameter then
      leaves[#leaves + 1] = node
    elseif gradients[node] then
      propagate(node, gradients)
    end
  end
  deposit(own.device, leaves, gradients)
  for _, node in ipairs(keep_graph and {} or nodes) do
    node.backward = nil -- frees the activations that it held
  end
end

return autograd
