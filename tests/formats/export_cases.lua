-- Nets that cover what each op becomes when it is exported. Each has a `name` and a `build`, and
-- where Caffe cannot hold it, `not_caffe` is the op that the error names.
local dnn = require "dnnlua"
local nets = require "tests.formats.nets"

local nn, ops = dnn.nn, dnn.ops
local IMAGE, KEEP = { 4, 7, 8 }, { keep_dims = true }

local cases = {}

local function layers(name, shape, make, caffe)
  local function build()
    local net = nets.scrambled(nn.Sequential(make()))
    net.input_shape = shape
    return net
  end
  cases[#cases + 1] = { name = name, build = build, not_caffe = caffe }
end

local function formula(name, forward, caffe, shape)
  layers(name, shape or IMAGE, function() return { forward } end, caffe)
end

-- stylua: ignore start
layers("convolutions", IMAGE, function() return {
  nn.Conv2d(4, 6, { 3, 2 }, { stride = { 1, 2 }, pad = { 1, 0 }, groups = 2, bias = false }),
  nn.BatchNorm(6), nn.ReLU6(), nn.Conv2d(6, 4, 3, { pad = 2, dilation = 2 }), nn.PReLU(4),
  nn.BatchNorm(4, { affine = false }), nn.LRN(3, { alpha = 0.5, k = 1 }),
  nn.ConvTranspose2d(4, 6, 2, { stride = 2, groups = 2 }), nn.BatchNorm(6), nn.Upsample(2),
} end)
layers("a classifier", IMAGE, function() return {
  nn.SqueezeExcite(4, { gate = nn.Hardsigmoid() }), nn.Concat { nn.SiLU(), nets.Swish() },
  nn.GlobalMaxPool(), nn.Flatten(), nn.BatchNorm(8), nn.Dropout(), nn.Linear(8, 5),
  nn.BatchNorm(5), nn.ELU(0.5), nn.Linear(5, 3, { bias = false }), nn.Softmax(),
} end)
layers("a transposed convolution's output_pad", IMAGE, function() return {
  nn.ConvTranspose2d(4, 2, 3, { stride = 2, pad = 1, output_pad = 1 }),
} end, "conv_transpose2d with an output_pad")
layers("norms", IMAGE, function() return {
  nn.LayerNorm(4, { dims = 2 }), nn.GELU(), nn.GroupNorm(2, 4), nn.LayerNorm(8), nn.Linear(8, 3),
} end, "layer_norm")
layers("a user's layers", { 3, 8, 8 }, function() return { nets.classifier() } end, "transpose")

layers("a transformer's layers", { 5, 6 }, function() return {
  nn.RMSNorm(6), nn.MultiHeadAttention(6, 2, { causal = true }), nn.LayerScale(6, { start = 2 }),
  nn.DropPath(0.5),
} end, "mean")

formula("attention with a bias and a mask", function(x)
  local positions = ops.resample_positions(dnn.range(1, 24):sin():reshape(1, 2, 12), { 1, 2 }, 2)
  local bias, mask = dnn.range(1, 32):cos():reshape(2, 4, 4), x:select(3, 1):gt(0)
  return ops.attention(x + positions, 2, { bias = bias, mask = mask:reshape(#x, 1, 1, 4) })
end, "gt", { 4, 12 })
formula("activations", function(x)
  return x:mish() + x:hardswish(), x:leaky_relu(0.2):tanh() * x:softplus(), x:clamp(-0.5, 0.25)
end)
formula("arithmetic", function(x)
  local y = (x:abs() + 1):sqrt():log1p() / (2 - x:sigmoid()) - x:expm1()
  return y:maximum(x) + x:minimum(0.5) ^ 2, 1 / (x * x + 1), -x:minimum(y), x:log_softmax(2)
end)
formula("constants", function(x)
  local rows = dnn.range(1, 7):reshape(7, 1)
  return (x:clone():mul_(rows):add_(1) + dnn.range(1, 8):cos()):to(x.dtype), x
end)
formula("shapes", function(x)
  local y = dnn.cat({ x:slice(2, 2, 3), x:slice(2, -1) }, 2):pad(3, 1, 2):pad(4, 2, 0)
  return y:reshape(#x, 3, -1), x:mean { 3, 4 } + x:sum { 3, 4 } + x:max { 3, 4 }
end)
formula("rearranging", function(x)
  local picked = x:index_select(4, dnn.tensor { 8, 1, 1 }):permute(1, 4, 2, 3)
  local corner = x[{ {}, 2, { 1, -1, 3 } }]:pad(2, 1, 0, 5):unsqueeze(2):expand(#x, 2, 4, 8)
  return picked, corner, dnn.stack({ x:select(3, -2), x:select(3, 1) }, 2):softmax(3)
end, "index_select")
formula("reductions", function(x)
  return x:var(2) + x:std(2, { correction = 0 }), x:norm({ 2, 4 }, KEEP), x:min(3),
    x:argmax(2), x:argmin({ 3, 4 }, KEEP), x:sum()
end, "var")
formula("comparisons", function(x)
  local rounded = (x * 3):to "i32"
  return x:ge(0.5):where(x:sin(), -1) + x:sign() + x:floor():ne(0) * x:ceil(), x:le(0), rounded
end, "cast")
formula("composite ops", function(x)
  local first, second = table.unpack(x:split(2, 2))
  return x:flip(4), first   //   0.3 + second % 0.7, (x * 3):round() + x:trunc(), x:logsumexp(2)
end, "flip")
formula("sorting", function(x)
  local values, places = x:topk(2, 2)
  return values, places, x:floor():argsort(3), x:floor():argsort(4, { descending = true }),
    (x:sort())
end, "argsort")
formula("a column of a vector", function(x) return x:mean({ 2, 3, 4 }):unsqueeze(2) end, "mean")
formula("sorting more than TensorRT's TopK takes", function(x)
  local ties = (x * 9):floor():flatten(2)
  return ties:argsort(), ties:topk(3900)
end, "floor", { 1, 80, 100 })
formula("gathering", function(x)
  local constant = dnn.range(1, 4):reshape(1, 4, 1, 1):expand(x.shape)
  local best = x:argmax(2, KEEP)
  return x:gather(2, best), constant:gather(2, best), x:gather(3, constant:to "i32")
end, "argmax")
formula("floor division", function(x)
  local whole = (x * 9):to "i32"
  return whole // 2, whole % -3, whole // (whole:abs() + 1), 7 // (x:abs() + 1), 5 % (x:abs() + 1)
end, "cast")
formula("products", function(x) return x:matmul(x:transpose()):erf() end, "transpose")
formula("resizing", function(x)
  return ops.upsample(x, { scale = 2, mode = "bilinear" }), ops.upsample(x, { size = { 10, 5 } }),
    ops.upsample(x, { size = { 9, 11 }, mode = "bilinear", align_corners = true })
end, "upsample that is bilinear")
formula("max pools", function(x)
  local padded = x:pad(3, 0, 1, -math.huge):pad(4, 0, 1, -math.huge)
  return ops.max_pool2d(x, 3, { stride = 2, pad = 1 }), ops.max_pool2d(x, 2),
    ops.max_pool2d(x, 1, { stride = 2 }), ops.max_pool2d(x, { 2, 3 }, { stride = 2, ceil = true }),
    ops.max_pool2d(padded, 2, { stride = 1 })
end)
formula("average pools", function(x)
  return ops.avg_pool2d(x, 2), ops.avg_pool2d(x, 3, { stride = 2, ceil = true }),
    ops.avg_pool2d(x, 3, { stride = 2, pad = 1 }),
    ops.avg_pool2d(x, 3, { stride = 2, pad = 1, ceil = true }),
    ops.avg_pool2d(x, 3, { stride = 2, pad = 1, count_pad = false })
end)
formula("a last window in the padding", function(x)
  return ops.max_pool2d(x, 2, { pad = 1, ceil = true }),
    ops.avg_pool2d(x, 2, { pad = 1, ceil = true })
end, nil, { 1, 3, 3 })
-- stylua: ignore end

return cases
