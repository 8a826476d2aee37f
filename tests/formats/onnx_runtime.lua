-- Runs an ONNX file by the operators' specification, so that the specs can compare an export's
-- numbers without Python. It shares nothing with the writer but the wire format.
-- Tensors are f64 inside, and axes count from 0 as they do in ONNX.
local dnn = require "dnnlua"
local wire = require "dnnlua.util.protobuf.wire"

local ops, F64 = dnn.ops, { dtype = "f64" }
local FLOAT, INT32 = 1, 6

local function decode(bytes) return wire.decode(bytes, "an ONNX file") end

local function read_tensor(fields)
  local shape, bytes, numbers = fields[1], fields[9][1], {}
  if bytes == "" then return false end
  if fields[2][1] == FLOAT then return dnn.from_bytes(bytes, shape):to "f64" end
  for at = 1, #bytes, 8 do
    table.insert(numbers, (("<i8"):unpack(bytes, at)))
  end
  return dnn.tensor(numbers, F64):reshape(shape)
end

local function read_attributes(node)
  local attributes = {}
  for _, bytes in ipairs(node[5]) do
    local fields = decode(bytes)
    local float = fields[2][1] and ("<f"):unpack(fields[2][1])
    attributes[fields[1][1]] = float or fields[3][1] or fields[4][1] or fields[8]
  end
  return attributes
end

local function plus_one(list)
  local dims = {}
  for i, axis in ipairs(list) do
    dims[i] = math.tointeger(axis) + 1
  end
  return dims
end

local function padded(x, pads, fill)
  for dim = 3, 4 do
    x = x:pad(dim, pads[dim - 2], pads[dim], fill)
  end
  return x
end

local function conv_settings(given)
  assert(given.pads[1] == given.pads[3] and given.pads[2] == given.pads[4])
  local pad, groups = { given.pads[1], given.pads[2] }, given.group
  local settings =
    { stride = given.strides, pad = pad, dilation = given.dilations, groups = groups }
  settings.output_pad = given.output_padding
  return settings
end

-- Each gets the attributes, with the opset among them, and then the inputs.
local run = {}

-- stylua: ignore
for name, method in pairs {
  Abs = "abs", Add = "add", Ceil = "ceil", Cos = "cos", Div = "div", Equal = "eq", Erf = "erf",
  Exp = "exp", Floor = "floor", Greater = "gt", Identity = "clone", Less = "lt", Log = "log",
  MatMul = "matmul", Max = "maximum", Min = "minimum", Mul = "mul", Pow = "pow", Sin = "sin",
  Sqrt = "sqrt", Sub = "sub", Tanh = "tanh", Where = "where",
} do
  run[name] = function(_, x, ...) return x[method](x, ...) end
end

function run.Not(_, x) return x:eq(0) end
function run.Relu(_, x) return x:maximum(0) end
function run.Sigmoid(_, x) return 1 / (1 + (-x):exp()) end
function run.Softplus(_, x) return (x:exp() + 1):log() end
function run.PRelu(_, x, slope) return x:lt(0):where(x * slope, x) end
function run.LeakyRelu(given, x) return x:lt(0):where(x * given.alpha, x) end
function run.Elu(given, x) return x:lt(0):where((x:exp() - 1) * given.alpha, x) end
function run.HardSigmoid(given, x) return (x * given.alpha + given.beta):clamp(0, 1) end
function run.Clip(_, x, low, high) return x:maximum(low):minimum(high) end
function run.Cast(given, x) return given.to == INT32 and x:trunc() or x end
function run.Reshape(_, x, shape) return x:reshape(shape:totable()) end
function run.Expand(_, x, shape) return x * dnn.ones(shape:totable(), F64) end
function run.Flatten(given, x)
  assert(given.axis < x:dim(), "TensorRT 7 refuses such a Flatten")
  return x:reshape(-1, x:flatten(given.axis + 1):size(-1))
end

function run.Transpose(given, x) return x:permute(plus_one(given.perm)) end
function run.Concat(given, ...) return dnn.cat({ ... }, given.axis + 1) end
function run.Gather(given, x, at) return x:index_select(given.axis + 1, (at + 1):to "i32") end
function run.GlobalAveragePool(_, x) return x:mean({ 3, 4 }, { keep_dims = true }) end
function run.GlobalMaxPool(_, x) return x:max({ 3, 4 }, { keep_dims = true }) end
function run.Conv(given, x, weight, bias) return ops.conv2d(x, weight, bias, conv_settings(given)) end

