local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local finetune = require "dnnlua.finetune"
local fixtures = require "tests.data.fixtures"
local gpu = require "tests.support.gpu"
local json = require "dkjson"
local records = require "tests.data.records"
local scope = require "dnnlua.util.scope"
local shell = require "tests.runner.shell"

local nn = dnn.nn

local COLOURS = { blue = { 0, 0, 1 }, green = { 0, 1, 0 }, red = { 1, 0, 0 } }

local DEPLOY = [[
input: "data" input_shape { dim: [1, 3, 6, 6] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "a"
  convolution_param { num_output: 8 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "bn" type: "BatchNorm" bottom: "a" top: "a" batch_norm_param { use_global_stats: true } }
layer { name: "pool" type: "Pooling" bottom: "a" top: "b" pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "b" top: "fc" inner_product_param { num_output: 9 } }
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }
]]

local DARKNET = "[net]\nwidth=8\nheight=8\nchannels=3\n"
  .. "[convolutional]\nfilters=9\nsize=1\nactivation=linear\n[avgpool]\n[softmax]\n"

local function base_net()
  dnn.seed(1)
  local net = nn.Sequential():add({ nn.Conv2d(3, 8, 3), nn.BatchNorm(8), nn.ReLU() }, "stem")
  net:add({ nn.GlobalAvgPool(), nn.Flatten() }, "pool"):add(nn.Linear(8, 10), "fc")
  net.input_shape = { 3, 12, 12 }
  return net
end

