-- No call from Lua ends the process or leaks, whatever its arguments and whatever memory is left.
local Sandbox = require "tests.runner.sandbox"
local lfs = require "lfs"
local limited = require "tests.fuzz.limited"
local mpi = require "tests.support.mpi"

describe("the C module survives", function()
  local box
  before_each(function()
    box = Sandbox.new()
    box:run { "ln", "-s", lfs.currentdir() .. "/tests", "tests" }
  end)
  after_each(function() box:remove() end)

  -- Returns the number that the script's last line starts with.
  local function finished(result)
    local last = result.out:sub(-300):match "([^\n]*)\n?$"
    assert.equal(0, result.status, last .. "\n" .. result.err:sub(-3000))
    return tonumber(last:match "^%d+")
  end

  it(
    "wrong arguments and closed objects",
    function() assert.is_true(finished(limited(box, 60, "tests/fuzz/arguments.lua")) > 10000) end
  )

  it(
    "wrong arguments about processes, the terminal and ranks",
    function() assert.is_true(finished(limited(box, 60, "tests/fuzz/outside.lua")) > 300) end
  )

  it("the same in a job", function()
    if not mpi.is_there(box) then return pending "no Open MPI" end
    assert.is_true(finished(mpi.run(box, 1, "--cpu", "tests/fuzz/outside.lua", "ranks")) > 100)
  end)

  it(
    "random calls of the public functions",
    function() assert.is_true(finished(limited(box, 60, "tests/fuzz/public.lua", 1, 3000)) > 300) end
  )

  it("each allocation failing in turn", function()
    if os.getenv "ASAN_OPTIONS" then return pending "the sanitizer has its own malloc" end
    local compile = "flags=$(pkg-config --cflags lua5.4) && command -v cc || exit 127; "
      .. "cc -O1 -shared -fPIC $flags -o faults.so tests/fuzz/faults.c"
    local built = box:run { "sh", "-c", compile }
    if built.status == 127 then return pending "no C compiler" end
    assert.equal(0, built.status, built.err)
    local program, script = require("tests.runner.shell").dnnlua, "tests/fuzz/allocations.lua"
    local words = { "OMP_NUM_THREADS=1", "timeout", 300, "env", "LD_PRELOAD=./faults.so" }
    table.move({ program, "--cpu", script }, 1, 3, #words + 1, words)
    assert.is_true(finished(box:run(words)) > 1000)
  end)
end)
