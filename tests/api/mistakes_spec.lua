-- Calls that the users of other engines make must work, or say what to write.
local dnn = require "dnnlua"
local fails = require("tests.support.expect").fails
local support = require "tests.solver.support"
local nn = dnn.nn

describe("a call as in another engine", function()
  before_each(function() dnn.use "cpu" end)

  it("loses no argument", function()
    local x = dnn.ones(2, 3, 4)
    fails("flatten takes one argument, and got 2", x.flatten, x, 1, 2)
    fails("add takes one argument, and got 2", x.add, x, 2, x)
    fails("relu takes no arguments, and got 1", x.relu, x, true)
    fails("to takes one argument", x.to, x, "cpu", "f16")
    fails("GELU takes no arguments", nn.GELU, { approximate = "tanh" })
    fails("Flatten takes one argument", nn.Flatten, 2, 3)
    assert.same({ 2, 12 }, x:flatten(2, nil).shape)
  end)

  it("is told the options, if none is like the one that it gave", function()
    fails('no option "kernel"; its options are ceil, pad, stride', nn.MaxPool2d, 2, { kernel = 2 })
    fails("a table of options, not 2; its options are ceil, pad, stride", nn.MaxPool2d, 2, 2)
    fails('no option "strid"; did you mean "stride"?', nn.MaxPool2d, 2, { strid = 2 })
    fails("for a net, use dnn.models.save", dnn.save, "net.safetensors", nn.ReLU())
  end)

  it("prints a shape, which stays a plain list", function()
    local shape = dnn.ones(2, 3).shape
    assert.same({ "[2, 3]", "[2, 3]" }, { tostring(shape), tostring(dnn.zeros(shape):size()) })
    assert.same({ 2, 3 }, dnn.compile(function(x) return x.shape end)(dnn.ones(shape)))
  end)

  it("cannot change what an optimizer was made with", function()
    local optimizer = dnn.optim.SGD(nn.Linear(1, 1), { lr = 1 })
    optimizer.accumulate = 4
    fails("cannot change accumulate", optimizer.step, optimizer)
  end)

  it("is blamed, and not the recipe that it calls", function()
    local _, problem = pcall(require "dnnlua.finetune", { batch = 2 })
    assert.matches('did you mean "batch_size"%? %(tests/api/mistakes_spec.lua:%d+%)$', problem)
  end)

  it("gets the device that it names", function()
    assert.equal("cpu", dnn.device("cpu"):name())
    fails("GPU 99", dnn.device, "cuda:99")
  end)

  it("finds only a Solver's documented members, in a callback too", function()
    local seen
    local solver = support.new_solver { callbacks = { step = function(own) seen = own end } }
    fails('read only; "epochs" cannot be set', function() solver.epochs = 9 end)
    fails("run takes no arguments", solver.run, solver, 9)
    solver:run()
    assert.equal(solver, seen)
    assert.same({ "Solver at step 10 of 10" }, { tostring(solver), solver.test, solver.settings })
  end)
end)
