-- Training a head on features that are computed once, where all else in a net is frozen.
--
-- The Solver still gets the whole net, so that its checkpoints are whole models. Its `forward` runs
-- that net on zeros and hands the head the stored features. Nothing then reads the layers before
-- the head, and the compiler drops them.
local autograd = require "dnnlua.tensor.autograd"
local choose = require "dnnlua.task.choose"
local compile = require "dnnlua.jit"
local core = require "dnnlua.core"
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local features = require "dnnlua.task.features"
local module = require "dnnlua.nn.module"
local options = require "dnnlua.util.options"
local outputs = require "dnnlua.task.classify.outputs"
local rearrange = require "dnnlua.ops.rearrange"
local shapes = require "dnnlua.graph.shape"
local tensors = require "dnnlua.data.source.tensors"

local NAME = "dnn.models.cache_features"
local MOST_BYTES = 2 << 30

---@param set dnn.Dataset
---@return integer? views 1, or 2 with the mirror image; nil if it has any other random step
local function count_views(set)
  local views = 1
  for _, step in ipairs(set.pipeline.steps) do
    local is_fixed = step.name == "center_crop"
      or step.name == "pad"
      or step.name == "letterbox"
      or step.name == "resize" and type(step.short_side) ~= "table"
    local is_mirror = step.name == "flip" and not step.vertical and step.probability == 0.5
    if not (is_fixed or is_mirror) then return nil end
    if is_mirror then views = 2 end
  end
  return not set.sizes and views or nil
end

---@param net dnn.Model
---@return boolean
local function trains_head_alone(net)
  local in_head = {}
  for _, parameter in ipairs(net:get(outputs.head(net)):parameters()) do
    in_head[parameter] = true
  end
  for _, parameter in ipairs(net:parameters()) do
    if parameter.requires_grad and not in_head[parameter] then return false end
  end
  for _, layer in ipairs(net:modules()) do
    if layer.running_mean and layer.training then return false end
  end
  return true
end

---@param net dnn.Model
---@return fun(stored: dnn.Tensor): dnn.Tensor
local function from_head_on(net)
  return function(stored)
    local blank = create.zeros(
      { #stored, table.unpack(net.input_shape) },
      { device = stored.device }
    )
    return features.run_with(net, blank, function(input) return stored:to(input.dtype) end)
  end
end

---A path that goes round the head would be given the zeros, and one image shows whether it has one.
---@param net dnn.Model
---@param set dnn.Dataset
---@return integer? numbers in one example's features, if the net's output depends on those alone
local function feature_count(net, set)
  local check = compile(function(image)
    local found, output = features.of(net, image)
    return found, (from_head_on(net)(found) - output):abs():max() / output:abs():max()
  end)
  local x = set:batches { size = 1, shuffle = false }()
  local found, gap = autograd.no_grad(function() return check(x) end)
  return gap:item() < 0.02 and found:numel() or nil
end

---@param net dnn.Model
---@param set dnn.Dataset
---@param views integer
---@param batch_size integer
---@return dnn.Dataset set like that one, whose batches hold the features of one of the views
local function cached(net, set, views, batch_size)
  local embed = compile(function(x) return (features.of(net, x):to "f32") end)
  local size, bytes, shape = math.min(batch_size, #set), {}, {}
  for x in set:batches { size = size, shuffle = false } do
    local full, each = x:pad(1, 0, size - #x), {}
    for view = 1, views do
      local seen = view == 1 and full or full:flip(4)
      each[view] = autograd.no_grad(function() return embed(seen) end):slice(1, 1, #x)
    end
    local batch = rearrange.stack(each, 2):to "cpu"
    bytes[#bytes + 1], shape = batch:tobytes(), { #set, table.unpack(batch.shape, 2) }
  end
  local inputs = core.from_bytes("f32", shape, table.concat(bytes))
  local stored = tensors(inputs, set:labels(), { classes = set.classes })
  if set.balanced_groups then stored:balance() end
  local copy = options.merge(set)
  function copy.feed(_, settings) return stored:feed(settings) end
  function copy.prepare(_, raw)
    local x, targets = stored:prepare(raw)
    if views == 1 then return x:select(2, 1), targets end
    local draws =
      create.rand(shapes.with(shapes.filled(x:dim() - 1, 1), 1, #x), { device = x.device })
    return draws:lt(0.5):where(x:select(2, 1), x:select(2, 2)), targets
  end
  return setmetatable(copy, getmetatable(set))
end

---Computes a frozen net's features once, for a Solver that trains its head. That needs sets whose
---only random step is `flip`.
---@param net dnn.Model
---@param train dnn.Dataset
---@param test dnn.Dataset
---@param given? { batch_size: integer? } 32 by default
---@return { forward: function, train: dnn.Dataset, test: dnn.Dataset }? options for the Solver
return function(net, train, test, given)
  local settings = options.read(NAME, given, { batch_size = { "count", 32 } })
  if not (module.is_module(net) and net.input_shape) then
    errors.raise("%s takes a model, not %s", NAME, errors.show(net))
  end
  for _, set in ipairs { train or false, test or false } do
    if type(set) ~= "table" or not set.pipeline then
      errors.raise("%s takes a training set and a test set, not %s", NAME, errors.show(set))
    end
  end
  local views = count_views(train)
  if not views or count_views(test) ~= 1 then return nil end
  if choose.of_net(net).build or not trains_head_alone(net) then return nil end
  local _ <close> = module.eval_mode(net)
  local count = feature_count(net, test)
  if not count or 4 * count * (views * #train + #test) > MOST_BYTES then return nil end
  return {
    forward = from_head_on(net),
    train = cached(net, train, views, settings.batch_size),
    test = cached(net, test, 1, settings.batch_size),
  }
end