function run.ConvTranspose(given, x, weight, bias)
  return ops.conv_transpose2d(x, weight, bias, conv_settings(given))
end

function run.Gemm(given, a, b, c) return a:matmul(given.transB == 1 and b:transpose() or b) + c end

function run.Slice(_, x, first, stop, axis, step)
  return x:slice(axis:item() + 1, first:item() + 1, stop:item(), step:item())
end

function run.Pad(_, x, given)
  local pads = given:totable()
  for dim = 1, x:dim() do
    x = x:pad(dim, pads[dim], pads[dim + x:dim()])
  end
  return x
end

function run.MaxPool(given, x)
  local settings = { stride = given.strides }
  return ops.max_pool2d(padded(x, given.pads, -math.huge), given.kernel_shape, settings)
end

function run.AveragePool(given, x)
  local function average(y)
    return ops.avg_pool2d(padded(y, given.pads), given.kernel_shape, { stride = given.strides })
  end
  return given.count_include_pad == 1 and average(x) or average(x) / average(x * 0 + 1)
end

function run.LRN(given, x)
  return ops.lrn(x, given.size, { alpha = given.alpha, beta = given.beta, k = given.bias })
end

function run.Resize(given, x, _, scales, sizes)
  local places = given.coordinate_transformation_mode
  if given.mode == "nearest" then
    assert(places == "asymmetric" and given.nearest_mode == "floor")
    return ops.upsample(x, { scale = scales:slice(1, 3):totable() })
  end
  assert(given.mode == "linear" and (places == "half_pixel" or places == "align_corners"))
  sizes = sizes or scales * dnn.tensor(x.shape)
  local size, aligns = sizes:slice(1, 3):totable(), places == "align_corners"
  return ops.upsample(x, { size = size, mode = "bilinear", align_corners = aligns })
end

for name, method in pairs { Softmax = "softmax", LogSoftmax = "log_softmax" } do
  run[name] = function(given, x)
    local rows = given.opset < 13 and x:flatten(given.axis + 1) or x
    return rows[method](rows, given.axis + 1):reshape(x.shape)
  end
end

for _, method in ipairs { "sum", "mean", "max", "min" } do
  run["Reduce" .. method:gsub("^.", string.upper)] = function(given, x, axes)
    assert((axes ~= nil) == (method == "sum" and given.opset >= 13))
    local dims = plus_one(given.axes or axes:totable())
    return x[method](x, dims, { keep_dims = given.keepdims ~= 0 })
  end
end

for name, method in pairs { ArgMax = "argmax", ArgMin = "argmin" } do
  run[name] = function(given, x) return x[method](x, given.axis + 1, { keep_dims = true }) - 1 end
end

function run.TopK(given, x, k)
  assert(k:item() <= 3840, "TensorRT refuses such a TopK")
  local values, places = x:topk(k:item(), given.axis + 1)
  return values, places - 1
end

-- Gives the outputs of the file with these bytes.
return function(bytes, ...)
  local model, values, outputs = decode(bytes), {}, {}
  local graph, opset = decode(model[7][1]), decode(model[8][1])[2][1]
  for _, tensor in ipairs(graph[5]) do
    values[decode(tensor)[8][1]] = read_tensor(decode(tensor))
  end
  for i, input in ipairs(graph[11]) do
    values[decode(input)[1][1]] = select(i, ...):to "f64"
  end
  for _, encoded in ipairs(graph[1]) do
    local node, inputs = decode(encoded), {}
    local attributes, op = read_attributes(node), node[4][1]
    for i, name in ipairs(node[1]) do
      inputs[i] = values[name]
    end
    attributes.opset = opset
    local results = { assert(run[op], op)(attributes, table.unpack(inputs, 1, #node[1])) }
    for i, name in ipairs(node[2]) do
      values[name] = results[i]:to "f64"
    end
  end
  for i, output in ipairs(graph[12]) do
    outputs[i] = values[decode(output)[1][1]]
  end
  return table.unpack(outputs)
end
