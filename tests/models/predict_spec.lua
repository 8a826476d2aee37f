local Classifier = require "dnnlua.task.classify.classifier"
local Sandbox = require "tests.runner.sandbox"
local blobs = require "dnnlua.interop.caffe.blobs"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local fixtures = require "tests.data.fixtures"
local json = require "dkjson"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local shell = require "tests.runner.shell"

local nn = dnn.nn

-- Its scores are its input's mean levels.
local CAFFE_BODY = [[
layer { name: "pool" type: "Pooling" bottom: "data" top: "mean"
  pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "mean" top: "fc"
  inner_product_param { num_output: 3 bias_term: false } }
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }
]]
local DEPLOY = 'input: "data" input_shape { dim: [1, 3, 4, 4] }\n' .. CAFFE_BODY
local TRAINING = [[
layer { name: "data" type: "Data" top: "data" top: "label" data_param { source: "gone" batch_size: 2 }
  transform_param { crop_size: 4 mean_value: [0, 100, 200] scale: 0.01 } }
]] .. CAFFE_BODY

local IDENTITY = { { 1, 0, 0 }, { 0, 1, 0 }, { 0, 0, 1 } }

describe("dnnlua predict", function()
  local box

  setup(function()
    dnn.use "cpu"
    box = Sandbox.new()
    local net =
      nn.Sequential { nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3, 3, { bias = false }) }
    net[3].weight:copy_(dnn.tensor(IDENTITY))
    net.input_shape, net.classes = { 3, 4, 4 }, { "blue", "green", "red" }
    net.preprocessing = preprocessing.new {
      bgr = true,
      patch = 8,
      steps = preprocessing.centre({ 4, 4 }, 0.5),
      mean = { 0, 0, 55 },
      std = 50,
    }
    dnn.models.save(net, box:write("run/model.safetensors", ""))
    box:write("red.png", fixtures.plain_png(9, 7, 255, 0, 0))
    for i = 1, 5 do
      box:write(
        ("many/%s/%d.png"):format(i > 3 and "b" or "a", i),
        fixtures.plain_png(3 + i, 8, 0, 50 * i, 0)
      )
    end
    local fc = {
      name = "fc",
      type = "InnerProduct",
      bottom = {},
      top = {},
      blobs = { dnn.tensor(IDENTITY) },
    }
    blobs.write_model(box:write("job/snapshot_iter_1.caffemodel", ""), "net", { fc })
    box:write("job/deploy.prototxt", DEPLOY)
    box:write("training.prototxt", TRAINING)
  end)
  teardown(function() box:remove() end)

  local function predict(...) return box:run { shell.dnnlua, "predict", "--cpu", "--model", ... } end

  local function lines_of(run)
    local lines = {}
    for line in run.out:gmatch "[^\n]+" do
      lines[#lines + 1] = assert(json.decode(line))
    end
    return lines
  end

  local function has_scores(scores, line)
    local found = {}
    for i, entry in ipairs(line.top) do
      found[i] = entry.probability
    end
    expect.close(dnn.tensor(scores):softmax(1), found, 1e-4)
  end

  it("needs only the run's folder for the order of colours, the levels and the names", function()
    local run = predict("run", "--json", "red.png")
    assert.same({ 0, "" }, { run.status, run.err })
    assert.matches('^{"file":"red.png","top":%[{"class":"red","probability":0%.9', run.out)
    has_scores({ 4, 0, 0 }, lines_of(run)[1])
    assert.equal("red.png: red 0.965, blue 0.018\n", predict("run", "--top", "2", "red.png").out)
  end)

  it("reads a Caffe net's output as its loss or its closing sigmoid says", function()
    local function ending_in(layer)
      box:write("ends.prototxt", (TRAINING:gsub('layer { name: "prob".-\n', layer)))
      local weights = "job/snapshot_iter_1.caffemodel"
      return lines_of(predict("ends.prototxt", "--weights", weights, "--json", "red.png"))[1]
    end
    local loss = 'layer { name: "loss" type: "%s" bottom: "fc" bottom: "label" top: "loss" }'
    local red, green = 0.55, -1
    local values = ending_in(loss:format "EuclideanLoss").values
    expect.close(
      { 0, green, red },
      dnn.tensor { values[1].value, values[2].value, values[3].value },
      1e-4
    )
    local likeliest = ending_in(loss:format "SigmoidCrossEntropyLoss").labels[1]
    assert.near(1 / (1 + math.exp(-red)), likeliest.probability, 1e-4)
    local top = ending_in('layer { name: "prob" type: "Sigmoid" bottom: "fc" top: "prob" }').top[1]
    assert.near(likeliest.probability, top.probability, 1e-4)
    assert.equal(likeliest.class, top.class)
  end)

  describe("a Caffe net for numbers", function()
    local function regressor()
      local loss = 'layer { name: "l" type: "EuclideanLoss" bottom: "fc" bottom: "label" top: "l" }'
      local text = TRAINING:gsub('layer { name: "prob".-\n', loss)
      return dnn.models.load(box:write("numbers.prototxt", text))
    end

    local function saved(net)
      local path = box:write("saved.safetensors", "")
      dnn.models.save(net, path)
      return dnn.models.load(path)
    end

    it("stays one in every format that can be read back", function()
      local caffe = dnn.models.export(regressor(), box:write("kept/net.caffemodel", ""))
      assert.equal("regress", dnn.task.of(dnn.models.load(caffe[2])).name)
      local source = dnn.models.export(regressor(), box:write("kept/source.lua", ""))
      assert.equal("regress", dnn.task.of(dofile(source[1])).name)
      assert.equal("regress", dnn.task.of(saved(regressor())).name)
    end)

    it("classifies once it has a new head", function()
      assert.equal("classify", dnn.task.of(regressor():replace_head(2)).name)
      assert.equal("classify", dnn.task.of(saved(regressor()):replace_head(2)).name)
      local source = dnn.models.export(regressor(), box:write("kept/renewed.lua", ""))
      assert.equal("classify", dnn.task.of(dofile(source[1]):replace_head(2)).name)
    end)

    it("classifies once a Solver gives it a classifier's loss", function()
      local net = regressor()
      local train = dnn.data.tensors(dnn.ones(2, 3, 4, 4), { 1, 2 })
      local function task_with(loss)
        local sgd = dnn.optim.SGD(net, { lr = 0.1 })
        dnn.Solver {
          net = net,
          train = train,
          optimizer = sgd,
          batch_size = 2,
          epochs = 1,
          loss = loss,
        }
        return dnn.task.of(net).name
      end
      assert.equal("regress", task_with(function(y) return y:sum() end))
      assert.equal("classify", task_with(nil))
    end)
  end)

  it("finds a net's task in its Lua source", function()
    local net = nn.Sequential { nn.Linear(3, 2) }
    net.input_shape, net.task = { 3 }, "multilabel"
    local source = dnn.models.export(net, box:write("kept/labels.lua", ""))
    assert.equal("multilabel", dnn.task.of(dofile(source[1])).name)
  end)

  it("puts the second of two classes first above a threshold", function()
    local net = nn.Sequential { nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3, 2) }
    net[3].weight:zero_()
    net[3].bias:copy_(dnn.tensor({ 0.7, 0.3 }):log())
    net.input_shape, net.classes = { 3, 4, 4 }, { "well", "ill" }
    net.preprocessing = preprocessing.new { size = 4 }
    dnn.models.save(net, box.folder .. "/two.safetensors")
    local function at(level) return predict("two.safetensors", "red.png", "--threshold", level).out end
    assert.equal("red.png: ill 0.300, well 0.700\n", at "0.2")
    assert.equal("red.png: well 0.700, ill 0.300\n", at "0.4")
  end)

  it("crops the middle, as the run did", function()
    local pixels = dnn.zeros(3, 8, 8, { dtype = "u8" })
    pixels[2] = 255
    pixels[{ {}, { 3, 6 }, { 3, 6 } }] = 0
    dnn.image.save(box.folder .. "/frame.png", pixels)
    has_scores({ 0, 0, -1.1 }, lines_of(predict("run", "--json", "frame.png"))[1])
  end)

  it("goes through folders in order, whatever the batch", function()
    local lines = lines_of(predict("run", "--json", "--batch", "2", "many/"))
    assert.same({ 5, "many/a/1.png", "many/b/5.png" }, { #lines, lines[1].file, lines[5].file })
    for i, line in ipairs(lines) do
      has_scores({ i, 0, -1.1 }, line)
    end
  end)

  it("is a function too, which leaves the model's mode alone", function()
    local classify, net = dnn.models.classify, dnn.models.load(box.folder .. "/run"):train()
    local red, green = box.folder .. "/red.png", box.folder .. "/many/a/2.png"
    local scores = dnn.tensor { { 0, 0, 4 }, { 0, 2, -1.1 }, { 0, 0, 4 } }
    expect.close(scores:softmax(2), classify(net, { red, green, red }, { batch_size = 2 }), 1e-4)
    expect.close(
      dnn.tensor({ { 0, 0, 2 } }):softmax(2),
      classify(net, { red }, { std = 100 }),
      1e-4
    )
    expect.fails("gone.png", classify, net, { red, "gone.png" })
    expect.fails("the list of files must be a table", classify, net, red)
    expect.fails("file 1 must be a string", classify, net, {})
    assert.is_true(net.training)
  end)

  it("names the files that it cannot read, and does the rest", function()
    box:write("cut.png", box:read("red.png"):sub(1, 50))
    local run =
      predict("run", "--json", "--batch", "4", "many/a", "gone.png", "cut.png", "many/b", "cut.png")
    assert.same({ 1, 5 }, { run.status, #lines_of(run) })
    assert.matches(
      "^dnnlua: gone.png: .*\ndnnlua: cut.png: .*\ndnnlua: 3 of 8 images could not be read\n$",
      run.err
    )
    has_scores({ 4, 0, -1.1 }, lines_of(run)[4])
  end)

  it("takes an exported caffemodel's classes and preprocessing from beside it", function()
    local net = dnn.models.load(box.folder .. "/run")
    for _, mean in ipairs { { 0, 0, 55 }, dnn.range(1, 48):reshape(3, 4, 4) } do
      net.preprocessing.mean = mean
      dnn.models.save(net, box.folder .. "/own.safetensors")
      dnn.models.export(net, box.folder .. "/ship/net.caffemodel")
      local weights = "ship/net.caffemodel"
      assert.equal(
        predict("own.safetensors", "red.png").out,
        predict("ship/net.deploy.prototxt", "--weights", weights, "red.png").out
      )
    end
  end)

  it("reads a prototxt with a stage and a layer type of the user's", function()
    local extra =
      'layer { name: "a" type: "Twice" bottom: "data" top: "data" include { stage: "b" } }\n'
    box:write("own.prototxt", (DEPLOY:gsub("layer {", extra .. "%0", 1)))
    box:write(
      "twice.lua",
      "dnn.caffe.register('Twice', { build = function() return function(x) return x * 2 end end })"
    )
    local weights = "--weights=job/snapshot_iter_1.caffemodel"
    local run = predict(
      "own.prototxt",
      weights,
      "--layers=twice.lua",
      "--stage=b",
      "--std=255",
      "--json",
      "red.png"
    )
    has_scores({ 2, 0, 0 }, lines_of(run)[1])
  end)

  it("names any model's classes as it loads, from a list or a file", function()
    local file = box:write("names.txt", "a\r\nb\r\nc\r\n")
    for _, name in ipairs { box.folder .. "/run", box.folder .. "/job" } do
      for _, classes in ipairs { file, { "a", "b", "c" } } do
        assert.same(
          { "a", "b", "c" },
          dnn.models.load(name, { classes = classes, quiet = true }).classes
        )
      end
      expect.fails(
        "has 3 classes, but there are 1 names",
        dnn.models.load,
        name,
        { classes = { "a" }, quiet = true }
      )
    end
  end)

  it("takes the names for a net that was saved without classes", function()
    local net = nn.Sequential { nn.GlobalAvgPool(), nn.Flatten() }
    dnn.models.save(net, box.folder .. "/bare.safetensors", { input_shapes = { { 3, 4, 4 } } })
    box:write("rgb.txt", "r\ng\nb\n")
    assert.matches("give %-%-classes", predict("bare.safetensors", "red.png").err)
    assert.matches("^red.png: r ", predict("bare.safetensors", "red.png", "--classes=rgb.txt").out)
  end)

  it("does not take Ctrl-C for a file that cannot be read", function()
    local classifier = Classifier.new(dnn.models.load(box.folder .. "/run"), { batch_size = 1 })
    local paths = { box.folder .. "/red.png", box.folder .. "/gone.png" }
    local is_first = true
    expect.fails("interrupted!", classifier.each_file, classifier, paths, function()
      if not is_first then return end
      is_first = false
      error("interrupted!", 0)
    end)
  end)

  it("gives a Caffe net BGR, and no second softmax", function()
    local weights = "job/snapshot_iter_1.caffemodel"
    local line =
      lines_of(predict("training.prototxt", "--weights", weights, "--json", "red.png"))[1]
    assert.equal("2", line.top[1].class)
    has_scores({ 0.55, 0, -1 }, line)
    has_scores(
      { 1, 0, -2 },
      lines_of(
        predict(
          "job/deploy.prototxt",
          "--weights",
          weights,
          "--mean",
          "0,2,254",
          "--json",
          "red.png"
        )
      )[1]
    )
    assert.matches(
      "does not tell its mean",
      predict("job/deploy.prototxt", "--weights", weights, "red.png").err
    )
  end)

  it("takes the classes' names from a file", function()
    box:write("names.txt", '\u{FEFF}sky\r\ngrass\r\n"brick"\r\n')
    assert.equal(
      '"brick"',
      lines_of(predict("run", "--classes", "names.txt", "--json", "red.png"))[1].top[1].class
    )
    box:write("names.txt", "sky\n")
    assert.matches(
      "has 3 classes, but there are 1 names in names.txt",
      predict("run", "--classes", "names.txt", "red.png").err
    )
  end)

  it("paints where a class is", function()
    local pixels = dnn.zeros(3, 16, 22, { dtype = "u8" })
    pixels[{ 1, { 1, 8 }, { 15, 22 } }] = 255
    dnn.image.save(box.folder .. "/slide.png", pixels)
    local facts = lines_of(predict("run", "slide.png", "--heat-map", "map.png", "--json"))[1]
    assert.same(
      { "red", { 0, 4, 8 }, { 0, 4, 8, 12, 14 } },
      { facts.class, facts.tops, facts.lefts }
    )
    local hot, cold = dnn.tensor { 4, 0, 0 }, dnn.tensor { -1.1, 0, 0 }
    expect.close(
      { hot:softmax(1)[1], cold:softmax(1)[1] },
      { facts.probabilities[1][5], facts.probabilities[3][1] },
      1e-4
    )
    local map = dnn.image.load(box.folder .. "/map.png")
    assert.same({ 3, 16, 22 }, map.shape)
    expect.holds({ 183, 183, 167 }, map[{ {}, 1, 22 }])
    expect.holds({ 65, 0, 0 }, map[{ {}, 16, 1 }])
  end)

  it("says what is wrong", function()
    box:write("net.onnx", "\0")
    box:write("net.lua", "return 1")
    for _, case in ipairs {
      { 1, "net.onnx is for other runtimes", "net.onnx", "red.png" },
      { 1, "%-%-stage is only for a prototxt", "run", "red.png", "--stage", "a" },
      { 1, "net.lua is code", "net.lua", "red.png" },
      { 1, "resnet18 has no weights", "resnet18", "red.png" },
      { 1, "job holds no images", "run", "job" },
      {
        1,
        "smaller than a window of 8x8; pass %-%-window",
        "run",
        "red.png",
        "--heat-map",
        "m.png",
      },
      { 1, 'did you mean "red"', "run", "red.png", "--heat-map", "m.png", "--class", "rad" },
      { 2, "models of two classes", "run", "red.png", "--threshold", "0.3" },
      { 2, "top does not go with", "run", "red.png", "--heat-map", "m.png", "--top", "1" },
      { 2, "other than the image", "run", "red.png", "--heat-map", "./red.png" },
      { 2, "stride goes with %-%-heat%-map", "run", "red.png", "--stride", "2" },
    } do
      local run = predict(table.unpack(case, 3))
      assert.equal(case[1], run.status)
      assert.matches(case[2], run.err)
    end
  end)
end)
