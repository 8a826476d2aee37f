-- Runs an op case on any device, and compares its results and gradients with the CPU's in f64.
--
-- To compile every kernel on a device that computes nothing:
--
--   for _, case in ipairs(require "tests.ops.cases") do
--     for _, mode in ipairs(driver.gpu_modes(case, device)) do driver.run(case, mode, device) end
--   end
local build = require "dnnlua.compile.build"
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local numbers_of = require("dnnlua.tensor.host").numbers
local samples = require "tests.ops.samples"
local scope = require "dnnlua.util.scope"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

local driver = {}

-- On a GPU the first run is direct, the second records a graph and the third replays it.
local ROUNDS = 3

-- A tolerance bounds the relative L2 error. Rounding a tensor once costs about a fifth of its
-- format's epsilon. Sums and library functions are in f32 or f64, and cost a few epsilons of that.
-- The tensor cores may truncate both operands of a tf32 product.
driver.MODES = {
  f64_at_once = { name = "f64 at once", dtype = "f64", tolerance = 2 ^ -52 * 16 },
  f64 = { name = "f64", dtype = "f64", precision = "fp32", tolerance = 2 ^ -52 * 16 },
  fp32_at_once = { name = "fp32 at once", dtype = "f32", tolerance = 2 ^ -23 * 8 },
  fp32 = { name = "fp32", dtype = "f32", precision = "fp32", tolerance = 2 ^ -23 * 8 },
  tf32 = { name = "tf32", dtype = "f32", precision = "tf32", tolerance = 2 ^ -10, is_coarse = true },
  bf16 = {
    name = "bf16",
    dtype = "bf16",
    precision = "bf16",
    tolerance = 2 ^ -7 / 2,
    is_coarse = true,
  },
  fp16 = {
    name = "fp16",
    dtype = "f16",
    precision = "fp16",
    tolerance = 2 ^ -10 / 2,
    is_coarse = true,
  },
}
local MODES = driver.MODES

function driver.gpu_modes(case, device)
  local modes, is_ampere = { MODES.fp16 }, device:capability() >= 80
  if not case.no_fp32 then table.insert(modes, 1, MODES.fp32) end
  if is_ampere then table.insert(modes, MODES.bf16) end
  if is_ampere and case.product then table.insert(modes, MODES.tf32) end
  if case.at_once then table.insert(modes, MODES.fp32_at_once) end
  return modes
end

local function place(numbers, shape, dtype, device)
  local tensor = core.from_numbers(dtype, shape, numbers)
  return tensor.device == device and tensor or state.transfer(tensor, device)
end

-- The case's results, then the sum of those that have gradients, weighed with fixed numbers.
function driver.forward(case, inputs)
  local results, total = { case.f(table.unpack(inputs)) }, nil
  for i, result in ipairs(results) do
    if result.requires_grad then
      local weights =
        place(samples.weights(result:numel(), i), result.shape, result.dtype, result.device)
      local part = (result * weights):sum()
      total = total and total + part or part
    end
  end
  return results, total
end

-- Puts `data`, a list of numbers for each input, in `inputs`. Parameters stay the same objects.
function driver.load(case, data, dtype, device, inputs)
  for i, input in ipairs(case.inputs) do
    local own = input.dtype or input.is_weight and dtype ~= "f64" and "f32" or dtype
    local tensor = place(data[i], input, own, device)
    if input.is_constant then
      inputs[i] = tensor
    else
      inputs[i] = inputs[i] and inputs[i]:copy_(tensor) or dnn.parameter(tensor)
      inputs[i].grad = nil
    end
  end
  return inputs
end

-- A result, or the gradient of the input at position `input`.
local function read(name, tensor, input)
  return {
    name = name,
    shape = tensor.shape,
    dtype = tensor.dtype,
    numbers = numbers_of(tensor),
    input = input,
  }
end

local function read_all(case, inputs, results)
  local readings = {}
  for i, result in ipairs(results) do
    readings[i] = read("result " .. i, result)
  end
  for i, input in ipairs(case.inputs) do
    if not input.is_constant then
      local grad = inputs[i].grad or error("input " .. i .. " got no gradient")
      table.insert(readings, read("gradient " .. i, grad, i))
    end
  end
  return readings
end

