-- `adversarial_lr`: YOLOv4's self-adversarial training. The images take a step down the loss that
-- they would have without any boxes, which hides their objects from the net, and it then learns to
-- find them all the same.
local create = require "dnnlua.ops.create"
local grad = require "dnnlua.ops.grad"
local scope = require "dnnlua.util.scope"

local adversarial = {}

---Makes the batch norms use their running statistics, until the result is closed.
---@param net dnn.Module
---@return table
local function hold_statistics(net)
  local held = {}
  for _, layer in ipairs(net:modules()) do
    if layer.running_mean and layer.training then
      held[#held + 1], layer.training = layer, false
    end
  end
  return scope.defer(function()
    for _, layer in ipairs(held) do
      layer.training = true
    end
  end)
end

---After the burn-in, half of the subdivisions are changed, at a rate that grows through the job.
---@param net dnn.darknet.Net a detector in training mode
---@param loss dnn.Loss
---@param x dnn.Tensor
---@param done dnn.Tensor the iterations so far
---@return dnn.Tensor x
function adversarial.step(net, loss, x, done)
  local settings, here, images = net.definition.settings, { device = x.device }, x:detach()
  local progress = done / settings.max_batches
  local _ <close> = hold_statistics(net)
  images.requires_grad = true
  local cost = #x * loss({ net(images, progress) }, create.zeros(#x, 1, 5, here))
  local moved = x - settings.adversarial_lr * progress * grad(cost, images):detach()
  local is_due = done:gt(settings.burn_in) * create.rand(1, here):lt(0.5)
  -- Running statistics that have not settled can make the gradient overflow.
  return (is_due * moved:abs():lt(math.huge)):where(moved:clamp(0, 1), x)
end

return adversarial
