-- A graph's ops as Caffe's layers, with only the types and fields of BVLC Caffe 1.0.
local Graph = require "dnnlua.model.inference.graph"
local arguments = require "dnnlua.ops.arguments"
local create = require "dnnlua.ops.create"
local lowerings = require "dnnlua.model.inference.lowerings"
local norm = require "dnnlua.ops.norm"
local options = require "dnnlua.util.options"
local pool = require "dnnlua.ops.pool"
local shapes = require "dnnlua.graph.shape"

---@type table<string, dnn.Lowering>
local lower = options.merge(lowerings.OPS)

function lower.clamp(_, x, low, high)
  low, high = low ~= -math.huge and low, high ~= math.huge and high
  local y = low and (low == 0 and x:relu() or (x - low):relu() + low) or x
  return high and y - (x - high):relu() or y
end

function lower.hardsigmoid(_, x) return (x * (1 / 6) + 0.5):clamp(0, 1) end
function lower.log_softmax(_, x, dim) return x:softmax(dim):log() end
function lower.sqrt(_, x) return x:pow(0.5) end
function lower.sub(_, a, b) return Graph.is_node(b) and -b + a or a + -b end
function lower.div(_, a, b) return Graph.is_node(b) and b:pow(-1) * a or a * (1 / b) end
function lower.maximum(_, x, low) return type(low) == "number" and x:clamp(low) or nil end

function lower.minimum(_, x, high)
  if type(high) == "number" then return x:clamp(nil, high) end
  return Graph.is_node(x) and x:neg():maximum(-high):neg() or nil
end

