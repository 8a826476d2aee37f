-- Makes a backbone of any net: a module that gives its features at each resolution. They are found
-- by watching one run without data, so no family of nets needs a table of its stages.
local errors = require "dnnlua.util.errors"
local nn = require "dnnlua.nn"
local outputs = require "dnnlua.task.classify.outputs"
local record = require "dnnlua.model.record"
local state = require "dnnlua.tensor.state"

---A layer whose result is taken. At level n, the input has been halved n times.
---@class dnn.Tap
---@field path string
---@field level integer
---@field channels integer

---@class dnn.LayerRun
---@field layer dnn.Module
---@field path string
---@field shape dnn.Shape of its result
---@field level? integer if that is a map
---@field input_level? integer
---@field is_repeated? boolean the layer runs more than once, so its path names no one result

local DEEPEST = 5
local MOST_PREFIX_TOKENS = 16

-- Convolutions without padding shrink a map by a little. VGG's classifier takes more than this.
local MOST_SHRINKING = 4

---Counts from the next larger map, since the roundings of several halvings add up.
---@param tensor? dnn.Tensor
---@param levels table<integer, integer> of the heights so far, the input's among them
---@return integer?
local function level_of(tensor, levels)
  local shape = state.is_tensor(tensor) and assert(tensor).shape or {}
  if #shape ~= 4 or shape[3] * shape[4] == 1 then return nil end
  local height, larger = shape[3], math.huge
  for known in pairs(levels) do
    if known >= height then larger = math.min(larger, known) end
  end
  if not levels[larger] then return 0 end
  levels[height] = levels[larger] + math.floor(math.log(larger / height, 2) + 0.5)
  return levels[height]
end

---The classifier may not take the new size, which does no harm, as it is not needed.
---@param net dnn.Model
---@param shape dnn.Shape of one input
---@return dnn.LayerRun[] runs in the order in which they end, up to the classifier
---@return string? problem that stopped the net
local function watch_run(net, shape)
  local layers, paths = net:modules()
  local path_of, first_run, runs, levels = {}, {}, {}, { [shape[2]] = 0 }
  for i, layer in ipairs(layers) do
    path_of[layer] = paths[i]
  end
  local head = net.class_count and outputs.head(net)
  local calls, problem = record.calls(net, { { 2, table.unpack(shape) } }, false, function() end)
  for _, call in ipairs(calls) do
    local result, path = call.results[1], path_of[call.module]
    if path == head or path == "" then break end
    local run =
      { layer = call.module, path = path, shape = state.is_tensor(result) and result.shape or {} }
    run.input_level, run.level = level_of(call.inputs[1], levels), level_of(result, levels)
    if first_run[path] then
      first_run[path].is_repeated, run.is_repeated = true, true
    end
    first_run[path], runs[#runs + 1] = first_run[path] or run, run
  end
  return runs, problem
end

---A block that halves its input may first widen it. That is no stage's result.
---@param runs dnn.LayerRun[]
---@param place integer
---@return boolean
local function is_inside_halving(runs, place)
  local run = runs[place]
  for i = place + 1, #runs do
    local outer = runs[i]
    local holds_it = run.path:sub(1, #outer.path + 1) == outer.path .. "."
    local halves = outer.input_level == run.level and outer.level == run.level + 1
    if holds_it and halves and outer.layer.kind ~= "Sequential" then return true end
  end
  return false
end

---@param runs dnn.LayerRun[]
---@param level integer
---@param before integer the place of the next coarser tap
---@return integer? place of the last result at that level
local function last_at(runs, level, before)
  local least, inner, found = nil, nil, nil
  for place = 1, before - 1 do
    local run = runs[place]
    if run.level == level then least = least or run.shape[3] - MOST_SHRINKING end
    if run.level == level and run.shape[3] >= least and not run.is_repeated then
      inner = place
      if not is_inside_halving(runs, place) then found = place end
    end
  end
  return found or inner
end

---A vision transformer has one map, of its patches, and goes on with those as tokens.
---@param runs dnn.LayerRun[]
---@param patches integer the place of the last map
---@return integer? place of the last tokens
local function last_tokens(runs, patches)
  local _, channels, height, width = table.unpack(runs[patches].shape)
  for place = #runs, patches + 1, -1 do
    local shape = runs[place].shape
    local extra = #shape == 3 and shape[3] == channels and shape[2] - height * width
    if extra and extra >= 0 and extra <= MOST_PREFIX_TOKENS and not runs[place].is_repeated then
      return place
    end
  end
  return nil
end

---Takes out the layers with weights that come after the last tap, so they are not stored.
---@param net dnn.Module
---@param runs dnn.LayerRun[] up to that tap
local function drop_unused(net, runs)
  local is_used = {}
  for _, run in ipairs(runs) do
    for _, layer in ipairs(run.layer:modules()) do
      is_used[layer] = true
    end
  end
  local function visit(_, member, holder, key)
    if not nn.is_module(member) or is_used[member] then return end
    for _, layer in ipairs(member:modules()) do
      if is_used[layer] then return member:each_member(visit) end
    end
    if member:parameters()[1] then holder[key] = nn.Identity() end
  end
  net:each_member(visit)
end

local Backbone = nn.define("Backbone", {
  init = function(self, net, paths, has_tokens)
    self.features, self.has_tokens = net:feature_extractor(table.unpack(paths)), has_tokens
  end,
  forward = function(self, x)
    local maps = { self.features(x) }
    if self.has_tokens then
      local tokens, patches = table.remove(maps), maps[#maps]
      local height, width = patches:size(3), patches:size(4)
      tokens = tokens:slice(2, tokens:size(2) - height * width + 1)
      maps[#maps] = tokens:transpose(2, 3):reshape(#x, -1, height, width)
    end
    return table.unpack(maps)
  end,
})

---@param net dnn.Model which loses its classifier
---@param shape dnn.Shape of one input
---@param finest integer the lowest level that is wanted, unless the net has no higher one
---@return dnn.Module backbone
---@return dnn.Tap[] taps what it gives, the finest first
return function(net, shape, finest)
  local places, taps, paths, runs, problem = {}, {}, {}, watch_run(net, shape)
  for level = DEEPEST, 0, -1 do
    local place = (level >= finest or not places[1])
      and last_at(runs, level, places[1] or #runs + 1)
    if place then table.insert(places, 1, place) end
  end
  if not places[1] then
    local message = "the model gives no maps of features at %dx%d, so it is no backbone%s"
    errors.raise(message, shape[3], shape[2], problem and ": " .. problem or "")
  end
  for i, place in ipairs(places) do
    local run = runs[place]
    paths[i], taps[i] = run.path, { path = run.path, level = run.level, channels = run.shape[2] }
  end
  local tokens = last_tokens(runs, places[#places])
  paths[#paths + 1] = tokens and runs[tokens].path
  drop_unused(net, table.move(runs, 1, tokens or places[#places], 1, {}))
  return Backbone(net, paths, tokens ~= nil), taps
end
