-- Makes every sound call with each of its allocations failing in turn, alone and with all after it.
-- Nothing may leak or crash. faults.so must be preloaded. The last line printed is the culprit.
package.path, package.cpath = "./?.lua;" .. package.path, "./?.so;" .. package.cpath

local calls = require "tests.fuzz.calls"
local faults = require "faults"

local cpu = require("dnnlua.core").open_device "cpu"

-- These keep what they allocate, in the object that they are given.
local KEEPERS = { reserve = true, ["dnn.LmdbWriter.append"] = true }

local function leaks()
  collectgarbage()
  collectgarbage() -- for what the finalisers let go
  faults.trim(cpu)
  return faults.leaks()
end

io.stdout:setvbuf "line"
local failed = 0
for _, call in ipairs(calls.list) do
  for _, stays_out in ipairs(call.name:find "f64" and {} or { false, true }) do
    print(call.name, stays_out)
    leaks()
    local number = 1
    while faults.attempt(number, stays_out, calls.make, call, call.arguments) do
      number, failed = number + 1, failed + 1
      if stays_out then collectgarbage() end -- Lua drops a finaliser that it has no memory to call
      faults.trim(cpu) -- or the next attempt would find its blocks ready
    end
    assert(leaks() == 0 or KEEPERS[call.name], call.name .. " leaks")
  end
end

-- The count is worth nothing unless it sees a block that is kept.
local kept = {}
faults.attempt(math.maxinteger, false, function() kept[1] = require("dnnlua").ones(1) end)
assert(leaks() > 0 and kept[1])
print(("%d failures"):format(failed))
