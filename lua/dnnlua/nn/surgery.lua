-- The methods of a module that fit it to a new task. They know layers only by their kinds and
-- fields, so they serve the zoo, a user's nets and imported ones alike.
local adapted = require "dnnlua.nn.channels"
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

---@class dnn.Surgery
local surgery = {}

---@class dnn.Selection Without either, everything is selected.
---@field only? string|string[] paths or globs
---@field except? string|string[]

local SELECTION = { only = { "string|table" }, except = { "string|table" } }

---@param owner string
---@param net dnn.Module
---@param selection dnn.Selection
---@param list "parameters"|"tensors" the method that lists what may be selected
---@return table<dnn.Tensor, true>
local function select_tensors(owner, net, selection, list)
  for _, key in ipairs { "only", "except" } do
    for _, glob in ipairs(options.list(selection[key])) do
      if #net[list](net, options.check(owner, key, glob, "string")) == 0 then
        local nearest = errors.nearest(glob, select(2, net:modules()))
        errors.raise('%s: "%s" matches no parameter; did you mean "%s"?', owner, glob, nearest)
      end
    end
  end
  local selected = {}
  for _, tensor in ipairs(net[list](net, selection.only)) do
    selected[tensor] = true
  end
  for _, tensor in ipairs(net[list](net, selection.except or {})) do
    selected[tensor] = nil
  end
  return selected
end

---@param owner string
---@param net dnn.Module
---@param selection? dnn.Selection
---@param requires_grad boolean
---@return dnn.Module net
local function set_trainable(owner, net, selection, requires_grad)
  selection = options.read(owner, selection, SELECTION)
  for parameter in pairs(select_tensors(owner, net, selection, "parameters")) do
    parameter.requires_grad = requires_grad
  end
  return net
end

---Stops training some parameters. Compiled functions then leave out their part of backward.
---@param self dnn.Module
---@param selection? dnn.Selection
---@return dnn.Module self
function surgery.freeze(self, selection) return set_trainable("freeze", self, selection, false) end

---Undoes `freeze`.
---@param self dnn.Module
---@param selection? dnn.Selection
---@return dnn.Module self
function surgery.unfreeze(self, selection) return set_trainable("unfreeze", self, selection, true) end

---@param owner string
---@param net dnn.Module
---@param selection? dnn.Selection
---@param keeps boolean
---@return dnn.Module net
local function keep_statistics(owner, net, selection, keeps)
  local selected = select_tensors(owner, net, options.read(owner, selection, SELECTION), "tensors")
  for _, layer in ipairs(net:modules()) do
    if selected[layer.running_mean] then
      layer.keeps_statistics, layer.training = keeps, not keeps and net.training
      if layer.follow_mode then layer:follow_mode() end
    end
  end
  return net
end

---Makes batch norms use their running statistics and leave them alone, whatever the net's mode.
---@param self dnn.Module
---@param selection? dnn.Selection
---@return dnn.Module self
function surgery.freeze_batch_norm(self, selection)
  return keep_statistics("freeze_batch_norm", self, selection, true)
end

---Undoes `freeze_batch_norm`.
---@param self dnn.Module
---@param selection? dnn.Selection
---@return dnn.Module self
function surgery.unfreeze_batch_norm(self, selection)
  return keep_statistics("unfreeze_batch_norm", self, selection, false)
end

---Raises each nn.BatchNorm's momentum to at least this, so that its statistics follow new data
---sooner. The BatchNorm layers of a prototxt keep their own.
---@param self dnn.Module
---@param momentum number
---@return dnn.Module self
function surgery.hasten_batch_norm(self, momentum)
  options.check("hasten_batch_norm", "the momentum", momentum, "fraction")
  for _, layer in ipairs(self:modules()) do
    local own = layer.running_mean and layer.options
    if own and own.momentum then own.momentum = math.max(own.momentum, momentum) end
  end
  return self
end

local MULTIPLIERS = options.merge(SELECTION, { lr_mult = { "amount" }, decay_mult = { "amount" } })

---@class dnn.Multipliers: dnn.Selection
---@field lr_mult? number
---@field decay_mult? number

---Sets some parameters' factors on the optimizer's rate and weight decay.
---@param self dnn.Module
---@param given dnn.Multipliers
---@return dnn.Module self
function surgery.set_multipliers(self, given)
  local settings = options.read("set_multipliers", given, MULTIPLIERS)
  for parameter in pairs(select_tensors("set_multipliers", self, settings, "parameters")) do
    parameter.lr_mult = settings.lr_mult or parameter.lr_mult
    parameter.decay_mult = settings.decay_mult or parameter.decay_mult
  end
  return self
end

---Numbers a net's blocks: what its Sequentials hold. One without filters, such as a norm, counts
---as part of the block before it.
---@param net dnn.Module
---@return table<dnn.Tensor, integer> depths by parameter
---@return integer deepest
local function block_depths(net)
  local depths, depth, seen = {}, 0, { [net] = true }
  local function visit(_, member)
    if seen[member] then return end
    seen[member] = true
    local is_tensor = state.is_tensor(member)
    if not is_tensor and member.kind == "Sequential" then return member:each_member(visit) end
    local parameters, has_filters = is_tensor and { member } or member:parameters(), false
    for _, parameter in ipairs(parameters) do
      has_filters = has_filters or parameter:dim() > 1
    end
    depth = depth + (has_filters and not is_tensor and 1 or 0)
    for _, parameter in ipairs(parameters) do
      depths[parameter] = depths[parameter] or math.max(depth, 1)
    end
  end
  net:each_member(visit)
  return depths, math.max(depth, 1)
