-- The messages of onnx.proto, encoded. The numbers are their fields'.
local options = require "dnnlua.util.options"
local wire = require "dnnlua.util.protobuf.wire"

local proto, field = {}, wire.field

proto.TYPES = { f32 = 1, i32 = 6, i64 = 7, bool = 9 }

local ATTRIBUTE = { float = 1, integer = 2, string = 3, integers = 7 }
local FLOAT_KEY = wire.varint(2 << 3 | 5)

---@param number integer
---@param values (integer|string)[]
---@return string
local function repeated(number, values)
  local parts = {}
  for i, value in ipairs(values) do
    parts[i] = field(number, value)
  end
  return table.concat(parts)
end

---@param name string
---@param type string one of TYPES
---@param shape dnn.Shape
---@param bytes string
---@return string
function proto.tensor(name, type, shape, bytes)
  return repeated(1, shape) .. field(2, proto.TYPES[type]) .. field(8, name) .. field(9, bytes)
end

---@param value number|string|integer[] a Lua float is a FLOAT
---@return string
local function attribute_value(value)
  if type(value) == "table" then return repeated(8, value) .. field(20, ATTRIBUTE.integers) end
  if type(value) == "string" then return field(4, value) .. field(20, ATTRIBUTE.string) end
  if math.type(value) == "integer" then return field(3, value) .. field(20, ATTRIBUTE.integer) end
  return FLOAT_KEY .. ("<f"):pack(value) .. field(20, ATTRIBUTE.float)
end

---A node that has its output's name.
---@param op string
---@param inputs string[]
---@param output string
---@param attributes table<string, any>
---@param unused? string an output before that one
---@return string
function proto.node(op, inputs, output, attributes, unused)
  local encoded = {}
  for i, name in ipairs(options.sorted_keys(attributes)) do
    encoded[i] = field(1, name) .. attribute_value(attributes[name])
  end
  return repeated(1, inputs)
    .. (unused and field(2, unused) or "")
    .. field(2, output)
    .. field(3, output)
    .. field(4, op)
    .. repeated(5, encoded)
end

---@param name string
---@param type string
---@param shape (integer|string)[] where a name stands for a size that varies
---@return string
function proto.value_info(name, type, shape)
  local dims = {}
  for i, size in ipairs(shape) do
    dims[i] = field(math.type(size) and 1 or 2, size)
  end
  local tensor = field(1, proto.TYPES[type]) .. field(2, repeated(1, dims))
  return field(1, name) .. field(2, field(1, tensor))
end

---@class dnn.onnx.Model Its lists hold encoded messages.
---@field opset integer
---@field producer string
---@field version string
---@field nodes string[]
---@field initializers string[]
---@field inputs string[]
---@field outputs string[]
---@field metadata table<string, string>

---The IR version that came with an opset, since a reader refuses newer ones than its own.
---@param opset integer
---@return integer
local function ir_version(opset)
  if opset <= 11 then return 6 end
  return opset <= 14 and 7 or 8
end

---@param model dnn.onnx.Model
---@return string[] pieces which are not joined, since weights can be large
---@return integer size
function proto.model(model)
  local graph, size = { repeated(1, model.nodes), field(2, "net") }, 0
  for _, tensor in ipairs(model.initializers) do
    table.insert(graph, wire.varint(5 << 3 | 2) .. wire.varint(#tensor))
    table.insert(graph, tensor)
  end
  table.insert(graph, repeated(11, model.inputs) .. repeated(12, model.outputs))
  for _, piece in ipairs(graph) do
    size = size + #piece
  end
  local head = field(1, ir_version(model.opset))
    .. field(2, model.producer)
    .. field(3, model.version)
  table.insert(graph, 1, head .. wire.varint(7 << 3 | 2) .. wire.varint(size))
  table.insert(graph, field(8, field(1, "") .. field(2, model.opset)))
  for _, key in ipairs(options.sorted_keys(model.metadata)) do
    table.insert(graph, field(14, field(1, key) .. field(2, model.metadata[key])))
  end
  return graph, size
end

return proto
