-- Random numbers. The host hands each draw a key, and the device hashes that with each element's
-- place. So draws are the same eagerly and compiled, on every device and thread count.
local Value = require "dnnlua.graph.value"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"
local trace = require "dnnlua.graph.trace"

local random = {}

local STRIDE = 0x9e3779b97f4a7c15 -- from one number of a stream to the next, here and on the device

---SplitMix64's finaliser.
---@param bits integer
---@return integer
local function scramble(bits)
  bits = (bits ~ bits >> 30) * 0xbf58476d1ce4e5b9
  bits = (bits ~ bits >> 27) * 0x94d049bb133111eb
  return bits ~ bits >> 31
end

---A function that gives 64 random bits on each call, determined by the integers alone.
---@param ... integer
---@return fun(): integer
function random.stream(...)
  local position = 0
  for _, number in ipairs { ... } do
    position = scramble(position + number + STRIDE)
  end
  return function()
    position = position + STRIDE
    return scramble(position)
  end
end

---Where keys come from. A Solver puts a stream of its own here while it runs.
random.next_key = random.stream(0)

---While a Solver runs: the samples of each batch that come before this rank's, and its own.
---@type { before: integer, count: integer }?
random.shard = nil

---Restarts the numbers behind initialisation, rand, randn, and dropout outside a Solver.
---@param seed integer
function random.seed(seed)
  random.next_key = random.stream(options.check("dnn.seed", "the seed", seed, "integer"))
end

---In [0, 1).
---@param shape dnn.Shape
---@param device dnn.Device
---@return dnn.Value
function random.uniform(shape, device)
  local function provide()
    local shard, key = random.shard, random.next_key()
    if not shard or shape[1] ~= shard.count then return key end
    -- A rank's samples get the numbers that they would in the whole batch.
    return key + shard.before * shapes.count(shape, 2) * STRIDE
  end
  return Value.random(shape, trace.feed(device, "i32", provide))
end

---Standard normal, by the Box-Muller transform.
---@param shape dnn.Shape
---@param device dnn.Device
---@return dnn.Value
function random.normal(shape, device)
  local radius = (-2 * (1 - random.uniform(shape, device)):log()):sqrt()
  return radius * (2 * math.pi * random.uniform(shape, device)):cos()
end

return random
