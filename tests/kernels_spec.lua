-- Compiles every CUDA kernel for each kind of card. That needs NVRTC, but no GPU.
local core = require "dnnlua.core"
local dnn = require "dnnlua"

local ops = dnn.ops

-- One for each branch in the kernels' source, and the newest.
local ARCHITECTURES = { 75, 90, 120 }
if (core.cuda_versions() or { nvrtc = math.huge }).nvrtc < 13000 then
  ARCHITECTURES = { 60, 75, 80, 90 }
end

local FUNCTIONS =
  { "neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "floor" }

local GROUPED, DEPTHWISE = { pad = 1, groups = 16 }, { pad = 1, groups = 64 }

-- Takes every primitive forward and backward, and every scalar function, fold and dtype.
local function every_kernel(x, indices, weights, optimizer)
  local y =
    ops.batch_norm(ops.conv2d(ops.conv2d(x, weights[1], nil, GROUPED), weights[1], nil, GROUPED))
  y =
    ops.layer_norm(ops.conv2d(y:silu(), weights[3], nil, DEPTHWISE):gelu(), nil, nil, { dims = 2 })
  y = ops.upsample(y, { size = 9, mode = "bilinear" })
  y = ops.lrn(ops.max_pool2d((y + x):relu(), 3, { stride = 2 }), 3)
  y = ops.linear(ops.avg_pool2d(y, 2):index_select(1, indices):flatten(2), weights[2])
  optimizer:backward(ops.dropout(y, 0.5):max())
  optimizer:step()

  local z = y:detach()
  for _, name in ipairs(FUNCTIONS) do
    z = z[name](z)
  end
  z = (z ^ z):minimum(z):le(z):ne(z:isfinite()):where(z, 1)
  local many = dnn.ones({ 5000 }, { dtype = "i32", device = x.device })
  return z:to "u8",
    z:cumsum(2):argsort(),
    z:to("f64"):argsort(),
    z:to("f16"):argsort(),
    z:flatten():index_select(1, many):argsort(),
    z:to("f64"):flatten():index_select(1, many):argsort(),
    z:flatten():index_select(1, many):argsort(1, { count = 20 }),
    ops.global_max_pool(x),
    (z:to "f64" + dnn.range(1, 8)):to "i32"
end

local function kinds_of(steps)
  local seen, kinds = {}, {}
  for _, step in ipairs(steps) do
    if not seen[step.kind] then table.insert(kinds, step.kind) end
    seen[step.kind] = true
  end
  table.sort(kinds)
  return table.concat(kinds, " ")
end

describe("NVRTC compiles every kernel", function()
  for _, capability in ipairs(ARCHITECTURES) do
    it("for sm_" .. capability, function()
      local device, why = core.open_device("dry:" .. capability)
      if not device and why:find "no CUDA backend" then return pending "no CUDA Toolkit" end
      assert(device, why)
      local function blank(dtype, ...) return core.empty(device, dtype, { ... }) end
      local weights = {
        dnn.parameter(blank("f32", 64, 4, 3, 3)),
        dnn.parameter(blank("f32", 8, 256)),
        dnn.parameter(blank("f32", 64, 1, 3, 3)),
      }
      local step = dnn.compile(every_kernel)
      step(blank("f32", 4, 64, 9, 9), blank("i32", 3), weights, dnn.optim.LARS(weights, { lr = 1 }))
      assert.equal(
        "avg_pool avg_pool_grad blend conv conv_data conv_filter gather lrn lrn_grad matmul max_pool max_pool_grad scan scatter sort sweep update",
        kinds_of(step.latest.build.steps)
      )
    end)
  end

  it("or says why it cannot", function()
    local device = core.open_device "dry:35"
    if not device then return pending "no CUDA Toolkit" end
    local ok, message = pcall(dnn.ones, { 3 }, { device = device })
    assert.is_false(ok)
    assert.matches("NVRTC cannot compile a kernel with -arch=sm_35", message, 1, true)
  end)
end)
