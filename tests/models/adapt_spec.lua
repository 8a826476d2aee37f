local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local fixtures = require "tests.data.fixtures"

local nn, aug, models = dnn.nn, dnn.data.augment, dnn.models

local function new_net()
  local net = nn.Sequential():add({ nn.Conv2d(3, 4, 1), nn.BatchNorm(4) }, "stem")
  net:add({ nn.GlobalAvgPool(), nn.Flatten() }, "pool"):add(nn.Linear(4, 9), "fc")
  net.input_shape = { 3, 4, 4 }
  local mean = dnn.tensor({ 0, 10, 50 }):reshape(3, 1, 1):expand(3, 4, 4)
  net.preprocessing = { channels = 3, bgr = true, size = 4, mean = mean, std = { 10, 10, 10 } }
  return net
end

local function first_pixel(set) return set:batches { size = 1 }()[{ 1, {}, 1, 1 }] end

describe("a model and a user's images", function()
  local box, photos, digits

  setup(function()
    dnn.use "cpu"
    box = Sandbox.new()
    photos, digits = box.folder .. "/photos", box.folder .. "/digits"
    for _, name in ipairs { "train/a", "train/b", "val/a", "val/b" } do
      box:write("photos/" .. name .. "/1.png", fixtures.plain_png(8, 6, 250, 0, 0))
    end
    box:write("digits/train-images-idx3-ubyte", fixtures.idx({ 2, 4, 4 }, ("\40"):rep(32)))
    box:write("digits/train-labels-idx1-ubyte", fixtures.idx({ 2 }, "\0\1"))
  end)
  teardown(function() box:remove() end)

  it("are opened with its size, colours and levels", function()
    local train, val = models.open_data(new_net(), photos)
    assert.same({ { 3, 4, 4 }, { 3, 4, 4 } }, { train.shape, val.shape })
    expect.close({ 0, -1, 20 }, first_pixel(val), 1e-6)
  end)

  it("are opened at their own size, with other levels and names", function()
    local names = box:write("names.txt", "b\na\n")
    local set = models.open_data(new_net(), photos, { resize = false, std = 5, classes = names })
    assert.same({ { 3, 6, 8 }, { "b", "a" } }, { set.shape, set.classes })
    expect.close({ 0, -2, 40 }, first_pixel(set), 1e-6)
  end)

  it("give it their shape, preprocessing and classes", function()
    local net = new_net():add(nn.Softmax(), "softmax"):eval()
    local _, val = models.open_data(net, photos, { resize = false })
    assert.equal("fc", models.adapt(net, val:augment { aug.center_crop { size = 6 } }))
    assert.same({ { 3, 6, 6 }, { "a", "b" } }, { net.input_shape, net.classes })
    assert.same(
      { { name = "center_crop", size = { 6, 6 }, round = "even" } },
      net.preprocessing.steps
    )
    assert.same({ 2, "Flatten", true }, { #net.fc.weight, net.softmax.kind, net.training })
  end)

  it("keep an IDX file's channels, to which only adapt changes it", function()
    local net = new_net()
    local set = models.open_data(net, digits)
    expect.close({ 2 }, first_pixel(set), 1e-6)
    assert.equal(3, net.input_shape[1])
    models.adapt(net, set)
    assert.same({ 2, 2 }, net((set:batches { size = 2 }())).shape)
  end)

  it("are refused if they do not go together", function()
    local net = new_net()
    expect.fails('takes a net first, not "a"', models.open_data, "a", net)
    expect.fails('needs a data set with classes, not "a"', models.adapt, net, "a")
    net:add(dnn.detection.Yolo { anchors = { { 1, 1 } }, classes = 1, stride = 1 })
    expect.fails('the model is for the task "detect"', models.open_data, net, photos)
  end)

  it("let its batch norms be hastened, and never slowed", function()
    for asked, used in pairs { [0.5] = 0.5, [0.01] = 0.1 } do
      local norm = nn.BatchNorm(1):hasten_batch_norm(asked)
      norm(dnn.ones(2, 1))
      expect.close({ used }, norm.running_mean, 1e-6)
    end
  end)
end)
