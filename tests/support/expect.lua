-- Assertions about tensors and errors.
local assert = require "luassert"
local dnn = require "dnnlua"
local numbers_of = require("dnnlua.tensor.host").numbers

local expect = {}

local function flatten(item, numbers)
  if type(item) == "number" then
    numbers[#numbers + 1] = item
  elseif dnn.is_tensor(item) then
    local own = numbers_of(item)
    table.move(own, 1, #own, #numbers + 1, numbers)
  elseif type(item) == "table" then
    for _, part in ipairs(item) do
      flatten(part, numbers)
    end
  end
  return numbers
end

-- The tensor holds exactly these nested tables of numbers.
function expect.holds(wanted, tensor) assert.same(wanted, tensor:totable()) end

-- Each number is within `tolerance` times the largest one. Either side is a tensor or tables.
function expect.close(wanted, got, tolerance, label)
  wanted, got = flatten(wanted, {}), flatten(got, {})
  assert.equal(#wanted, #got, label)
  local largest = 0
  for _, number in ipairs(wanted) do
    largest = math.max(largest, math.abs(number))
  end
  for i, number in ipairs(wanted) do
    local is_close = math.abs(got[i] - number) <= tolerance * largest -- false for NaN
    if not is_close then
      assert.near(
        number,
        got[i],
        tolerance * largest,
        ("%s, element %d"):format(label or "the tensor", i)
      )
    end
  end
end

function expect.contains(text, part) assert.matches(part, text, 1, true) end

-- Calling `f` raises an error that contains `text`.
function expect.fails(text, f, ...)
  local ok, message = pcall(f, ...)
  assert.is_false(ok, "expected the error: " .. text)
  assert.matches(text, tostring(message), 1, true)
end

return expect
