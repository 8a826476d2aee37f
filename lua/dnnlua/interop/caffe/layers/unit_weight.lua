-- The forks for face recognition scale each row of a weight to a length of 1 before they use it.
-- They change the blob itself, so the gradient does not pass through the scaling.
local autograd = require "dnnlua.tensor.autograd"

---@param module dnn.Module whose `weight` is a matrix
---@param eps number is added to each squared length
---@return dnn.Tensor weight
return function(module, eps)
  local rows = module.weight:detach()
  local unit = rows / ((rows * rows):sum(2, { keep_dims = true }) + eps):sqrt()
  if not module.training then return unit end
  autograd.no_grad(module.weight.copy_, module.weight, unit)
  return module.weight
end
