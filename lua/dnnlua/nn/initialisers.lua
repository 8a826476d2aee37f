-- nn.init: fills a weight in place and returns it. Weights are [outputs, inputs, ...].
local options = require "dnnlua.util.options"

local init = {}

---@class dnn.InitOptions
---@field gain? number a factor on the deviation
---@field fan? "in"|"out"|"average" which side's connections are counted

---@param name string
---@param gain number
---@param fan "in"|"out"|"average"
---@param distribution "normal"|"uniform"
---@return fun(weight: dnn.Tensor, options?: dnn.InitOptions): dnn.Tensor
local function scaled(name, gain, fan, distribution)
  local spec = { gain = { "positive", gain }, fan = { { "in", "out", "average" }, fan } }
  return function(weight, given)
    local settings = options.read(name, given, spec)
    local count, shape = options.check(name, "the weight", weight, "tensor"):numel(), weight.shape
    local fans = { ["in"] = count / (shape[1] or 1), out = count / (shape[2] or 1) }
    fans.average = (fans["in"] + fans.out) / 2
    local std = settings.gain / math.sqrt(fans[settings.fan])
    if distribution == "normal" then return weight:normal_(0, std) end
    return weight:uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)
  end
end

---He's initialisation, for layers that a ReLU follows: a variance of 2 / fan-in.
init.kaiming_normal = scaled("kaiming_normal", math.sqrt(2), "in", "normal")

---He's initialisation, with uniform numbers.
init.kaiming_uniform = scaled("kaiming_uniform", math.sqrt(2), "in", "uniform")

---Glorot's initialisation: a variance of 1 / the average fan.
init.xavier_normal = scaled("xavier_normal", 1, "average", "normal")

---Glorot's initialisation, with uniform numbers.
init.xavier_uniform = scaled("xavier_uniform", 1, "average", "uniform")

---By default with a mean of 0 and a deviation of 1.
---@param weight dnn.Tensor
---@param mean? number
---@param std? number
---@return dnn.Tensor
function init.normal(weight, mean, std) return weight:normal_(mean, std) end

---By default from 0 to 1.
---@param weight dnn.Tensor
---@param low? number
---@param high? number
---@return dnn.Tensor
function init.uniform(weight, low, high) return weight:uniform_(low, high) end

---@param weight dnn.Tensor
---@param number number
---@return dnn.Tensor
function init.constant(weight, number) return weight:fill_(number) end

return init
