-- Makes every sound call with each of its allocations failing in turn, alone and with all after it.
-- Nothing may leak or crash. faults.so must be preloaded. The last line printed is the culprit.
package.path, package.cpath = "./?.lua;" .. package.path, "./?.so;" .. package.cpath

local calls = require "tests.fuzz.calls"
local faults = require "faults"

local core = require "dnnlua.core"

local cpu = core.open_device "cpu"

-- Each failure costs a collection of the whole heap, so the library, which is most of it, must go.
local function drop_library()
  _G.dnn, require("dnnlua.util.errors").running_layer = nil, nil
  for name, module in pairs(package.loaded) do
    local is_needed = module == core or name:find "^dnnlua%.cli" or name:find "^dnnlua%.util"
    if name:find "^dnnlua" and not is_needed then
      package.loaded[name] = nil
      for key in next, type(module) == "table" and module or {} do
        rawset(module, key, nil)
      end
    end
  end
  package.loaded["tests.fuzz.workload"] = nil
  for key, method in pairs(core.tensor_metatable) do
    local is_in_c = type(method) == "function" and debug.getinfo(method, "S").what == "C"
    if not is_in_c and key ~= "__name" then core.tensor_metatable[key] = nil end
  end
end

-- These keep what they allocate, in the object that they are given.
local KEEPERS = { reserve = true, ["dnn.LmdbWriter.append"] = true }

local function leaks()
  collectgarbage()
  collectgarbage() -- for what the finalisers let go
  faults.trim(cpu)
  return faults.leaks()
end

io.stdout:setvbuf "line"
drop_library()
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
faults.attempt(math.maxinteger, false, function() kept[1] = core.empty(cpu, "f32", { 1 }) end)
assert(leaks() > 0 and kept[1])
print(("%d failures"):format(failed))