-- For each round, the results and then the gradients. The inputs are rounded to `settings.format`.
function driver.run(case, mode, device, settings)
  local _ <close> = scope.set(build, "poisons", true)
  local function step(inputs)
    local results, total = driver.forward(case, inputs)
    if total then total:backward() end
    return results
  end
  if mode.precision then step = dnn.compile(step, { precision = mode.precision }) end
  settings = settings or {}
  local rounds, inputs = {}, {}
  for round = 1, settings.rounds or ROUNDS do
    local data = samples.inputs(case, round, settings.format or mode.dtype)
    driver.load(case, data, mode.dtype, device, inputs)
    rounds[round] = read_all(case, inputs, step(inputs))
  end
  return rounds
end

-- Until the result is closed, a compiled program is planned, but not prepared, and does not run.
function driver.only_planning()
  local function nothing() return 0 end
  local idle = setmetatable({ run = nothing, workspace = nothing }, { __close = nothing })
  local prepare = core.program -- an eager op keeps its program, so it needs a real one
  return scope.set(core, "program", function(...) return trace.active and idle or prepare(...) end)
end

-- The kernels and the steps of a case's compiled program.
function driver.plan(case, mode, device)
  local _ <close> = driver.only_planning()
  local step = dnn.compile(function(inputs)
    local results, total = driver.forward(case, inputs)
    total:backward()
    return results
  end, { precision = mode.precision })
  step(driver.load(case, samples.inputs(case, 1, mode.dtype), mode.dtype, device, {}))
  return step.latest.build.kernels, step.latest.build.steps
end

-- The calls among them, with the sweeps that are attached.
function driver.titles(kernels)
  local found = {}
  for _, kernel in ipairs(kernels) do
    if kernel.call then
      local before, after =
        kernel.prologues and "prologue " or "", kernel.epilogue and " epilogue" or ""
      table.insert(found, before .. kernel.call.step.kind .. after)
    end
  end
  return found
end

-- A reading's largest norm in any round, since a single sum may come out near 0 by chance.
local function largest_norm(rounds, index)
  local most = 0
  for _, readings in ipairs(rounds) do
    local squares = 0
    for _, number in ipairs(readings[index].numbers) do
      squares = squares + number ^ 2
    end
    most = math.max(most, squares)
  end
  return most > 0 and math.sqrt(most) or 1
end

local function distance(got, wanted)
  local squares, worst, worst_at = 0, -1, 1
  for i, number in ipairs(wanted) do
    local square = (got[i] - number) ^ 2
    squares = squares + square
    if worst == worst and (square > worst or square ~= square) then
      worst, worst_at = square, i
    end
  end
  return math.sqrt(squares), worst_at
end

-- If errors of size e push a share e of the elements across a kink, the L2 error is its root.
local function tolerance(case, mode, reading)
  if math.type(reading.numbers[1]) == "integer" then return 0 end
  local smooth = mode.tolerance * case.depth
  local is_rerouted = mode.is_coarse and reading.input
  return is_rerouted and math.max(smooth, math.sqrt(case.kinks * smooth)) or smooth
end

local function compare(case, mode, rounds, reference, complaints)
  for index in ipairs(reference[1]) do
    local norm = largest_norm(reference, index)
    for round, readings in ipairs(rounds) do
      local got, wanted = readings[index], reference[round][index]
      local miss, at = distance(got.numbers, wanted.numbers)
      local allowed = tolerance(case, mode, wanted)
      local is_close = miss / norm <= allowed -- false for NaN
      if not is_close then
        complaints[#complaints + 1] = ("%s, run %d, %s: error %.2e, allowed %.2e; element %d of %d is %.7g, not %.7g"):format(
          mode.name,
          round,
          got.name,
          miss / norm,
          allowed,
          at,
          #got.numbers,
          got.numbers[at],
          wanted.numbers[at]
        )
      end
    end
  end
end

-- Raises one error that lists every mismatch and failure in any of the modes.
function driver.check(case, modes, device)
  local cpu, references, complaints = core.open_device "cpu", {}, {}
  for _, mode in ipairs(modes) do
    references[mode.dtype] = references[mode.dtype]
      or driver.run(case, MODES.f64_at_once, cpu, { format = mode.dtype })
    local ok, outcome = pcall(driver.run, case, mode, device)
    if ok then
      compare(case, mode, outcome, references[mode.dtype], complaints)
    else
      complaints[#complaints + 1] = mode.name .. ": " .. tostring(outcome)
    end
  end
  if #complaints > 0 then error(table.concat(complaints, "\n"), 0) end
end

return driver
