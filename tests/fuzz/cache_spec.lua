-- The cache of kernels and tuned choices never fails a run. A dry device fills in the kernels.
local Sandbox = require "tests.runner.sandbox"
local core = require "dnnlua.core"
local files = require "dnnlua.util.files"
local gpu = require "tests.support.gpu"
local lfs = require "lfs"
local shell = require "tests.runner.shell"

local COMPILE = shell.quote(
  shell.dnnlua,
  "-e",
  "dnn.ones({ 3 }, { device = require('dnnlua.core').open_device 'dry:90' })"
)

local TUNE = shell.quote(
  shell.dnnlua,
  "--gpu=0",
  "-e",
  [[local function f(x, w, m) return dnn.ops.conv2d(x, w):flatten(2):matmul(m):mean() end
    local y = dnn.compile(f)(dnn.ones(64, 32, 6, 6), dnn.ones(32, 32, 3, 3), dnn.ones(512, 256))
    assert(y:item() == 288 * 512)]]
)

describe("the cache of the library's bytecode", function()
  it("is used only while it is whole and private, and while the source is the same", function()
    local box = Sandbox.new()
    finally(function() box:remove() end)
    local prefix = shell.dnnlua:match "^(.*)/bin/"
    box:run { "cp", "-rL", prefix .. "/bin", prefix .. "/lua", "." }
    box:run { "ln", "-s", prefix .. "/lib", "lib" }
    local function defined()
      local code = "io.write(debug.getinfo(dnn.clock).linedefined)"
      return tonumber(box:run({ "DNNLUA_CACHE=cache", "bin/dnnlua", "--cpu", "-e", code }).out)
    end
    local line = defined()
    local entry = "cache/bytecode/" .. files.list(box.folder .. "/cache/bytecode")[1]
    local first = lfs.attributes(box.folder .. "/" .. entry, "ino")
    assert.same({ line, first }, { defined(), lfs.attributes(box.folder .. "/" .. entry, "ino") })
    box:run { "chmod", "o+w", entry }
    assert.equal(line, defined())
    assert.not_equal(first, lfs.attributes(box.folder .. "/" .. entry, "ino"))
    box:write("lua/dnnlua/init.lua", "\n" .. box:read "lua/dnnlua/init.lua")
    assert.equal(line + 1, defined())
    box:write(entry, (box:read(entry):gsub("clock", "clack")))
    assert.equal(line + 1, defined())
  end)
end)

describe("the cache of kernels", function()
  local box
  before_each(function() box = Sandbox.new() end)
  after_each(function() box:remove() end)

  local function run(script)
    local result = box:run { "DNNLUA_CACHE=cache", "timeout", 120, "sh", "-ec", script }
    assert.same({ status = 0, out = "", err = "" }, result)
  end

  local function only_entry()
    local names = files.list(box.folder .. "/cache/kernels")
    assert.equal(1, #names)
    return "cache/kernels/" .. names[1]
  end

  local function with_nvrtc(name, body)
    it(name, function()
      if not core.cuda_versions() then return pending "no CUDA Toolkit" end
      body()
    end)
  end

  with_nvrtc("is filled by two processes at once, and then only read", function()
    run(("%s & %s; wait $!"):format(COMPILE, COMPILE))
    local before = lfs.attributes(box.folder .. "/" .. only_entry(), "ino")
    run(COMPILE)
    assert.equal(before, lfs.attributes(box.folder .. "/" .. only_entry(), "ino"))
  end)

  with_nvrtc("holds machine code, so that the driver has nothing to compile", function()
    run(COMPILE)
    assert.matches("^........\127ELF", box:read(only_entry()))
  end)

  with_nvrtc("mends an entry that is cut off, changed or no file", function()
    run(COMPILE)
    local entry = only_entry()
    local sound = box:read(entry)
    for _, damage in ipairs { "truncate -s 5 %s", "echo more >>%s", "rm %s; mkfifo %s" } do
      run(damage:gsub("%%s", entry) .. "; " .. COMPILE)
      assert.is_true(sound == box:read(only_entry()), damage)
    end
  end)

  with_nvrtc("gets the same kernels from many forked processes as from one", function()
    local six_sweeps = [[
      dnn.use(require("dnnlua.core").open_device "dry:90")
      dnn.compile(function(x)
        local results = {}
        for i, name in ipairs { "neg", "abs", "relu", "sqrt", "floor", "sign" } do
          results[i] = x[name](x:expand(i, 2))
        end
        return results
      end)(dnn.tensor { 1.5, 2.5 })]]
    local compile = shell.quote(shell.dnnlua, "-e", six_sweeps)
    run(
      ("OMP_NUM_THREADS=1 %s; mv cache/kernels one; OMP_NUM_THREADS=6 %s"):format(compile, compile)
    )
    assert.is_true(#files.list(box.folder .. "/one") >= 6)
    run "diff -r one cache/kernels"
  end)

  with_nvrtc("gains nothing when a convolution and pools meet another size of image", function()
    local script = [[
      dnn.use(require("dnnlua.core").open_device "dry:90")
      local function layers(x, w)
        local y = dnn.ops.conv2d(x, w, nil, { pad = 1 }):relu()
        dnn.ops.avg_pool2d(dnn.ops.max_pool2d(y, 2), 2):sum():backward()
      end
      for _, side in ipairs { 64, 96 } do
        local w = dnn.parameter(dnn.zeros { 64, 64, 3, 3 })
        dnn.compile(layers)(dnn.zeros({ 16, 64, side, side }, { dtype = "bf16" }), w)
        print(#require("dnnlua.util.files").list "cache/kernels")
      end]]
    local result = box:run { "DNNLUA_CACHE=cache", shell.dnnlua, "-e", script }
    assert.matches("^([1-9]%d*)\n%1\n$", result.out)
  end)

  with_nvrtc("is done without if it cannot be written", function()
    box:write("cache", "not a folder")
    run(COMPILE)
  end)

  with_nvrtc("is filled without a change in what a second Ctrl-C does", function()
    local script = [[
      dnn.ones({ 3 }, { device = require("dnnlua.core").open_device "dry:90" })
      for _ = 1, 2 do
        print(pcall(function() assert(io.popen("kill -INT $PPID"):close()) end))
        io.flush()
      end]]
    local result = box:run { "DNNLUA_CACHE=cache", shell.dnnlua, "-e", script }
    assert.matches("^false[^\n]*interrupted!\n$", result.out)
  end)

  it(
    "tunes again if a choice is damaged, and keeps none if it cannot #gpu",
    gpu.test(function()
      local choices = "grep -rlE '(cudnn|cublaslt) (plain|fused) ' cache"
      run(("%s 2>log & %s 2>log; wait $!; %s | sort >before"):format(TUNE, TUNE, choices))
      assert.matches("kernels/", box:read "before")
      run(("xargs truncate -s 11 <before; %s 2>log; %s | sort >after"):format(TUNE, choices))
      assert.equal(box:read "before", box:read "after")
      run(("rm -r cache; touch cache; %s 2>log"):format(TUNE))
    end)
  )
end)