for op, global_pool in pairs {
  mean = "global_avg_pool",
  sum = "global_avg_pool",
  max = "global_max_pool",
} do
  lower[op] = function(shape, x, dims)
    dims = arguments.dims(op, dims, #x.shape)
    table.sort(dims)
    if #x.shape ~= 4 or not shapes.equal(dims, { 3, 4 }) then return nil end
    local y = x[global_pool](x)
    return (op == "sum" and y * shapes.count(x.shape, 3) or y):reshape(shape)
  end
end

---Caffe can only crop to another blob's size, so a convolution picks out the pixels.
---@param x dnn.GraphNode
---@param skipped integer[] rows and columns
---@param shape dnn.Shape of what is kept
---@return dnn.GraphNode
local function cropped(x, skipped, shape)
  if shapes.equal(x.shape, shape) then return x end
  local weight = create.zeros(shape[2], 1, x.shape[3] - shape[3] + 1, x.shape[4] - shape[4] + 1)
  weight[{ {}, 1, skipped[1] + 1, skipped[2] + 1 }] = 1
  return x:conv2d(weight, nil, { groups = shape[2] })
end

function lower.pad(shape, x, dim, before, after, fill)
  local axis = arguments.dim("pad", dim, #shape) - 2
  if #shape ~= 4 or axis < 1 or (fill or 0) ~= 0 then return lowerings.OPS.pad(shape, x) end
  local pad, size = math.max(before, after), { shape[2], 1, 1, 1 }
  local weight = create.zeros(shapes.with(size, axis + 2, math.abs(before - after) + 1))
  weight:select(axis + 2, pad - before + 1):fill_(1)
  return x:conv2d(weight, nil, { groups = shape[2], pad = shapes.with({ 0, 0 }, axis, pad) })
end

function lower.upsample(shape, x, settings)
  local scale = { shape[3] // x.shape[3], shape[4] // x.shape[4] }
  if settings.mode == "bilinear" then x.graph:refuse(nil, "that is bilinear") end
  if shape[3] % x.shape[3] + shape[4] % x.shape[4] > 0 then x.graph:refuse(nil, "by a fraction") end
  local weight = create.ones(shape[2], 1, scale[1], scale[2])
  return x:conv_transpose2d(weight, nil, { stride = scale, groups = shape[2] })
end

---Caffe pads both sides alike and rounds up, so it may give more windows than are wanted.
---@param op string
---@param shape dnn.Shape of the result
---@param x dnn.GraphNode
---@param window dnn.GraphWindow
---@param factors? dnn.Tensor for each pixel of the result
---@return dnn.GraphNode
local function caffe_pool(op, shape, x, window, factors)
  local size, stride, pad, skipped, own = window.size, window.stride, {}, {}, shapes.copy(shape)
  local used = shapes.copy(x.shape)
  for axis = 1, 2 do
    local length, before = x.shape[axis + 2], window.before[axis]
    local function count(each) return 1 - (size[axis] - length - 2 * each) // stride[axis] end
    skipped[axis] = count(before) < shape[axis + 2] and 1 or 0
    pad[axis] = before + skipped[axis] * stride[axis]
    own[axis + 2] = count(pad[axis])
    if (own[axis + 2] - 1) * stride[axis] >= length + pad[axis] then -- that window would be empty
      own[axis + 2] = own[axis + 2] - 1
      if pad[axis] == 0 then used[axis + 2] = (own[axis + 2] - 1) * stride[axis] + size[axis] end
    end
    if pad[axis] >= size[axis] or own[axis + 2] < shape[axis + 2] + skipped[axis] then
      x.graph:refuse(nil, "with such uneven padding")
    end
  end
  x = cropped(x, { 0, 0 }, used)
  local y = x.graph:add(op, { shape = own, dtype = x.dtype }, x, size, stride, pad)
  if factors then y = y * factors:pad(3, 0, own[3] - shape[3]):pad(4, 0, own[4] - shape[4]) end
  return cropped(y, skipped, shape)
end

function lower.max_pool2d(shape, ...)
  return caffe_pool(
    "max_pool2d",
    shape,
    table.unpack(lowerings.OPS.max_pool2d(shape, ...).arguments)
  )
end

function lower.avg_pool2d(shape, x, size, settings)
  settings = settings or {}
  local window = lowerings.window_of(shape, x, size, settings)
  local function counting_pad(ones)
    return pool.avg_pool2d(ones, size, options.merge(settings, { count_pad = true }))
  end
  local is_like_caffe = settings.count_pad ~= false or window.before[1] + window.before[2] == 0
  local factors = not is_like_caffe and lowerings.correction(x, size, settings, counting_pad) or nil
  return caffe_pool("avg_pool2d", shape, x, window, factors)
end

---Each gets the writer, the node and its arguments, and returns the name of its top.
---@type table<string, fun(out: dnn.caffe.Writer, node: dnn.GraphNode, ...: any): string>
local write = {}

-- stylua: ignore
local UNARY = {
  abs = "AbsVal", clone = "Power", exp = "Exp", log = "Log", relu = "ReLU", sigmoid = "Sigmoid",
  softplus = "BNLL", tanh = "TanH",
}
for op, kind in pairs(UNARY) do
  write[op] = function(out, _, x) return out:layer(kind, { x }) end
end

function write.leaky_relu(out, _, x, slope)
  return out:layer("ReLU", { x }, { "relu_param", negative_slope = slope or 0.01 })
end

function write.elu(out, _, x, alpha)
  return out:layer("ELU", { x }, { "elu_param", alpha = alpha or 1 })
end

function write.prelu(out, _, x, slope) return out:layer("PReLU", { x }, nil, { slope }) end

function write.pow(out, node, x, power)
  if type(power) ~= "number" then node.graph:refuse(node, "with a tensor as its power") end
  return out:layer("Power", { x }, { "power_param", power = power })
end

function write.affine(out, _, x, scale, shift)
  local follows_power = x.op == "pow" and #x.shape > 1 -- OpenCV would merge the two, wrongly
  if type(scale) == "number" and type(shift) == "number" and not follows_power then
    return out:layer("Power", { x }, { "power_param", scale = scale, shift = shift })
  end
  local zeros = create.zeros(x.shape[2])
  return out:layer(
    "Scale",
    { x },
    { "scale_param", bias_term = true },
    { zeros + scale, zeros + shift }
  )
end

---@param out dnn.caffe.Writer
---@param x dnn.GraphNode
---@param shape dnn.Shape
---@return dnn.GraphNode|string
local function reshaped(out, x, shape)
  if shapes.equal(x.shape, shape) then return x end
  if #shape == 2 and shape[1] == x.shape[1] then return out:layer("Flatten", { x }) end
  local dim = shape[1] == x.shape[1] and #shape > 0 and shapes.with(shape, 1, 0) or shape
  return out:layer("Reshape", { x }, { "reshape_param", shape = { dim = dim } })
end

function write.reshape(out, node, x)
  return reshaped(out, x, node.shape) --[[@as string]]
end

---@param out dnn.caffe.Writer
---@param node dnn.GraphNode a sum or a product
---@param x dnn.GraphNode of its shape
---@param small any a node or a constant
---@return string
local function broadcast(out, node, x, small)
  local first, last = Graph.span(small.shape, node.shape)
  if not first or last < first then node.graph:refuse(node, "with this broadcast") end
  if
    #small.shape == #x.shape
    and small.shape[1] == x.shape[1]
    and first == 2
    and Graph.is_node(small)
  then
    first = 1 -- so that the net takes other batch sizes too
  end
  local shape = { table.unpack(node.shape, first, last) }
  if Graph.is_node(small) then
    local kind, block =
      table.unpack(node.op == "mul" and { "Scale", "scale_param" } or { "Bias", "bias_param" })
    return out:layer(kind, { x, reshaped(out, small, shape) }, { block, axis = first - 1 })
  end
  -- More runtimes have Scale than Bias.
  local param = { "scale_param", axis = first - 1, num_axes = #shape, bias_term = node.op == "add" }
  local tensors = param.bias_term and { create.ones(shape), small:reshape(shape) }
    or { small:reshape(shape) }
  return out:layer("Scale", { x }, param, tensors)
end

for op, operation in pairs { add = "SUM", mul = "PROD", maximum = "MAX" } do
  write[op] = function(out, node, a, b)
    local function is_full(x) return Graph.is_node(x) and shapes.equal(x.shape, node.shape) end
    if is_full(a) and is_full(b) then
      return out:layer("Eltwise", { a, b }, { "eltwise_param", operation = operation })
    end
    if op == "maximum" or not (is_full(a) or is_full(b)) then
      node.graph:refuse(node, "with this broadcast")
    end
    return broadcast(out, node, is_full(a) and a or b, is_full(a) and b or a)
  end
end

function write.softmax(out, node, x, dim)
  local axis = arguments.dim("softmax", dim or math.min(2, #node.shape), #node.shape) - 1
  return out:layer("Softmax", { x }, axis ~= 1 and { "softmax_param", axis = axis } or nil)
end

function write.cat(out, node, parts, dim)
  return out:layer(
    "Concat",
    parts,
    { "concat_param", axis = arguments.dim("cat", dim or 1, #node.shape) - 1 }
  )
end

function write.slice(out, node, x, dim, first, step)
  if step > 1 then node.graph:refuse(node, "with a step") end
  local points, last = {}, first + node.shape[dim] - 1
  if first > 1 then table.insert(points, first - 1) end
  if last < x.shape[dim] then table.insert(points, last) end
  out:layer("Slice", { x }, { "slice_param", axis = dim - 1, slice_point = points })
  return out:keep_part(first > 1 and 2 or 1, #points + 1)
end

function write.linear(out, _, x, weight, bias)
  local param = { "inner_product_param", num_output = weight.shape[1], bias_term = bias ~= nil }
  param.axis = #x.shape ~= 2 and #x.shape - 1 or nil
  return out:layer("InnerProduct", { x }, param, { weight, bias })
end

function write.matmul(out, node, x, weight)
  if Graph.is_node(weight) or #weight.shape ~= 2 then
    node.graph:refuse(node, "of such operands")
  end
  return write.linear(out, node, x, weight:transpose())
end

---Sets a field, or its _h and _w.
---@param param table
---@param name string
---@param pair dnn.Pair
---@param default? integer
local function set_pair(param, name, pair, default)
  local height, width = table.unpack(options.pair(pair))
  local stem = name:gsub("_size", "")
  if height ~= width then
    param[stem .. "_h"], param[stem .. "_w"] = height, width
  elseif height ~= default then
    param[name] = height
  end
end

for op, kind in pairs { conv2d = "Convolution", conv_transpose2d = "Deconvolution" } do
  write[op] = function(out, node, x, weight, bias, settings)
    settings = settings or {}
    if math.max(table.unpack(options.pair(settings.output_pad or 0))) > 0 then
      node.graph:refuse(node, "with an output_pad")
    end
    local param = { "convolution_param", num_output = node.shape[2], bias_term = bias ~= nil }
    local dilation = options.pair(settings.dilation or 1)
    param.group = (settings.groups or 1) > 1 and math.tointeger(settings.groups) or nil
    if dilation[1] ~= dilation[2] then
      param.dilation = dilation
    elseif dilation[1] > 1 then
      param.dilation = dilation[1]
    end
    set_pair(param, "kernel_size", { weight.shape[3], weight.shape[4] })
    set_pair(param, "stride", settings.stride or 1, 1)
    set_pair(param, "pad", settings.pad or 0, 0)
    return out:layer(kind, { x }, param, { weight, bias })
  end
end

for word, method in pairs { max = "MAX", avg = "AVE" } do
  write[word .. "_pool2d"] = function(out, _, x, size, stride, pad)
    local param = { "pooling_param", pool = method }
    set_pair(param, "kernel_size", size)
    set_pair(param, "stride", stride, 1)
    set_pair(param, "pad", pad, 0)
    return out:layer("Pooling", { x }, param)
  end
  write["global_" .. word .. "_pool"] = function(out, _, x)
    return out:layer("Pooling", { x }, { "pooling_param", pool = method, global_pooling = true })
  end
end

function write.lrn(out, node, x, size, settings)
  if size % 2 == 0 then node.graph:refuse(node, "of an even size") end
  local param = options.read("lrn", settings, norm.LRN_OPTIONS)
  return out:layer("LRN", { x }, options.merge(param, { "lrn_param", local_size = size }))
end

return { lowerings = lower, writers = write }
