-- A short pass of the fuzzer, with a fixed seed. `make fuzz` goes on from here.
local Sandbox = require "tests.runner.sandbox"
local lfs = require "lfs"
local limited = require "tests.fuzz.limited"
local verdict = require "tests.fuzz.verdict"

describe("mutated files", function()
  it("are read or refused by name, by every reader", function()
    local box = Sandbox.new()
    finally(function() box:remove() end)
    box:run { "ln", "-s", lfs.currentdir() .. "/tests", "tests" }
    local result = limited(box, 60, "tests/fuzz/mutation.lua", "work", "--runs", 60)
    assert.equal(0, result.status, result.out .. result.err)
    for _, reader in ipairs(require "tests.fuzz.readers") do
      local line = "\n" .. reader.name:gsub("%-", "%%-") .. ": %d+ inputs, (%d+) refused"
      assert.is_true(("\n" .. result.out):match(line) + 0 > 0 or reader.is_calm, reader.name)
    end
  end)

  it("would show a reader that fails in another way", function()
    assert.matches(
      "Lua's own error",
      verdict("npy.lua:3: attempt to index a nil value in a.npy", "a.npy")
    )
    assert.matches("does not name", verdict("not enough memory", "a.npy"))
  end)
end)
