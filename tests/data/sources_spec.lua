local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local gpu = require "tests.support.gpu"
local records = require "tests.data.records"

local drain = records.drain

describe("dnn.data.open on CIFAR's binary files", function()
  local box

  before_each(function()
    dnn.use "cpu"
    box = Sandbox.new()
  end)
  after_each(function() box:remove() end)

  local function record(labels, red)
    return labels .. red:rep(1024) .. ("\2"):rep(1024) .. ("\3"):rep(1024)
  end

  local function listing(set)
    local x, labels = drain(set:normalize {})
    return { x:mean({ 3, 4 }):totable(), labels:totable() }
  end

  it("joins CIFAR-10's batches, and takes its names", function()
    box:write("data_batch_1.bin", record("\1", "\7"))
    box:write("data_batch_2.bin", record("\0", "\8"))
    box:write("test_batch.bin", record("\1", "\9"))
    box:write("batches.meta.txt", "airplane\nautomobile\n\n")
    local train, test = dnn.data.open(box.folder)
    assert.same({ { { 7, 2, 3 }, { 8, 2, 3 } }, { 2, 1 } }, listing(train))
    assert.same({ { { 9, 2, 3 } }, { 2 } }, listing(test))
    assert.same({ "airplane", "automobile" }, test.classes)
  end)

  it("takes CIFAR-100's fine labels, and refuses a file that is cut off", function()
    assert.same(
      { 100 },
      dnn.data.open(box:write("test.bin", record("\1\99", "\7"))):labels():totable()
    )
    local path = box:write("train.bin", record("\1", "\7"))
    assert.error_matches(function() dnn.data.open(path) end, "train.bin is cut off")
  end)
end)

describe("dnn.data.custom", function()
  before_each(function() dnn.use "cpu" end)

  local function image(i) return dnn.tensor({ { { i, 2 * i } } }, { dtype = "u8" }) end

  gpu.it_everywhere(it, "is shuffled and augmented as a set of the same tensors is", function()
    local custom =
      dnn.data.custom { count = 5, classes = 5, get = function(i) return image(i), i end }
    local twin = dnn.data.tensors(
      dnn.stack { image(1), image(2), image(3), image(4), image(5) },
      { 1, 2, 3, 4, 5 }
    )
    for _, steps in ipairs { {}, { dnn.data.augment.flip() } } do
      local settings = { size = 7, shuffle = true, wrap = true, start = 4 }
      local x, labels = custom:augment(steps):batches(settings)()
      local expected, expected_labels = twin:augment(steps):batches(settings)()
      assert.same(
        { expected:totable(), expected_labels:totable() },
        { x:totable(), labels:totable() }
      )
    end
  end)

  it("takes tensors as targets", function()
    local set =
      dnn.data.custom { count = 2, get = function(i) return dnn.ones(3), dnn.tensor { i, 0.5 } end }
    assert.same({ { 1, 0.5 }, { 2, 0.5 } }, select(2, drain(set)):totable())
  end)

  it("names the example that is wrong", function()
    local function fails(message, get)
      local function read() drain(dnn.data.custom { count = 3, classes = 2, get = get }) end
      assert.error_matches(read, message, 1, true)
    end
    fails("example 3: label 3, but there are 2 classes", function(i) return image(i), i end)
    fails(
      "example 2 is f32 [2] with a target [], but the first is f32 [1]",
      function(i) return dnn.ones(i), 1 end
    )
    fails("example 1: the input must be a tensor", function() end)
  end)
end)
