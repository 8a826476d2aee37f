-- A data layer that a user has written in Lua.
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local layers = require "dnnlua.interop.caffe.layers"
local options = require "dnnlua.util.options"
local random = require "dnnlua.ops.random"
local ranks = require "dnnlua.device.ranks"
local scope = require "dnnlua.util.scope"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

local DATA_STREAM = 0x64617461

-- So many batches tell whether their shapes vary.
local BATCHES_TRIED = 3

---@param layer dnn.proto.Message
---@param phase "TRAIN"|"TEST"
---@param settings dnn.caffe.SourceOptions
---@return dnn.caffe.Source
return function(layer, phase, settings)
  local get, records = layers.find(layer).data(layer, phase)
  options.check(layer.type, "what data returns", get, "function")
  local count, rank = 1, 0
  if phase == "TRAIN" then
    count, rank = ranks.count, ranks.rank
  end

  -- A batch's random numbers follow from its number, so a resumed job repeats them.
  local function batch(done)
    local number = done * count + rank + 1
    local keys = random.stream(DATA_STREAM, settings.seed or 0, number)
    local _ <close> = scope.set(random, "next_key", keys)
    local _ <close> = scope.set(random, "shard", nil)
    local tops = { get(number) }
    for i, name in ipairs(layer.top) do
      if not state.is_tensor(tops[i]) then
        errors.raise('batch %d has no tensor for the top "%s"', number, name)
      end
      tops[i] = tops[i]:detach():to("f32"):to(devices.default())
    end
    return { table.unpack(tops, 1, #layer.top) }
  end

  -- The function is called once for each batch, in order, in case it keeps a place of its own.
  local source, tried = { shapes = {}, records = records, prepare = table.unpack }, {}
  for done = 0, BATCHES_TRIED - 1 do
    tried[done] = batch(done)
    for i, top in ipairs(tried[done]) do
      tried[done][i], source.shapes[i] = top:clone(), source.shapes[i] or top.shape
      source.varies = source.varies or not shapes.equal(top.shape, source.shapes[i])
    end
  end
  function source.start(done)
    return function()
      local tops, number = tried[done] or batch(done), done * count + rank + 1
      tried[done], done = nil, done + 1
      return tops, function(place) return ("batch %d, sample %d"):format(number, place) end
    end
  end
  return source
end
