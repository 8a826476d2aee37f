-- Scores a net on a whole data set. The sums stay on the device until the last batch.
local autograd = require "dnnlua.ops.autograd"
local compile = require "dnnlua.compile"
local create = require "dnnlua.tensor.create"
local objective = require "dnnlua.solver.objective"

---@class dnn.Score
---@field loss number the mean over the samples
---@field accuracy? number the part of the labels that the net got right, if it is a classifier
---@field samples integer

---@class dnn.Tester
---@field settings dnn.SolverOptions
---@field device dnn.Device
---@field sums table<"loss"|"samples"|"right"|"labels", dnn.Tensor>
---@field size integer of a batch
---@field add_batch dnn.Compiled
local Tester = {}
Tester.__index = Tester

---@param settings dnn.SolverOptions
---@param device dnn.Device
---@return dnn.Tester
function Tester.new(settings, device)
  local function zero(dtype) return create.zeros({}, { dtype = dtype, device = device }) end
  local sums = { loss = zero "f32", samples = zero "i32", right = zero "i32", labels = zero "i32" }
  local add_batch = compile(function(raw)
    local x, target = settings.test:prepare(raw)
    local loss, output = objective.compute(settings, x, target)
    sums.loss:add_(loss * #target)
    sums.samples:add_(#target)
    if objective.is_classification(settings, output, target) then
      sums.right:add_(output:argmax(2):eq(target):to("i32"):sum())
      sums.labels:add_(target:numel())
    end
  end, { precision = settings.precision, memory_limit = settings.memory_limit })
  local self = { settings = settings, device = device, sums = sums, add_batch = add_batch }
  self.size = settings.test_batch_size or settings.batch_size
  return setmetatable(self, Tester)
end

---Puts a net in eval mode until the result is closed. Each layer then gets its own mode back, since
---a user may be training with batch norm frozen.
---@param net dnn.Module
---@return table
local function eval_mode(net)
  local layers, modes = net:modules(), {}
  for i, layer in ipairs(layers) do
    modes[i], layer.training = layer.training, false
  end
  return setmetatable({}, {
    __close = function()
      for i, layer in ipairs(layers) do
        layer.training = modes[i]
      end
    end,
  })
end

---@param batches? integer stops after so many, for a trial
---@return dnn.Score
function Tester:run(batches)
  local settings, sums, done = self.settings, self.sums, 0
  local _ <close> = eval_mode(settings.net)
  for _, sum in pairs(sums) do
    sum:zero_()
  end
  for raw in settings.test:feed { size = self.size, device = self.device } do
    autograd.no_grad(function() self.add_batch(raw) end)
    done = done + 1
    if done == batches then break end
  end
  local samples, labels = sums.samples:item(), sums.labels:item()
  return {
    loss = sums.loss:item() / samples,
    accuracy = labels > 0 and sums.right:item() / labels or nil,
    samples = math.tointeger(samples),
  }
end

---Tries one batch. Scores do not depend on the batch size, so it is halved until it fits.
function Tester:fit()
  local ok, problem = pcall(self.run, self, 1)
  if ok then return end
  local memory = self.add_batch.memory
  if not memory or memory.needed <= memory.limit or self.size == 1 then error(problem, 0) end
  self.size, self.add_batch.memory = self.size // 2, nil
  return self:fit()
end

return Tester
