-- Means and deviations of a source's inputs. They are summed in f64 on the CPU, a piece at a time,
-- so the sums of bytes are exact and the set is never held in a wider dtype.
local compile = require "dnnlua.compile"
local core = require "dnnlua.core"
local create = require "dnnlua.tensor.create"
local devices = require "dnnlua.device"
local shapes = require "dnnlua.compile.shape"

local statistics = {}

local PIECE_ELEMENTS = 1 << 20

---@param source dnn.Source
---@return dnn.Tensor mean of each element over the examples, in f64
---@return dnn.Tensor mean_square
local function moments(source)
  local cpu, shape = devices.get "cpu", { 1, table.unpack(source.shape) }
  local sum = create.zeros(shape, { dtype = "f64", device = cpu })
  local sum_of_squares = sum:clone()
  local add = compile(function(raw)
    local x = source:unpack(raw):to "f64"
    sum:add_(x:sum(1, { keep_dims = true }))
    sum_of_squares:add_((x * x):sum(1, { keep_dims = true }))
  end)
  local size = math.max(PIECE_ELEMENTS // shapes.count(shape), 1)
  for raw in source:feed(core.permutation(source.count), size, cpu) do
    add(raw)
  end
  return sum / source.count, sum_of_squares / source.count
end

---@param source dnn.Source
---@return dnn.Tensor on_cpu f32, with the shape of one input
function statistics.mean_input(source) return moments(source):to("f32"):reshape(source.shape) end

---@param source dnn.Source
---@return { mean: number[], std: number[] }
function statistics.per_channel(source)
  local function by_channel(elements) return elements:reshape(source.shape[1] or 1, -1):mean(2) end
  local mean, mean_square = moments(source)
  mean, mean_square = by_channel(mean), by_channel(mean_square)
  return { mean = mean:totable(), std = (mean_square - mean * mean):maximum(0):sqrt():totable() }
end

return statistics
