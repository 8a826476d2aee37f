local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local shell = require "tests.runner.shell"

local function run(variable, code)
  local box = Sandbox.new()
  local result = box:run { variable, shell.dnnlua, "-e", code }
  box:remove()
  assert.equal(0, result.status, result.err)
  return result
end

describe("devices", function()
  it("default to the CPU without a GPU, and say why once", function()
    local result = run("CUDA_VISIBLE_DEVICES=", "dnn.ones(1) print(dnn.ones(1).device)")
    assert.equal("cpu\n", result.out)
    assert.matches("^dnnlua: using the CPU, because [^\n]+\n$", result.err)
  end)

  it(
    "say nothing when the CPU was chosen",
    function() assert.equal("", run("CUDA_VISIBLE_DEVICES=", "dnn.use 'cpu' dnn.ones(1)").err) end
  )

  it("refuse a wrong name, and keep the default", function()
    local before = dnn.device()
    expect.fails('a device is "cpu" or "cuda:N", not "gpu"', dnn.use, "gpu")
    expect.fails("GPU 99", dnn.use, "cuda:99")
    assert.equal(before, dnn.device())
  end)

  it(
    "list the cards when an id is wrong #gpu",
    gpu.test(
      function()
        expect.fails("there is no GPU 99; choose from 0: " .. dnn.gpus()[1], dnn.use, "cuda:99")
      end
    )
  )

  it(
    "exchange tensors only when told to #gpu",
    gpu.test(function(device)
      local here, there = dnn.tensor({ 1, 2 }, { device = "cpu" }), dnn.tensor { 3, 4 }
      expect.fails("got tensors on both cpu and cuda:0", here.add, here, there)
      expect.fails("compiled for cuda:0 uses a tensor on cpu", dnn.compile(here.add), there, here)
      expect.holds({ 4, 6 }, here:to(device) + there)
      expect.holds({ 4, 4 }, here:copy_(there[2]))
    end)
  )

  it(
    "take a whole net #gpu",
    gpu.test(function(device)
      local nn, x = dnn.nn, dnn.randn({ 4, 3 }, { device = "cpu" })
      local net = gpu.on(
        "cpu",
        function() return nn.Sequential { nn.Linear(3, 3), nn.BatchNorm(3), nn.Linear(3, 3) } end
      )
      net[3].weight, net[1].bias.lr_mult = net[1].weight, 2
      local wanted = net:freeze({ only = "2" }):eval()(x)
      expect.close(wanted, net:to(device)(x:to(device)), 2 ^ -20)
      assert.equal(net[1].weight, net[3].weight)
      assert.same({ 2, false }, { net[1].bias.lr_mult, net[2].weight.requires_grad })
    end)
  )
end)

describe("the CPU's own kernels", function()
  local CODE = [[
    dnn.use "cpu"
    local x = dnn.parameter(dnn.randn(5, 20, 33, 31))
    local optimizer = dnn.optim.LARS({ x }, { lr = 1, clip = 0.5 })
    local y = dnn.ops.lrn(dnn.ops.batch_norm(x):silu(), 5):softmax()
    local pooled = dnn.ops.avg_pool2d(dnn.ops.max_pool2d(y, 3, { stride = 2 }), 2, { stride = 1 })
    local loss = (dnn.ops.dropout(pooled, 0.1):log1p() - y:mean { 3, 4 }:sum()):norm()
    optimizer:backward(loss)
    local gradient = x.grad
    optimizer:step()
    io.write(loss:tobytes(), gradient:tobytes(), x:tobytes())
  ]]

  it("give the same bits on any number of threads", function()
    local alone = run("OMP_NUM_THREADS=1", CODE).out
    assert.equal(4 + 2 * 4 * 5 * 20 * 33 * 31, #alone)
    for _, threads in ipairs { 2, 3, 7 } do
      assert.is_true(alone == run("OMP_NUM_THREADS=" .. threads, CODE).out, threads .. " threads")
    end
  end)
end)
