-- device_query, and the choice of a device, against a mock of NVIDIA's driver.
local Sandbox = require "tests.runner.sandbox"
local core = require "dnnlua.core"
local expect = require "tests.support.expect"
local mock_driver = require "tests.support.mock_driver"

local contains = expect.contains

describe("device_query", function()
  local box
  before_each(function() box = Sandbox.new() end)
  after_each(function() box:remove() end)

  local function run(...) return mock_driver.run(box, ...) end

  it("reports the versions and what the cache holds", function()
    box:write("cache/kernels/a", ("x"):rep(1 << 20))
    box:write("cache/kernels/b", ("x"):rep(1 << 20))
    local result = run("", "device_query", "--cpu")
    assert.equal(0, result.status, result.err)
    assert.matches("^dnnlua +[%d.]+, Lua 5%.4\nlibraries +libpng 1%.%d+", result.out)
    assert.matches("\ncache +cache\n +bytecode: [^\n]*\n +kernels: 2 MiB in 2 files\n$", result.out)
  end)

  it("says when the cache cannot be written", function()
    box:write("cache", "a file")
    contains(run("", "device_query").out, "cache cannot be written, so every run compiles")
  end)

  it("tells a damaged driver from a missing one", function()
    box:write("libcuda.so.1", "cut off")
    local result = run("", "device_query")
    assert.equal(1, result.status)
    assert.matches("the NVIDIA driver does not load %(.*libcuda.so.1.*; install it", result.out)
  end)

  local function with_driver(name, body)
    it(name, function()
      local why_not = mock_driver.build(box, "tests/install/driver.c")
      if why_not then return pending(why_not) end
      body(core.cuda_versions().toolkit // 1000)
    end)
  end

  with_driver("lists the cards, and gives Caffe's lines for one that is named", function(major)
    local settings = ("MOCK_CARDS=086090 MOCK_VERSION=%d000"):format(major)
    local result = run(settings, "device_query")
    assert.same({ 0, "" }, { result.status, result.err })
    contains(result.out, ("driver      supports CUDA %d.0\n"):format(major))
    contains(result.out, "GPU 1       Mock 1 (sm_90, 8 GiB, PCI 01)\n")
    for _, flag in ipairs { "--gpu=1", "-gpu=all" } do
      assert.matches(
        "Device id: +1\n.*number: +9\n.*12345",
        run(settings, "device_query", flag).err
      )
    end
  end)

  with_driver("explains a driver that does not start, as other commands do", function()
    for settings, cure in pairs {
      ["MOCK_VERSION=11080"] = "supports CUDA 11.8, and this build needs 1%d; update the driver\n",
      ["MOCK_INIT=34"] = "the toolkit's stub",
      ["MOCK_INIT=100"] = "sees no GPU; check with nvidia%-smi",
      ["MOCK_INIT=100 CUDA_VISIBLE_DEVICES=7"] = '"7" leaves no GPU visible; unset it',
      ["MOCK_INIT=802"] = "start nvidia%-fabricmanager",
      ["MOCK_INIT=803"] = "kernel module differ.*reboot",
      ["MOCK_INIT=804"] = "cuda%-compat",
      ["MOCK_INIT=999"] = "reload the kernel module nvidia_uvm",
      ["MOCK_INIT=3"] = "a mock failure in cuInit",
    } do
      local query = run(settings, "device_query")
      assert.equal(1, query.status, settings)
      assert.matches("\nGPU +none: .*" .. cure, query.out)
    end
    local script = run("MOCK_INIT=803", "-e", "print(dnn.device())")
    assert.equal("cpu\n", script.out)
    assert.matches("using the CPU, because .*reboot", script.err)
  end)

  with_driver("explains a card that does not fit, before any work is done on it", function(major)
    local cures = {
      ["MOCK_CARDS=035"] = "needs sm_60 or newer",
      ["MOCK_CARDS=052"] = "sm_52, and dnnlua needs sm_60 or newer; use --cpu",
      ["MOCK_CARDS=090 MOCK_CUDNN=86"] = "is too old for this card's sm_90",
      ["MOCK_CARDS=990"] = "sm_990; build with CUDA_HOME at a newer toolkit",
      ["MOCK_MODE=2"] = "Prohibited; as root, run nvidia-smi -i 0 -c 0",
      ["MOCK_CARDS=061"] = major > 12 and "sm_61; build with CUDA_HOME at CUDA 12" or nil,
    }
    for settings, cure in pairs(cures) do
      local query, script = run(settings, "device_query"), run(settings, "-e", "dnn.ones(1)")
      assert.same({ 1, 1 }, { query.status, script.status })
      contains(query.out, cure)
      contains(script.err, cure)
    end
    assert.equal(0, run("MOCK_CARDS=035090", "device_query").status)
    assert.equal(0, run("MOCK_CARDS=089 MOCK_CUDNN=86", "device_query").status)
  end)
end)
