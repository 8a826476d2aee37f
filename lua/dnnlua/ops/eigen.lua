-- The eigenvalues and eigenvectors of symmetric matrices. The CPU finds them, in f64.
local arguments = require "dnnlua.ops.arguments"
local core = require "dnnlua.core"
local define = require "dnnlua.ops.define"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

local ops = {}

---@param matrices dnn.Tensor
---@return dnn.Tensor
local function diagonal(matrices)
  local size = matrices:size(-1)
  return matrices:flatten(2):slice(2, 1, size * size, size + 1)
end

---Zeros, through which the gradient flows unchanged.
local variation = define("eigh", { "tensor" }, function(x)
  return x * 0, function(dy) return dy end
end)

---Adds the first-order change with `symmetric`, which is 0 but carries the gradient.
---@param symmetric dnn.Tensor
---@param values dnn.Tensor
---@param vectors dnn.Tensor
---@return dnn.Tensor values
---@return dnn.Tensor vectors
local function with_gradient(symmetric, values, vectors)
  local change = vectors:transpose():matmul(variation(symmetric)):matmul(vectors)
  local gaps = values:unsqueeze(2) - values:unsqueeze(3)
  return values + diagonal(change), vectors + vectors:matmul(change * gaps:eq(0):where(0, 1 / gaps))
end

---The eigenvalues of symmetric matrices in ascending order, and unit eigenvectors as the columns of
---a matrix. It cannot be compiled, and its gradient cannot be differentiated again.
---@param x dnn.Tensor [..., N, N]
---@return dnn.Tensor values
---@return dnn.Tensor vectors
function ops.eigh(x)
  local shape, cpu = x.shape, devices.get "cpu"
  local size = shape[#shape]
  arguments.expect_float("eigh", state.value(x))
  if #shape < 2 or shape[#shape - 1] ~= size then
    errors.reject("eigh", "expects square matrices and got %s", shapes.format(shape))
  elseif trace.active and trace.active.is_rule then
    -- Only the shapes matter here. The rule is then run for each parameter, and eagerly that works.
    return x:sum(-1), x:matmul(x)
  elseif trace.active then
    local advice = "call it outside the function, or give a Solver compile = false"
    errors.reject("eigh", "cannot be compiled; %s", advice)
  end
  local given = x:reshape(-1, size, size)
  local symmetric = (given + given:transpose()) / 2
  local a, original = symmetric:detach():to(cpu):to "f64", given:detach():to(cpu):to "f64"
  local is_symmetric = (a - original):abs():max():le(0.01 * a:abs():max()):item() == 1
  if not is_symmetric then errors.reject("eigh", "expects symmetric matrices of finite numbers") end
  local rows = core.diagonalise(a)
  local values, order = diagonal(a):sort(2)
  local vectors = rows:transpose():gather(3, order:unsqueeze(2):expand(a.shape))
  values, vectors = values:to(x.dtype):to(x.device), vectors:to(x.dtype):to(x.device)
  if symmetric.requires_grad then
    values, vectors = with_gradient(symmetric, values, vectors)
  end
  return values:reshape(table.unpack(shape, 1, #shape - 1)), vectors:reshape(shape)
end

return ops
