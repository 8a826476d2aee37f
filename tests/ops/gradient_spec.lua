-- Checks each gradient against central differences in f64, along random directions.
local driver = require "tests.ops.driver"
local samples = require "tests.ops.samples"

local cpu = require("dnnlua.device").get "cpu"

local STEP, DIRECTIONS = 1e-6, 2

-- Relative to the gradient's norm, and to the totals whose difference is taken.
local TOLERANCE, ROUNDING = 1e-7, 8 * 2 ^ -52

local function total_at(case, data, position, direction, step)
  local moved, numbers = table.move(data, 1, #data, 1, {}), {}
  for i, number in ipairs(data[position]) do
    numbers[i] = number + step * direction[i]
  end
  moved[position] = numbers
  local _, total = driver.forward(case, driver.load(case, moved, "f64", cpu, {}))
  return total:item()
end

local function check_input(case, data, position, gradient)
  for seed = 1, DIRECTIONS do
    local direction, slope, squares = samples.uniform(#gradient, 500 + seed, -1, 1), 0, 0
    for i, number in ipairs(gradient) do
      slope, squares = slope + number * direction[i], squares + number ^ 2
    end
    local above = total_at(case, data, position, direction, STEP)
    local below = total_at(case, data, position, direction, -STEP)
    local allowed = TOLERANCE * math.sqrt(squares) + ROUNDING * (1 + math.abs(above)) / STEP
    assert.near((above - below) / (2 * STEP), slope, allowed, "input " .. position)
  end
end

local function has_gradients(case)
  for _, input in ipairs(case.inputs) do
    if not input.is_constant then return true end
  end
end

local function check(case)
  local data = samples.inputs(case, 1, "f64")
  local readings = driver.run(case, driver.MODES.f64_at_once, cpu, { rounds = 1 })[1]
  for _, reading in ipairs(readings) do
    if reading.input then check_input(case, data, reading.input, reading.numbers) end
  end
end

describe("gradients match finite differences:", function()
  for _, case in ipairs(require "tests.ops.cases") do
    if has_gradients(case) then it(case.name, function() check(case) end) end
  end
end)
