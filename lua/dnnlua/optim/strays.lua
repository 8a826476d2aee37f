-- Finds parameters that a net uses but does not own, such as those of a layer that only a closure
-- holds. No optimizer would train them, and no checkpoint would save them.
local errors = require "dnnlua.util.errors"
local state = require "dnnlua.tensor.state"

local strays = {}

---@type table<dnn.Optimizer, true>
local optimizers = setmetatable({}, { __mode = "k" })

---@param optimizer dnn.Optimizer
function strays.register(optimizer) optimizers[optimizer] = true end

---@param owner dnn.Module|dnn.Optimizer
---@param set? table<dnn.TensorState, true>
---@return table<dnn.TensorState, true> set with its parameters
local function add_parameters(owner, set)
  set = set or {}
  for _, parameter in ipairs(owner:parameters()) do
    set[state.of(parameter)] = true
  end
  return set
end

---The name of an upvalue that holds a parameter or its layer, in `f` or a function that it holds.
---@param f function
---@param own dnn.TensorState
---@param depth integer
---@return string?
local function find_upvalue(f, own, depth)
  for i = 1, math.huge do
    local name, item = debug.getupvalue(f, i)
    if not name then return nil end
    local is_layer = (getmetatable(item) or {}).__name == "dnn.Module"
    if is_layer and add_parameters(item)[own] or item == own.cell.buffer then return name end
    local inner = type(item) == "function" and depth > 0 and find_upvalue(item, own, depth - 1)
    if inner then return inner end
  end
end

---@param own dnn.TensorState
---@param site dnn.Site
local function refuse(own, site)
  local name
  for _, layer in ipairs(site.net:modules()) do
    name = name or find_upvalue(layer.forward, own, 1)
  end
  errors.raise(
    "the net uses %s, whose parameters are not among its own, so they would be neither trained nor "
      .. "saved; make it a field of a layer with nn.define, give it to an optimizer, or freeze it",
    name and '"' .. name .. '"' or "a layer or tensor"
  )
end

---A function for backward to call at each use of a parameter that it does not train.
---@param trained table<dnn.TensorState, true>
---@return fun(own: dnn.TensorState, site: dnn.Site)
function strays.checker(trained)
  local claimed, members, is_trained = nil, {}, {}
  return function(own, site)
    local net = site.net
    if not net then return end
    if not members[net] then
      members[net] = add_parameters(net)
      for member in pairs(members[net]) do
        is_trained[net] = is_trained[net] or trained[member]
      end
    end
    if members[net][own] or not is_trained[net] then return end
    if not claimed then
      claimed = {}
      for optimizer in pairs(optimizers) do
        add_parameters(optimizer, claimed)
      end
    end
    if not claimed[own] then refuse(own, site) end
  end
end

return strays
