-- Times layers from a seeded generator, forward and backward, and prints a line of JSON for each.
-- layers.py times the same lines in PyTorch, and compares.
--
--   dnnlua scripts/bench/layers.lua [--seed N] [--count N] > FILE
local arguments = require "dnnlua.cli.arguments"
local describe = require "dnnlua.compile.describe"
local dnn = require "dnnlua"
local generate = dofile((arg[0]:gsub("layers%.lua$", "layer_generator.lua")))
local json = require "dnnlua.util.json"

local ops = dnn.ops

local DTYPES = { bf16 = "bf16", fp16 = "f16", tf32 = "f32" }
local GROUPS, GROUP_STEPS = 5, 10

---@alias bench.Forward fun(layer: bench.Layer, ...: dnn.Tensor): dnn.Tensor

---@param layer bench.Layer
---@return dnn.ConvOptions
local function window(layer)
  return { stride = layer.stride, pad = layer.pad, dilation = layer.dilation, groups = layer.groups }
end

---@type table<string, bench.Forward>
local FORWARD = {
  conv = function(layer, x, w, b) return ops.conv2d(x, w, b, window(layer)) end,
  transposed = function(layer, x, w, b) return ops.conv_transpose2d(x, w, b, window(layer)) end,
  linear = function(_, x, w, b) return ops.linear(x, w, b) end,
  batch_norm = function(_, x, w, b) return ops.batch_norm(x, w, b):silu() end,
  layer_norm = function(_, x, w, b) return ops.layer_norm(x, w, b) end,
  group_norm = function(layer, x, w, b) return ops.group_norm(x, layer.groups, w, b) end,
  softmax = function(_, x) return x:softmax(2) end,
  max_pool = function(layer, x)
    return ops.max_pool2d(x, layer.size, { stride = layer.stride, pad = layer.pad })
  end,
  avg_pool = function(layer, x)
    return ops.avg_pool2d(x, layer.size, { stride = layer.stride, pad = layer.pad })
  end,
  upsample = function(layer, x) return ops.upsample(x, { scale = 2, mode = layer.mode }) end,
  gate = function(_, x) return x * x:mean({ 3, 4 }, { keep_dims = true }):sigmoid() end,
  cross_entropy = function(_, x, labels) return ops.cross_entropy(x, labels) end,
  sort = function(_, x) return (x:sort()) end,
  topk = function(layer, x) return (x:topk(layer.size)) end,
  cumsum = function(_, x) return x:cumsum(2) end,
}

---@param layer bench.Layer
---@return dnn.Tensor[] operands
local function draw(layer)
  local operands = { dnn.parameter(dnn.randn(layer.x):to(DTYPES[layer.precision])) }
  if layer.w then operands[2] = dnn.parameter(dnn.randn(layer.w) * 0.05) end
  if layer.bias then operands[3] = dnn.parameter(dnn.randn(layer.bias)) end
  if layer.kind == "cross_entropy" then
    local shape = { layer.x[1], table.unpack(layer.x, 3) }
    operands[2] = ((dnn.rand(shape) * layer.x[2]):floor() + 1):to "i32"
  end
  return operands
end

---@param layer bench.Layer
---@return dnn.Compiled
local function compile(layer)
  local operands, settings = draw(layer), { precision = layer.precision }
  local function forward() return FORWARD[layer.kind](layer, table.unpack(operands)) end
  local inference = dnn.compile(forward, settings)
  local y = dnn.no_grad(function() return inference() end)
  local dy = dnn.randn(y.shape):to(y.dtype)
  local step = dnn.compile(function()
    local results = { forward() }
    results[1]:backward { gradient = dy }
    for _, operand in ipairs(operands) do
      if operand.requires_grad then
        results[#results + 1], operand.grad = operand.grad, nil
      end
    end
    return results
  end, settings)
  step()
  return step
end

---Replays the program alone, since a call would also copy its results.
---@param step dnn.Compiled
---@return number microseconds
local function time(step)
  local program, times = step.latest.build.program, {}
  for group = 0, GROUPS do
    dnn.synchronize()
    local start = dnn.clock()
    for _ = 1, GROUP_STEPS do
      program:run()
    end
    dnn.synchronize()
    times[math.max(group, 1)] = (dnn.clock() - start) / GROUP_STEPS * 1e6
  end
  table.sort(times)
  return times[(GROUPS + 1) // 2]
end

---@param flags { seed: integer, count: integer, only: string?, plans: boolean? }
local function run(flags)
  for number, layer in ipairs(generate(flags.seed, flags.count)) do
    if not flags.only or (" " .. flags.only .. " "):find(" " .. number .. " ") then
      local step = compile(layer)
      layer.number, layer.us = number, time(step)
      print(json.encode(layer))
      io.stdout:flush()
      if flags.plans then
        local build = step.latest.build
        io.stderr:write(
          json.encode(layer),
          "\n",
          describe.plan(build, build.program:profile()),
          "\n"
        )
      end
      collectgarbage()
    end
  end
end

return arguments.main({
  name = "layers",
  description = "Times layers from a seeded generator, forward and backward.",
  options = {
    { "seed", "count", 1, help = "chooses the layers" },
    { "count", "count", 100, help = "of layers" },
    { "only", "string", help = "the numbers of those to time, with spaces between" },
    { "plans", "boolean", help = "print each one's kernels to standard error" },
  },
  run = run,
}, ...)
