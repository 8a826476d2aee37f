-- An optimizer's rule as one update sees it: with the values of its options, and with the gradient
-- unscaled, clipped and decayed before the rule's own function gets it.
local autograd = require "dnnlua.tensor.autograd"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

---What a rule is run on. It may change the weight and the state.
---@class dnn.RuleInputs
---@field weight dnn.Tensor
---@field gradient dnn.Tensor still scaled
---@field state dnn.Tensor[]
---@field options dnn.Tensor[] those that are fed
---@field factor dnn.Tensor which unscales and clips the gradient
---@field step dnn.Tensor
---@field lr_mult dnn.Tensor|number
---@field decay_mult dnn.Tensor|number
---@field original? dnn.Tensor the weight as it was, where the next two are not known
---@field weight_squares? dnn.Tensor
---@field gradient_squares? dnn.Tensor

---@class dnn.Rule
---@field definition dnn.RuleDefinition
---@field fed string[] the options that are tensors, since they may change on every step
---@field constants table<string, any> the others
---@field decays_itself? boolean it reads `o.weight_decay`
---@field writes_weight? boolean it has done so for some shape
---@field traced table<string, { body: dnn.Body?, decays_itself: boolean? }> by shape
local Rule = {}
Rule.__index = Rule

---The norms before the update and its decay. The primitive has them, so they keep a rule pointwise.
---@type table<string, fun(inputs: dnn.RuleInputs): dnn.Tensor>
local NORMS = {}

function NORMS.weight_norm(inputs)
  return inputs.weight_squares and inputs.weight_squares:sqrt() or inputs.original:norm()
end

function NORMS.gradient_norm(inputs)
  local squares = inputs.gradient_squares
  return (squares and squares:sqrt() or inputs.gradient:norm()) * inputs.factor
end

---@param definition dnn.RuleDefinition
---@param fed string[]
---@param constants table<string, any>
---@return dnn.Rule
function Rule.new(definition, fed, constants)
  return setmetatable(
    { definition = definition, fed = fed, constants = constants, traced = {} },
    Rule
  )
end

---Applies the weight decay, to the gradient or in place to the weight.
---@param w dnn.Tensor
---@param g dnn.Tensor
---@param o table
---@param lr? dnn.Tensor
---@return dnn.Tensor g
function Rule.decay(w, g, o, lr)
  if o.decay_kind == "l2" then return g + o.weight_decay * w end
  if o.decay_kind == "l1" then return g + o.weight_decay * w:sign() end
  w:sub_((lr or o.lr) * o.weight_decay * w)
  return g
end

---@param inputs dnn.RuleInputs
---@return table<string, any> settings
---@package
function Rule:settings(inputs)
  local settings = options.merge(self.constants, { step = inputs.step })
  for i, name in ipairs(self.fed) do
    settings[name] = inputs.options[i]
  end
  settings.lr = settings.lr * inputs.lr_mult
  settings.weight_decay = settings.weight_decay * inputs.decay_mult
  return settings
end

---@param named table<string, any> the state, as the rule has left it
---@param shape dnn.Shape
---@return dnn.Tensor[]
---@package
function Rule:collect(named, shape)
  local list, name = {}, self.definition.name
  for i, key in ipairs(self.definition.state) do
    list[i], named[key] = named[key], nil
    if not state.is_tensor(list[i]) or not shapes.equal(list[i].shape, shape) then
      errors.raise("%s: state.%s must stay a tensor of the parameter's shape", name, key)
    end
  end
  if next(named) ~= nil then
    errors.raise("%s: state.%s is not kept; list it in the rule's state", name, (next(named)))
  end
  return list
end

---@param inputs dnn.RuleInputs
---@return dnn.Tensor weight
---@return dnn.Tensor[] state
function Rule:apply(inputs)
  local definition, settings, named = self.definition, self:settings(inputs), {}
  for i, key in ipairs(definition.state) do
    named[key] = inputs.state[i]
  end
  local o = setmetatable({}, {
    __index = function(_, key)
      if key == "weight_decay" then self.decays_itself = true end
      if NORMS[key] then settings[key] = settings[key] or NORMS[key](inputs) end
      if settings[key] ~= nil then return settings[key] end
      errors.raise(
        "%s has no option %s; list it in the rule's options",
        definition.name,
        errors.show(key)
      )
    end,
  })
  local w, g = inputs.weight, inputs.gradient * inputs.factor
  if not self.decays_itself then g = Rule.decay(w, g, settings) end
  local before = state.value(w)
  local result = autograd.no_grad(definition.update, w, g, named, o)
  self.writes_weight = self.writes_weight or state.value(w) ~= before
  if result ~= nil and state.value(w) == before then
    errors.raise(
      "%s returns a result, but must change w in place, as in w:sub_(o.lr * g)",
      definition.name
    )
  end
  return w, self:collect(named, w.shape)
end

---Like `apply`, but also learns whether the rule takes care of the weight decay.
---@param make_inputs fun(): dnn.RuleInputs
---@return dnn.Tensor weight
---@return dnn.Tensor[] state
function Rule:rehearse(make_inputs)
  self.decays_itself = false
  local weight, new_state = self:apply(make_inputs())
  if not self.decays_itself then return weight, new_state end
  return self:apply(make_inputs())
end

return Rule
