-- Gives a Caffe net from a model file the habits that it had with its prototxt.
local console = require "dnnlua.util.console"
local graph = require "dnnlua.model.graph"
local inputs = require "dnnlua.model.inputs"
local record = require "dnnlua.model.record"
local replay = require "dnnlua.model.replay"
local shapes = require "dnnlua.graph.shape"

local stored = {}

---Drops all that comes after the last step which leads on from the head and is no Softmax.
---@param own dnn.StoredGraph
---@param net dnn.Module
---@param head dnn.Module
local function cut(own, net, head)
  local scores, last = own.results[1], nil
  for i, step in ipairs(own.steps) do
    local layer = step.module and replay.follow(step.module, net, net) or {}
    local leads_on = last and not graph.QUERIES[step.op] and graph.mentions(step.arguments, scores)
    if leads_on and (layer.kind == "Softmax" or #step.gives == 0) then break end
    if leads_on or layer == head then
      scores, last = step.gives[1], i
    end
  end
  own.steps, own.results = table.move(own.steps, 1, last or #own.steps, 1, {}), table.pack(scores)
end

---From now on the net returns the new head's scores alone, without a Softmax, as losses expect.
---@param net dnn.Module
---@param head dnn.Module
local function follow_new_head(net, head)
  local graphs = net:stored_graphs()
  for _, own in ipairs(graphs) do
    cut(own, net, head)
  end
  local shape = record.results(net, inputs.of(net, {}))[1].shape
  if #shape ~= 4 or shapes.count(shape, 3) > 1 then return end
  for _, own in ipairs(graphs) do
    local flat = setmetatable({}, getmetatable(own.results[1]))
    local arguments = table.pack(own.results[1], 2)
    table.insert(own.steps, { op = "flatten", arguments = arguments, gives = { flat } })
    own.results = table.pack(flat)
  end
end

---How Caffe's tools read images, for a net that says nothing else.
---@param net dnn.Model
---@param levels { mean: any } those that the user has given
---@return table
function stored.usual_preprocessing(net, levels)
  if not levels.mean then
    console.tell "warning: the net does not tell its mean, so none is subtracted; see --mean"
  end
  return { bgr = net.input_shape[1] == 3, antialias = false, std = 1 }
end

---@param net dnn.Model
---@return dnn.Model net
function stored.revive(net)
  for _, module in ipairs(net:modules()) do
    if module.kind == "CaffeNet" then
      local class = getmetatable(module).class -- which each stored module has to itself
      class.follow_new_head, class.usual_preprocessing = follow_new_head, stored.usual_preprocessing
    end
  end
  return net
end

return stored
