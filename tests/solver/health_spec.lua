local Sandbox = require "tests.runner.sandbox"
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local files = require "dnnlua.util.files"
local gpu = require "tests.support.gpu"
local scope = require "dnnlua.util.scope"
local shell = require "tests.runner.shell"
local support = require "tests.solver.support"
local nn = dnn.nn

local points, new_net, new_solver = support.points, support.new_net, support.new_solver

local function warnings_of(given)
  local said = {}
  given.callbacks = {
    warning = function(_, text, kind)
      assert.is_nil(said[kind])
      said[kind] = text
    end,
  }
  new_solver(given):run()
  return said
end

-- A layer whose output is multiplied by its `gain`.
local Gain = nn.define("Gain", {
  init = function(self) self.gain = dnn.ones(1) end,
  forward = function(self, x) return x * self.gain end,
})

describe("a Solver's watch on its run", function()
  before_each(function() dnn.use "cpu" end)

  it(
    "says nothing of one that learns",
    function() assert.same({}, warnings_of { test = points(30), epochs = 30, log_every = 10 }) end
  )

  it("tells of zero weights, a loss at chance and one class for everything", function()
    local net = nn.Sequential { nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2) }
    for _, parameter in ipairs(net:parameters()) do
      parameter:zero_()
    end
    local set = dnn.data.tensors(
      dnn.randn(8, 3),
      { 1, 2, 1, 2, 1, 2, 1, 2 },
      { classes = { "no", "yes" } }
    )
    local said = warnings_of { net = net, train = set, test = set, steps = 150, log_every = 10 }
    assert.matches('^"1.weight" is all zero', said.zero_weights)
    assert.matches("near ln%(2%) = 0.693 for 100 batches, which is chance", said.chance)
    assert.matches('predicts one class, "no", for every test example', said.one_class)
  end)

  it("waits longer for a loss to leave chance while the rate warms up", function()
    local function warns(rate)
      local net = nn.Linear(3, 3)
      net.weight:zero_()
      net.bias:zero_()
      local optimizer = dnn.optim.SGD(net, { lr = rate })
      local said = warnings_of { net = net, optimizer = optimizer, steps = 300, log_every = 10 }
      return said.chance ~= nil
    end
    assert.is_false(warns(function(step) return 0.5 * (step / 300) ^ 12 end))
    assert.is_true(warns(function(step) return step < 200 and 1e-6 or 0.5 end))
  end)

  it("tells of updates that a NaN in one example costs, but not of a loss scale's", function()
    local _, x, labels = points(40)
    x[{ 1, 1 }]:fill_(0 / 0)
    local said = warnings_of { train = dnn.data.tensors(x, labels), log_every = 5 }
    assert.matches("^1 of 5 updates so far were skipped", said.not_finite)
    local net = new_net()
    local optimizer = dnn.optim.SGD(net, { lr = 0.1 })
    net[5].weight:mul_(10)
    said = warnings_of { net = net, optimizer = optimizer, precision = "fp16" }
    assert.is_true(optimizer:status().skipped > 0)
    assert.is_nil(said.not_finite)
  end)

  it("tells of a test that is NaN, and not of its one class", function()
    local said = warnings_of { test = dnn.data.tensors(dnn.full({ 3, 3 }, 0 / 0), { 1, 2, 3 }) }
    assert.matches("^the test's loss is NaN", said.not_finite)
    assert.is_nil(said.one_class)
  end)

  it("lets a last layer start at zero", function()
    local net = new_net()
    net[5].weight:zero_()
    assert.is_nil(warnings_of({ net = net }).zero_weights)
  end)

  it("tells of a loader that keeps training waiting", function()
    local now = 0
    local function get(index)
      now = now + 0.1
      return dnn.ones(3), index % 3 + 1
    end
    local _ <close> = scope.set(core, "clock", function() return now end)
    local train = dnn.data.custom { count = 40, get = get, classes = 3 }
    assert.matches("waits for data %d+%% of the time", warnings_of({ train = train }).data_wait)
  end)

  gpu.it_everywhere(
    it,
    "leaves weights, momentum and statistics alone after an overflow",
    function()
      for _, accumulate in ipairs { 1, 2 } do
        local net, states, scales = nn.Sequential { new_net(), Gain() }, {}, {}
        local optimizer = dnn.optim.SGD(
          net,
          { lr = 0.1, momentum = 0.9, loss_scale = "dynamic", accumulate = accumulate }
        )
        local function step(solver)
          local momentum = optimizer:history(net[1][1].weight)[1]:tobytes()
          states[solver.step] = support.weights_of(net[1]) .. momentum
          scales[solver.step] = optimizer:status().loss_scale
          net[2].gain:fill_(solver.step == 2 and math.huge or 1)
        end
        local callbacks = { step = step }
        new_solver({
          net = net,
          optimizer = optimizer,
          steps = 4,
          precision = "fp32",
          callbacks = callbacks,
        }):run()
        assert.same({ true, false }, { states[3] == states[2], states[4] == states[3] })
        assert.equal(scales[2] / 2, scales[3])
      end
    end
  )

  gpu.it_everywhere(it, "keeps one infinity out of all of batch norm's statistics", function()
    local norm, x = nn.BatchNorm(4), dnn.randn(1, 4, 20, 20)
    x[{ 1, 2, 3, 4 }]:fill_(math.huge)
    norm(x)
    expect.holds({ 0, 0, 0, 0 }, norm.running_mean)
    expect.holds({ 1, 1, 1, 1 }, norm.running_var)
  end)

  describe("names where a lasting NaN begins", function()
    local function assert_blames(place, given)
      expect.fails("beginning with " .. place, function() support.new_solver(given):run() end)
    end

    gpu.it_everywhere(it, "in a layer, and keeps the good checkpoints", function()
      local box, net = Sandbox.new(), nn.Sequential { nn.Linear(3, 3), Gain(), nn.Linear(3, 3) }
      local function step(solver)
        net[2].gain:fill_(solver.step >= 12 and 0 / 0 or 1)
        if solver.step ~= 9 then return end
        repeat -- A GPU would put the next checkpoint off while this one is being written.
          local is_there = files.kind(box.folder .. "/checkpoints/step-00000005.safetensors")
          core.sleep(0.05)
        until is_there
      end
      local given = { net = net, epochs = 100, out = box.folder, callbacks = { step = step } }
      given.checkpoint_every = 5 -- A GPU would skip those of such short epochs.
      assert_blames('the output of layer "2", a Gain', given)
      local kept = files.list(box.folder .. "/checkpoints")
      assert.same({ "step-00000005.safetensors", "step-00000010.safetensors" }, kept)
      assert.is_nil(files.kind(box.folder .. "/model.safetensors"))
      box:remove()
    end)

    it("in the data, the loss or a gradient", function()
      local train = dnn.data.tensors(dnn.full({ 8, 3 }, 0 / 0), { 1, 2, 3, 1, 2, 3, 1, 2 })
      assert_blames("the data", { train = train })
      assert_blames("the loss", { loss = function(y) return (-1 - y:abs()):sqrt():mean() end })
      local net =
        nn.Sequential { nn.Linear(3, 3), function(x) return (x - x):sqrt() end, nn.Linear(3, 3) }
      assert_blames('the gradient of "1.bias"', { net = net, steps = 40 })
    end)

    it("in fp16 alone", function()
      local net = nn.Sequential { nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3) }
      net[1].weight:mul_(1e3)
      net[2].weight:mul_(1e4)
      assert_blames('the output of layer "2"', { net = net, precision = "fp16" })
    end)

    it("in a parameter that an update has ruined, which is never saved", function()
      local box, net = Sandbox.new(), nn.Linear(3, 3)
      local optimizer = dnn.optim.SGD(net, { lr = 1e39 })
      local solver = new_solver { net = net, optimizer = optimizer, steps = 1, out = box.folder }
      expect.fails('diverged: the parameter "weight" is NaN or infinite', solver.run, solver)
      assert.same({}, files.list(box.folder .. "/checkpoints"))
      box:remove()
    end)
  end)

  it("says what takes long, and only that", function()
    local box = Sandbox.new()
    local run = box:run {
      shell.dnnlua,
      "-e",
      [[local core = require "dnnlua.core"
        core.say_later("quick\n", 1e6):close()
        local slow = core.say_later("slow\n", 0)
        repeat until io.open(".err"):read "a" ~= ""
        slow:close()]],
    }
    assert.same({ 0, "slow\n" }, { run.status, run.err })
    box:remove()
  end)
end)