end

---Layer-wise decay of the rate: each block gets `factor` times the rate of the one after it.
---@param self dnn.Module
---@param factor number
---@return dnn.Module self
function surgery.decay_rates(self, factor)
  options.check("decay_rates", "the factor", factor, "fraction")
  local depths, deepest = block_depths(self)
  for _, parameter in ipairs(self:parameters()) do
    parameter.lr_mult = parameter.lr_mult * factor ^ (deepest - depths[parameter])
  end
  return self
end

---The first or last layer of some kinds, unless the caller has named one.
---@param owner string
---@param net dnn.Module
---@param path? string
---@param kinds string[]
---@param is_last boolean
---@return dnn.Module
local function find_layer(owner, net, path, kinds, is_last)
  local found, layers = nil, net:modules()
  if path then layers = { net:get(path) } end
  for _, layer in ipairs(layers) do
    local fits = not state.is_tensor(layer) and options.matches_glob(layer.kind, kinds)
    if fits and (is_last or not found) then found = layer end
  end
  local wanted = table.concat(kinds, " or ")
  if not found and path then errors.raise('%s: "%s" is no %s', owner, path, wanted) end
  return found or errors.raise("%s: the net has no %s", owner, wanted) --[[@as dnn.Module]]
end

local HEAD_KINDS = { "Linear", "Conv2d" }
local HEAD = { layer = { "string" }, lr_mult = { "amount", 1 } }

-- A new head's scores are about this part of its inputs' size, so that the first loss is near that
-- of guessing and the first gradients do not wreck the layers below.
local HEAD_GAIN = 0.1

---@param head dnn.Module
---@param classes integer
---@param device? dnn.Device
---@param lr_mult number
local function renew(head, classes, device, lr_mult)
  local function zeros(shape)
    local parameter = create.as_parameter(create.zeros(shape, { device = device }))
    parameter.lr_mult = lr_mult
    return parameter
  end
  local shape = shapes.with(head.weight and head.weight.shape or { 0, head.inputs }, 1, classes)
  local has_bias = head.bias or not head.weight
  head.weight = zeros(shape):normal_(0, HEAD_GAIN / math.sqrt(shapes.count(shape, 2)))
  head.bias, head.outputs = has_bias and zeros { classes } or nil, classes
end

---Gives the last Linear or Conv2d, or the one at the path `layer`, `classes` new outputs. A Caffe
---net then returns that head's scores alone, without a Softmax, as losses expect them.
---@param self dnn.Module
---@param classes integer
---@param given? { layer: string?, lr_mult: number? }
---@return dnn.Module self
function surgery.replace_head(self, classes, given)
  classes = options.check("replace_head", "the number of classes", classes, "count")
  local settings = options.read("replace_head", given, HEAD)
  if self.prepare_new_head then self:prepare_new_head(settings.layer) end
  local head = find_layer("replace_head", self, settings.layer, HEAD_KINDS, true)
  local device = (head.weight or self:parameters()[1] or {}).device
  local heads = { head }
  if self.head_paths and not settings.layer then -- a distilled DeiT has two heads
    for i, path in ipairs(self.head_paths) do
      heads[i] = find_layer("replace_head", self, path, HEAD_KINDS, true)
    end
  end
  for _, each in ipairs(heads) do
    renew(each, classes, device, settings.lr_mult)
  end
  self.class_count, self.classes = classes, nil
  if type(self.task_of_loss) == "string" then self.task_of_loss = false end
  if self.follow_new_head then self:follow_new_head(head) end
  return self
end

---Makes the first Conv2d, or the one at the path `layer`, take `channels` channels. Its filters are
---summed for one channel, and otherwise repeated and scaled, as timm does it.
---@param self dnn.Module
---@param channels integer
---@param given? { layer: string? }
---@return dnn.Module self
function surgery.set_input_channels(self, channels, given)
  local owner = "set_input_channels"
  channels = options.check(owner, "the number of channels", channels, "count")
  local path = options.read(owner, given, { layer = { "string" } }).layer
  local stem = find_layer(owner, self, path, { "Conv2d" }, false)
  local old = stem.weight
  if stem.inputs == channels then return self end
  if old:size(2) ~= stem.inputs then
    errors.raise("%s cannot change a convolution in groups", owner)
  end
  local new = create.parameter(adapted.filters(old:detach(), channels))
  new.requires_grad, new.lr_mult, new.decay_mult = old.requires_grad, old.lr_mult, old.decay_mult
  stem.weight, stem.inputs = new, channels
  self.input_shape = self.input_shape and shapes.with(self.input_shape, 1, channels)
  self.preprocessing = adapted.preprocessing(self.preprocessing, channels)
  return self
end

return surgery
