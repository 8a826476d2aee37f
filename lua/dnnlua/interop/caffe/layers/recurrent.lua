-- LSTM and RNN, unrolled. Their bottoms are [T, N, ...], a 0 where a sequence starts, an optional
-- input that all steps share, and with expose_hidden the first state. Without that, the state
-- carries over from the batch before.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local fill = require "dnnlua.interop.caffe.fill"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local nn = require "dnnlua.nn"
local ops = require "dnnlua.ops"
local rearrange = require "dnnlua.ops.rearrange"
local schema = require "dnnlua.interop.caffe.schema"
local shapes = require "dnnlua.graph.shape"

---@type table<string, dnn.caffe.LayerType>
local types = {}

local FIELDS = {
  recurrent_param = {
    num_output = message.count(),
    weight_filler = schema.FILLER,
    bias_filler = schema.FILLER,
    expose_hidden = false,
    debug_info = false,
  },
}

---@class dnn.caffe.Cell
---@field gates integer
---@field states string[] the module's fields that carry them over
---@field step function from the gates, the flags and the last cell, gives the new states

---@type table<string, dnn.caffe.Cell>
local CELLS = {
  RNN = { gates = 1, states = { "_hidden" }, step = function(gates) return gates:tanh() end },
  LSTM = {
    gates = 4,
    states = { "_hidden", "_cell" },
    step = function(gates, goes_on, cell)
      local size = gates:size(2) // 4
      local function gate(i) return gates:slice(2, (i - 1) * size + 1, i * size) end
      cell = goes_on * gate(2):sigmoid() * cell + gate(1):sigmoid() * gate(4):tanh()
      return gate(3):sigmoid() * cell:tanh(), cell
    end,
  },
}

local Recurrent = nn.define("Recurrent", {
  -- The blobs are assigned in Caffe's order.
  init = function(self, kind, param, shape, static)
    local size = message.need(param, "num_output")
    local width = size * CELLS[kind].gates
    local function blob(filler, ...) return fill.blob(create.parameter(create.zeros(...)), filler) end
    self.cell, self.exposes_state = kind, param.expose_hidden
    self.weight = blob(param.weight_filler, width, shapes.count(shape, 3))
    self.bias = blob(param.bias_filler, width)
    self.static_weight = static and blob(param.weight_filler, width, shapes.count(static, 2))
    self.hidden_weight = blob(param.weight_filler, width, size)
    if kind == "RNN" then
      self.output_weight = blob(param.weight_filler, size, size)
      self.output_bias = blob(param.bias_filler, size)
    end
    if not param.expose_hidden then
      for _, name in ipairs(CELLS[kind].states) do
        self[name] = create.zeros(shape[2], size)
      end
    end
  end,

  forward = function(self, x, goes_on, ...)
    local cell, rest, steps, count = CELLS[self.cell], { ... }, #x, x:size(2)
    local inputs =
      ops.linear(x:reshape(steps * count, -1), self.weight, self.bias):reshape(steps, count, -1)
    if self.static_weight then
      inputs = inputs + ops.linear(table.remove(rest, 1):reshape(count, -1), self.static_weight)
    end
    local state, outputs = {}, {}
    for i, name in ipairs(cell.states) do
      state[i] = self.exposes_state and rest[i]:detach():reshape(count, -1) or self[name]:clone()
    end
    for t = 1, steps do
      local flag = goes_on[t]:detach():reshape(count, 1)
      state =
        { cell.step(inputs[t] + ops.linear(state[1] * flag, self.hidden_weight), flag, state[2]) }
      outputs[t] = state[1]
      if self.output_weight then
        outputs[t] = ops.linear(state[1], self.output_weight, self.output_bias):tanh()
      end
    end
    local tops = { rearrange.stack(outputs, 1) }
    for i, name in ipairs(cell.states) do
      if self.exposes_state then
        tops[i + 1] = state[i]:detach():unsqueeze(1)
      else
        self[name]:copy_(state[i]:detach())
      end
    end
    return table.unpack(tops)
  end,
})

for kind, cell in pairs(CELLS) do
  local function build(layer, shape, flags, ...)
    local param = layer.recurrent_param
    local spare = select("#", ...) - (param.expose_hidden and #cell.states or 0)
    if #shape < 2 or not shapes.equal(flags, { shape[1], shape[2] }) then
      errors.raise(
        "its second bottom must be the T x N of %s, not %s",
        log.shape(shape),
        log.shape(flags)
      )
    elseif spare < 0 or spare > 1 then
      errors.raise("%s cannot take %d bottoms", kind, #layer.bottom)
    end
    return Recurrent(kind, param, shape, spare == 1 and ... or nil)
  end
  types[kind] = { fields = FIELDS, bottoms = { 2, 3 + #cell.states }, build = build }
end

return types
