-- Junhyuk Oh's Lstm, which is older than Caffe's LSTM. Its bottom is [T * N, ...], step by step.
-- With a second bottom, which has a 0 where a sequence starts, the state carries over from the
-- batch before.
local create = require "dnnlua.ops.create"
local define = require "dnnlua.ops.define"
local errors = require "dnnlua.util.errors"
local fill = require "dnnlua.interop.caffe.fill"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local rearrange = require "dnnlua.ops.rearrange"
local schema = require "dnnlua.interop.caffe.schema"
local shapes = require "dnnlua.graph.shape"
local trace = require "dnnlua.graph.trace"

local clip_gradient = define("clip_gradient", { "tensor" }, function(x, limit)
  return x:alias(), function(dy) return dy:maximum(-limit):minimum(limit) end
end)

local Lstm = nn.define("Lstm", {
  -- The blobs are assigned in the fork's order.
  init = function(self, param, shape, has_flags)
    local size = message.need(param, "num_output")
    local function blob(filler, ...) return fill.blob(create.parameter(create.zeros(...)), filler) end
    self.weight = blob(param.weight_filler, 4 * size, shapes.count(shape, 2))
    self.hidden_weight = blob(param.weight_filler, 4 * size, size)
    self.bias = blob(param.bias_filler, 4 * size)
    self.count, self.threshold = param.batch_size, param.clipping_threshold
    if has_flags then
      self._hidden, self._cell = create.zeros(self.count, size), create.zeros(self.count, size)
    end
  end,

  -- Only a job clips, because a model file has no op for that.
  follow_solver = function(self) self.clips = self.threshold > 0 end,

  forward = function(self, x, flags)
    local clips, size = self.clips and self.training, self.hidden_weight:size(2)
    if clips and trace.active and trace.active.precision == "fp16" then
      errors.raise "Lstm's clipping_threshold cannot go with fp16's loss scale; use --precision bf16"
    end
    if #x % self.count ~= 0 then
      local problem = "an Lstm with a batch_size of %d needs a multiple of that many rows, not %d; "
        .. "to run one sequence, give it a batch_size of 1"
      errors.raise(problem, self.count, #x)
    end
    local inputs = ops.linear(x:reshape(#x, -1), self.weight, self.bias)
    inputs = inputs:reshape(-1, self.count, 4 * size)
    local hidden, cell, goes_on
    if flags then
      hidden, cell = self._hidden:clone(), self._cell:clone()
      goes_on = flags:detach():ne(0):to("f32"):reshape(-1, self.count, 1)
    end
    local outputs = {}
    for t = 1, #inputs do
      if goes_on then
        hidden, cell = hidden * goes_on[t], cell * goes_on[t]
      end
      local gates = inputs[t]
      if hidden then gates = gates + ops.linear(hidden, self.hidden_weight) end
      if clips then gates = clip_gradient(gates, self.threshold) end
      local function gate(i) return gates:slice(2, (i - 1) * size + 1, i * size) end
      local news = gate(1):sigmoid() * gate(4):tanh()
      cell = cell and gate(2):sigmoid() * cell + news or news
      hidden = gate(3):sigmoid() * cell:tanh()
      outputs[t] = hidden
    end
    if flags then
      self._hidden:copy_(hidden:detach())
      self._cell:copy_(cell:detach())
    end
    return rearrange.cat(outputs, 1)
  end,
})

---@type table<string, dnn.caffe.LayerType>
local types = {}

types.Lstm = {
  fields = {
    lstm_param = {
      num_output = message.count(),
      batch_size = message.count(1),
      clipping_threshold = 0,
      weight_filler = schema.FILLER,
      bias_filler = schema.FILLER,
    },
  },
  bottoms = { 1, math.maxinteger },
  build = function(layer, shape, flags)
    local param = layer.lstm_param
    if not shape[1] or shape[1] % param.batch_size ~= 0 then
      local problem = "batch_size must divide the first axis of the bottom, %s"
      message.reject(param, "batch_size", problem, log.shape(shape))
    elseif flags and shapes.count(flags) ~= shape[1] then
      local problem = "its second bottom needs a number for each of %d rows, and is %s"
      errors.raise(problem, shape[1], log.shape(flags))
    elseif layer.bottom[3] then
      local note = '%s: as in its fork, layer "%s" takes "%s" for its flags, and ignores "%s"'
      log.warn(note, message.place(layer), layer.name, layer.bottom[2], layer.bottom[3])
    end
    return Lstm(param, shape, flags ~= nil), function(module, x, given) return module(x, given) end
  end,
}

return types
