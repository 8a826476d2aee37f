-- The cache of kernels never fails a run. A dry device fills it, so this needs NVRTC but no GPU.
local Sandbox = require "tests.runner.sandbox"
local core = require "dnnlua.core"
local files = require "dnnlua.util.files"
local lfs = require "lfs"
local shell = require "tests.runner.shell"

local COMPILE = shell.quote(
  shell.dnnlua,
  "-e",
  "dnn.ones({ 3 }, { device = require('dnnlua.core').open_device 'dry:90' })"
)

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

  with_nvrtc("mends an entry that is cut off, changed or no file", function()
    run(COMPILE)
    local entry = only_entry()
    local sound = box:read(entry)
    for _, damage in ipairs { "truncate -s 5 %s", "echo more >>%s", "rm %s; mkfifo %s" } do
      run(damage:gsub("%%s", entry) .. "; " .. COMPILE)
      assert.is_true(sound == box:read(only_entry()), damage)
    end
  end)

  with_nvrtc("is done without if it cannot be written", function()
    box:write("cache", "not a folder")
    run(COMPILE)
  end)
end)
