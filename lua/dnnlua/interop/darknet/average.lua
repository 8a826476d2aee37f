-- `ema_alpha`: an exponential moving average (EMA) of the convolutions' parameters. It starts half
-- way through the job, and replaces them 1,000 iterations before the end, which leaves the batch
-- norms time to adapt their statistics.
local compile = require "dnnlua.jit"
local ranks = require "dnnlua.device.ranks"
local scope = require "dnnlua.util.scope"

---@class dnn.darknet.Average: dnn.Listener
---@field is_started boolean
---@field package loop dnn.Loop
---@field package first integer the iteration that starts it
---@field package last integer the one that applies it
---@field package pairs { live: dnn.Tensor, average: dnn.Tensor }[]
---@field package follow dnn.Compiled
local Average = {}
Average.__index = Average

local SETTLING_ITERATIONS = 1000

---@param loop dnn.Loop of a Darknet net
---@return dnn.darknet.Average
function Average.new(loop)
  local net, followed = loop.net, {} ---@cast net dnn.darknet.Net
  local settings = net.definition.settings
  for _, layer in ipairs(net.definition.layers) do
    if layer.name == "convolutional" and not layer.shares then
      for _, live in ipairs(net[layer.index]:parameters()) do
        table.insert(followed, { live = live, average = live:detach():clone() })
      end
    end
  end
  local share = 1 - settings.ema_alpha ^ ranks.count
  return setmetatable({
    is_started = false,
    loop = loop,
    first = settings.max_batches // 2,
    last = settings.max_batches - SETTLING_ITERATIONS,
    pairs = followed,
    follow = compile(function()
      for _, each in ipairs(followed) do
        each.average:add_((each.live:detach() - each.average) * share)
      end
    end),
  }, Average)
end

---@param to "live"|"average"
---@param from "live"|"average"
---@package
function Average:copy(to, from)
  for _, each in ipairs(self.pairs) do
    each[to]:copy_(each[from]:detach())
  end
end

function Average:step()
  local iteration = self.loop.step * ranks.count
  if iteration < self.first or #self.pairs == 0 then return end
  if not self.is_started then
    self:copy("average", "live")
    self.is_started = true
  elseif iteration < self.last then
    self.follow()
  elseif iteration - ranks.count < self.last then
    self:copy("live", "average")
  end
end

---@package
function Average:swap()
  for _, each in ipairs(self.pairs) do
    local held = each.live:detach():clone()
    each.live:copy_(each.average)
    each.average:copy_(held)
  end
end

---Gives the net the averages until the result is closed.
---@return table
function Average:lend()
  self:swap()
  return scope.defer(function() self:swap() end)
end

return Average