describe("fine-tuning", function()
  local box

  local function write_class(folder, name, count)
    for i = 1, count do
      local level, colour = 120 + 15 * i, COLOURS[name]
      local png =
        fixtures.plain_png(10, 10, level * colour[1], level * colour[2], level * colour[3])
      box:write(("%s/%s/%d.png"):format(folder, name, i), png)
    end
  end

  setup(function()
    dnn.use "cpu"
    box = Sandbox.new()
    dnn.models.save(base_net(), box.folder .. "/base.safetensors")
    for name in pairs(COLOURS) do
      write_class("three/train", name, 8)
      write_class("three/val", name, 2)
    end
    write_class("two", "green", 8)
    write_class("two", "red", 8)
  end)
  teardown(function() box:remove() end)

  local function dnnlua(...) return box:run { shell.dnnlua, "--cpu", ... } end

  local function command(model, data, out, ...)
    return dnnlua(
      "finetune",
      "--model",
      model,
      "--data",
      data,
      "--out",
      out,
      "--batch",
      "6",
      "--lr",
      "0.02",
      ...
    )
  end

  local function class_of(run, image)
    return json.decode(dnnlua("predict", "--model", run, "--json", image).out).top[1].class
  end

  local function call(settings)
    settings.model, settings.data =
      settings.model or base_net(), box.folder .. "/" .. (settings.data or "three")
    settings.batch_size, settings.lr, settings.quiet = 6, 0.02, true
    return finetune(settings)
  end

  it("leaves a run that predicts by itself", function()
    local run = command("base.safetensors", "three", "run", "--size", "8x6")
    assert.equal(0, run.status, run.err)
    assert.matches("^top%-1 1%.0000, top%-5 1%.0000, on 6 held%-out images\nworst classes", run.out)
    assert.equal("blue", class_of("run", "three/val/blue/1.png"))
    local model = dnn.models.load(box.folder .. "/run")
    assert.same({ { 3, 6, 8 }, { 10, 10 } }, { model.input_shape, model.preprocessing.patch })
  end)

  it("extends a run from a model that has moved, but not from other weights", function()
    assert.equal(0, command("base.safetensors", "three", "long", "--epochs", "18").status)
    box:write("moved/base.safetensors", box:read "base.safetensors")
    local longer = command("moved/base.safetensors", "three", "long", "--epochs", "20")
    assert.matches("resuming from .* at step 72 of 80", longer.err)
    local other = base_net()
    other.fc.weight:mul_(1.1)
    dnn.models.save(other, box.folder .. "/moved/base.safetensors")
    local refused = command("moved/base.safetensors", "three", "long", "--epochs", "20")
    assert.matches("recipe.size_of_weights was", refused.err)
  end)

  it("splits a set without val, and gives two classes a threshold", function()
    local run =
      command("base.safetensors", "two", "pair", "--val-share", "0.25", "--no-flip", "--no-crop")
    assert.matches("4 of its images are held out", run.err)
    assert.matches("\n  red: recall 1%.000 %(2 of 2%), precision 1%.000\n", run.out)
    assert.matches(
      "ROC%-AUC 1%.0000; suggested threshold: choose red from a probability of 0%.%d+\n",
      run.out
    )
  end)

  it("trains a deploy file on Caffe's raw Datums, and then sees a file's red as theirs", function()
    local datums = {}
    for i = 1, 20 do
      local level = string.char(100 + 5 * i):rep(64)
      local planes = i % 2 == 0 and ("\0"):rep(128) .. level or level .. ("\0"):rep(128)
      datums[i] = records.datum({ 3, 8, 8 }, planes, 1 - i % 2)
    end
    records.lmdb(box.folder .. "/db", datums)
    box:write("deploy.prototxt", DEPLOY)
    box:write("names.txt", "blue\nred\n")
    for _, model in ipairs { "deploy.prototxt", "base.safetensors" } do -- BGR, and RGB
      local run =
        command(model, "db", "from-" .. model:sub(1, 4), "--classes", "names.txt", "--mean", "60")
      assert.equal(0, run.status, run.err)
      assert.equal("red", class_of("from-" .. model:sub(1, 4), "two/red/4.png"))
    end
  end)

  gpu.it_everywhere(it, "is a function too, which can train the head alone", function()
    local score, model = call { head_only = true, epochs = 20 }
    assert.same({ 1, { "blue", "green", "red" } }, { score.accuracy, model.classes })
    for _, path in ipairs { "stem.1.weight", "stem.2.running_mean" } do
      assert.equal(base_net():get(path):tobytes(), model:get(path):tobytes())
    end
  end)

  it("tells an image from its mirror image only without flips", function()
    local left = dnn.range(0, 220, 20):reshape(1, 1, 12):expand(3, 12, 12)
    for i = 1, 12 do
      dnn.image.save(box:write(("ramps/left/%d.png"):format(i), ""), (left + i):to "u8")
      dnn.image.save(box:write(("ramps/right/%d.png"):format(i), ""), (220 - left + i):to "u8")
    end
    local _ <close> = scope.set(io, "stderr", io.tmpfile()) -- the second run is warned of
    local plain = call { data = "ramps", flip = false, crop = false, epochs = 20 }
    assert.is_true(
      plain.loss < 0.2 and call({ data = "ramps", crop = false, epochs = 20 }).loss > 0.4
    )
  end)

  it("trains on the scores from before a closing Softmax", function()
    local score, model = call { model = base_net():add(nn.Softmax(), "softmax"), epochs = 20 }
    assert.same({ 1, "Flatten" }, { score.accuracy, model.softmax.kind })
    box:write("net.cfg", DARKNET)
    assert.equal(0, command("net.cfg", "three", "darknet", "--epochs", "20").status)
    assert.equal("green", class_of("darknet", "three/val/green/1.png"))
  end)

  it("ends a short run with the new images' statistics", function()
    local _ <close> = scope.set(io, "stderr", io.tmpfile()) -- the first test is warned of
    local net = base_net()
    net:get("stem.2.running_mean"):fill_(100)
    call { model = net, epochs = 3 }
    assert.is_true(net:get("stem.2.running_mean"):abs():max():item() < 5)
  end)

  it("keeps the head of a model that has the classes already", function()
    local _, model = call { epochs = 1 }
    local head = model.fc.weight
    assert.equal(head, select(2, call { model = model, epochs = 1 }).fc.weight)
  end)

  it("runs as a copy", function()
    box:write("mine.lua", files.head "scripts/finetune.lua")
    assert.matches("%-%-no%-flip", dnnlua("mine.lua", "--help").out)
    assert.equal("function\n", dnnlua("-e", 'print(type((require "mine")))').out)
    local copy = dnnlua("mine.lua", "--model=base.safetensors", "--data=three", "--out=mine")
    assert.equal(0, copy.status, copy.err)
    local own = dnnlua("finetune", "--model=base.safetensors", "--data=three", "--out=own")
    assert.equal(own.out, copy.out)
    local function head(run) return dnn.models.load(box.folder .. run).fc.weight:tobytes() end
    assert.equal(head "/own", head "/mine")
  end)

  it("says what is wrong before it trains", function()
    write_class("one", "red", 2)
    for _, case in ipairs {
      { 1, "^dnnlua: nothing: no such file or folder\n$", "nothing" },
      { 1, "one has one class", "one" },
      { 1, 'did you mean "stem"', "three", "--freeze", "stam" },
      { 2, '"0" is not a whole number of 1 or more', "three", "--epochs", "0" },
    } do
      local run = command("base.safetensors", case[3], "never", table.unpack(case, 4))
      assert.equal(case[1], run.status)
      assert.matches(case[2], run.err)
    end
    assert.is_nil(files.kind(box.folder .. "/never"))
    assert.matches("%-%-out is the data's folder", command("base.safetensors", "two", "./two/").err)
  end)

  it("resumes a run that lies among the class folders", function()
    write_class("here", "green", 4)
    write_class("here", "red", 4)
    for epochs = 1, 2 do
      local run = command("base.safetensors", "here", "here/run", "--epochs", tostring(epochs))
      assert.equal(0, run.status, run.err)
    end
  end)

  it("says so if the model takes only its own size", function()
    local net = nn.Sequential { nn.Flatten(), nn.Linear(3 * 4 * 4, 2) }
    net.input_shape = { 3, 4, 4 }
    local settings = { model = net, size = { 6, 8 } }
    assert.error_matches(function() call(settings) end, "made for 4x4, and does not take 8x6")
  end)

  it("prints enough of a threshold that is near 1", function()
    local set = dnn.data.tensors(dnn.tensor { { 0, 9 }, { 0, 11 } }, { 1, 2 })
    local shown = tostring(dnn.evaluate(nn.Identity(), set)):match "probability of (.*)"
    local odds = math.log(shown / (1 - shown))
    assert.is_true(odds > 9.01 and odds < 11.01)
  end)

  it("lists the worst classes first, with what they are taken for", function()
    local scores = dnn.tensor { { 1, 0, 0 }, { 0, 0, 1 }, { 0, 0, 1 }, { 0, 0, 1 } }
    local set = dnn.data.tensors(scores, { 1, 1, 2, 3 }, { classes = { "a", "b", "c" } })
    assert.equal(
      "top-1 0.5000, top-5 1.0000, on 4 held-out images\nworst classes:\n"
        .. "  b: recall 0.000 (0 of 1), precision 0.000, most often taken for c\n"
        .. "  a: recall 0.500 (1 of 2), precision 1.000, most often taken for c\n"
        .. "top-1 is from 0.150 to 0.850 with 95% confidence; the classes' mean recall is 0.5000",
      tostring(dnn.evaluate(nn.Identity(), set))
    )
  end)
end)
