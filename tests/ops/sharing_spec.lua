-- Ops whose GPU kernels share a long row, sum or window among many threads and blocks. The
-- numbers are whole, so the order of a sum cannot matter and the GPU must give the CPU's results.
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local spell = require("tests.ops.case").spell

local ops = dnn.ops

local function whole(shape, low, high, dtype)
  local numbers = dnn.rand(shape, { device = "cpu" }) * (high - low + 1) + low
  return numbers:floor():to(dtype)
end

local function agrees(device, f, x, what)
  local wanted = gpu.on("cpu", function() return { f(x) } end)
  for i, found in ipairs { f(x:to(device)) } do
    assert.same(wanted[i].shape, found.shape)
    local differences = found:to("cpu"):ne(wanted[i]):to("i32"):sum():item()
    assert(differences == 0, ("result %d of %s has %d differences"):format(i, what, differences))
  end
end

local function gradient(f, x, dy)
  local leaf = dnn.parameter(x:clone())
  local y = f(leaf)
  y:backward { gradient = dy and dy:to(x.device) or y:detach() }
  return y:detach(), leaf.grad
end

local function on_gpu(name, body) it(name .. " #gpu", gpu.test(body)) end

describe("the GPU gives exactly the CPU's", function()
  before_each(function() dnn.seed(5) end)

  -- A row lies along the second dimension.
  for _, shape in ipairs {
    { 37, 10 },
    { 20001, 100 },
    { 9, 1500 },
    { 600, 4100 },
    { 3, 21001 },
    { 2, 65535 },
    { 1, 1200001 },
    { 2, 5000, 3 },
    { 2, 9001, 37 },
    { 2, 20001, 27 },
  } do
    on_gpu("order of " .. spell(shape), function(device)
      local ranges = { bf16 = 1e6, f16 = 6e4, f32 = 1e7, f64 = 1e15, i32 = 1e9, u8 = 255 }
      for dtype, most in pairs(ranges) do
        agrees(
          device,
          function(x)
            return x:argsort(2),
              x:argsort(2, { descending = true, count = shape[2] // 3 }),
              x:argsort(2, { count = shape[2] // 4 }),
              x:argsort(2, { descending = true, count = math.min(1025, shape[2]) }),
              x:argsort(2, { count = math.min(1000, shape[2]) }),
              x:argsort(2, { descending = true, count = math.min(70, shape[2]) }),
              x:argsort(2, { count = math.min(16, shape[2]) })
          end,
          whole(shape, dtype == "u8" and 0 or -most, most, dtype),
          dtype
        )
      end
    end)

    on_gpu("running sums of " .. spell(shape), function(device)
      local function sums(x) return x:cumsum(2) end
      agrees(device, sums, whole(shape, -999, 999, "i32"), "i32")
      for _, dtype in ipairs { "bf16", "f16", "f32" } do
        local x, dy = whole(shape, -3, 3, dtype), whole(shape, -3, 3, "f32")
        agrees(device, function(own) return gradient(sums, own, dy) end, x, dtype)
      end
    end)
  end

  on_gpu("first places of a long row of equal numbers", function(device)
    for _, dtype in ipairs { "bf16", "f32", "f64" } do
      local function first(x) return x:argsort(2, { count = 300 }), x:argsort(2, { count = 9000 }) end
      agrees(device, first, whole({ 16, 70000 }, 4, 4, dtype), dtype)
    end
  end)

  on_gpu("first places of a long row whose numbers all come last", function(device)
    local function first(x) return x:argsort(2, { count = 2000 }) end
    for _, dtype in ipairs { "bf16", "f32", "f64" } do
      agrees(device, first, dnn.full({ 120, 9001 }, 0 / 0, { device = "cpu" }):to(dtype), dtype)
    end
  end)

  on_gpu("order of long rows with NaN, infinities and both zeros", function(device)
    local special = dnn.tensor(
      { 0 / 0, math.huge, -math.huge, 0.0, -0.0, 1, -1 },
      { device = "cpu" }
    )
    local x = special:index_select(1, whole({ 120 * 9000 }, 1, 7, "i32")):reshape { 120, 9000 }
    local function orders(own)
      return own:argsort(),
        own:argsort(2, { count = 900 }),
        own:argsort(2, { descending = true, count = 900 }),
        own:argsort(2, { count = 2000 }),
        own:argsort(2, { descending = true, count = 2000 })
    end
    for _, dtype in ipairs { "bf16", "f16", "f32", "f64" } do
      agrees(device, orders, x:to(dtype), dtype)
    end
  end)

  for _, case in ipairs {
    { { 8, 1, 11, 11 }, { pad = 5 } },
    { { 16, 3, 7, 7 }, { pad = 3, stride = 2 } },
    { { 8, 1, 5, 5 }, { pad = 4, dilation = 4 } },
    { { 8, 1, 1, 40 }, {} },
  } do
    on_gpu("gradient of the image behind first filters of " .. spell(case[1]), function(device)
      for dtype, precision in pairs { bf16 = "bf16", f16 = "fp16", f32 = "tf32" } do
        local w = whole(case[1], -1, 1, dtype)
        local function step(x, filters)
          local y = ops.conv2d(x, filters, nil, case[2])
          y:backward { gradient = y:detach():sign() }
          return y
        end
        agrees(device, function(own)
          local leaf = dnn.parameter(own:clone())
          local run = own.device == w.device and step
            or dnn.compile(step, { precision = precision })
          return run(leaf, w:to(own.device)), leaf.grad
        end, whole({ 2, case[1][2], 30, 53 }, -1, 1, dtype), dtype)
      end
    end)
  end

  on_gpu("gradient of a sort in 16 bits", function(device)
    for _, count in ipairs { 3001, 77 } do
      local first = dnn.compile(function(x)
        local values = x:sort(2, { count = count })
        values:backward { gradient = values:detach() }
        return values
      end)
      local x = whole({ 3, 3001 }, -200, 200, "bf16")
      agrees(device, function(own)
        local leaf = dnn.parameter(own:clone())
        return first(leaf), leaf.grad
      end, x, count .. " places")
    end
  end)

  on_gpu("gradient of picks, of which most are the same", function(device)
    for _, picks in ipairs { 100, 128, 20011 } do
      for _, shape in ipairs { { 1, 50, 24 }, { 3, 50, 5 } } do
        local indices = whole({ picks }, -60, 70, "i32"):clamp(1, 50)
        local function pick(x) return x:index_select(2, indices:to(x.device)) end
        local x = whole(shape, -9, 9, "f32")
        agrees(device, function(own) return gradient(pick, own) end, x, picks .. " picks")
      end
    end
  end)

  -- Training pads these. Inference that is not tuned splits the sums of the first two among blocks.
  for _, sizes in ipairs { { 8, 25087, 10 }, { 70, 4099, 37 }, { 8, 512, 1001 }, { 99, 1001, 1003 } } do
    on_gpu("products of the odd sizes " .. spell(sizes), function(device)
      local rows, inputs, outputs = table.unpack(sizes)
      local w, b = whole({ outputs, inputs }, -1, 1, "f32"), whole({ outputs }, -9, 9, "f32")
      local dy = whole({ rows, outputs }, -1, 1, "f16")
      agrees(device, function(x)
        local function leaf(of) return dnn.parameter(of:to(x.device):clone()) end
        local own, weight, bias = leaf(x), leaf(w), leaf(b)
        local y = dnn.compile(function(given)
          local result = ops.linear(own, weight, bias)
          result:backward { gradient = given }
          return result
        end, { precision = "fp16", tune = false })(dy:to(x.device))
        local inference = dnn.compile(ops.linear, { precision = "fp16", tune = false })
        return y,
          dnn.no_grad(function() return inference(own, weight, bias) end),
          own.grad,
          weight.grad,
          bias.grad
      end, whole({ rows, inputs }, -1, 1, "f16"), spell(sizes))
    end)
  end

  on_gpu("pools of few large windows, with ties", function(device)
    for _, pool in ipairs {
      { { 3, 24, 56, 57 }, { 56, 57 } },
      { { 1, 3, 61, 60 }, 30, { pad = 2 } },
      { { 2, 5, 9, 9 }, 5, { stride = 2, pad = 2 } },
    } do
      local shape, size, settings = table.unpack(pool, 1, 3)
      local x = whole(shape, -300, 300, "f32")
      local function maxima(own) return ops.max_pool2d(own, size, settings) end
      agrees(device, function(own) return gradient(maxima, own) end, x, spell(shape))
      expect.close(
        ops.avg_pool2d(x, size, settings):totable(),
        ops.avg_pool2d(x:to(device), size, settings):totable(),
        1e-6
      )
    end
  end)
end)
