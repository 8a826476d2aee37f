-- The options of [net] that change training: mixing, blur, noise, Adam and the average of weights.
local blur = require "dnnlua.interop.darknet.blur"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local mixing = require "dnnlua.interop.darknet.mixing"
local support = require "tests.darknet.support"

local COUNT = 32

local function settings(keys)
  return support.net("[net] width=8 height=8 channels=1 " .. keys .. " [avg]").definition.settings
end

describe("Darknet's augmentation", function()
  local _, everywhere = gpu.declare(it)
  local box, list

  setup(function()
    box = support.sandbox()
    list = box.scenes("scenes", 1, 16)
  end)
  teardown(function() box:remove() end)

  local function scenes(step)
    return dnn.data.boxes(list, { classes = 2 }):augment({ step }):batches { size = 16 }()
  end

  for _, case in ipairs { { "mixup=1", 2 }, { "cutmix=1", 2 }, { "mosaic=1", 4 } } do
    everywhere("mixes labels as it mixes pixels, with " .. case[1], function()
      local classes = dnn.range(1, COUNT)
      local images = classes:reshape(COUNT, 1, 1, 1) * dnn.ones(1, 1, 20, 20)
      local set = dnn.data.tensors(images:to "f32", classes:to "i32")
      local x, targets =
        set:augment({ mixing.for_classifier(settings(case[1])) }):batches { size = COUNT }()
      expect.close(x:mean { 2, 3, 4 }, (targets * classes):sum(2), 1e-4)
      local parts = targets:gt(0):sum(2)
      assert.same({ 1, case[2] }, { parts:min():item(), parts:max():item() })
    end)
  end

  everywhere("keeps the boxes of both images that a detector's mixup joins", function()
    local plain, own = scenes()
    local x, boxes = scenes(mixing.for_detector(settings "mixup=1", 200))
    local is_mixed = boxes[{ {}, 2, 1 }]:gt(0):reshape(-1, 1, 1, 1)
    assert.is_true(is_mixed:any():item() ~= 0 and is_mixed:all():item() == 0)
    expect.close(is_mixed:where((plain + plain:roll(-1, 1)) / 2, plain), x, 1e-6)
    expect.close(is_mixed:flatten(3):where(own:roll(-1, 1), 0), boxes:slice(2, 2, 2), 1e-6)
  end)

  everywhere("blurs as OpenCV's GaussianBlur does, up to the edges", function()
    local x = dnn.zeros(2, 1, 1, 12)
    x[{ {}, 1, 1, 2 }] = 100
    local blurred = blur.gaussian(x * dnn.ones(12, 1), dnn.tensor({ 11, 0 }):reshape(2, 1, 1, 1))
    expect.close(
      { 35.4, 32.22, 24.21, 14.88, 7.393, 2.714, 0.8812, 0 },
      blurred[{ 1, 1, 3, { 1, 8 } }],
      1e-3
    )
    expect.close(x[{ 2, 1, 1 }], blurred[{ 2, 1, 3 }], 0)
  end)

  everywhere("spares the boxes when it blurs the background", function()
    local plain, boxes = scenes()
    local changes = (scenes(blur.step(settings "blur=1", true)) - plain):abs():gt(1e-4)
    local _, cx, cy, w, h = table.unpack(boxes:reshape(16, 5, 1, 1):split(1, 2))
    local middles = dnn.range(0.5, 32) / 32
    local is_inside = (middles - cx):abs():lt(w / 2) * (middles:unsqueeze(2) - cy):abs():lt(h / 2)
    assert.equal(0, (changes * is_inside):sum():item())
    local blurred = changes:max({ 2, 3, 4 }):sum():item()
    assert.is_true(blurred > 0 and blurred < 16)
  end)

  everywhere("adds noise that only brightens", function()
    local noise = scenes(blur.noise_step(settings "gaussian_noise=20")) - scenes()
    assert.equal(0, noise:min():item())
    assert.near(20 / 255 / math.sqrt(2 * math.pi), noise:mean({ 2, 3, 4 }):max():item(), 0.004)
  end)
end)

describe("a detector's job with slips", function()
  local box

  setup(function()
    box = support.sandbox()
    box.scenes("train", 1, 4)
    box:write("obj.data", "train=train.txt\nvalid=train.txt")
    box:write(
      "net.cfg",
      support.cfg [[[net] batch=4 max_batches=2 width=8 height=8 channels=3 saturation=0 exposure=0
        [conv] filters=7 activation=linear [yolo] classes=2 anchors=4,4]]
    )
  end)
  teardown(function() box:remove() end)

  it("trains past them, with one warning for each kind", function()
    box:write("train.txt", "train/gone.png\n" .. box:read "train.txt")
    box:write("train/1_green.txt", "2 .5 .5 .2 .2\nred\n" .. box:read "train/1_green.txt")
    box:write("train/2_red.png", "")
    local log, notes = box.output { "detector", "train", "obj.data", "net.cfg" }
    assert.matches("\n *2: %d+%.%d+", log)
    for _, wanted in ipairs {
      "net.cfg:7: as in Darknet, saturation=0",
      "net.cfg:8: as in Darknet, exposure=0",
      "missing images are left out %(1%); the first: train.txt:1:",
      "bad labels are left out %(2%); the first: train/1_green.txt:1:",
      "skipped 1 bad example of train.txt; the first: train/2_red.png",
    } do
      assert.equal(1, select(2, notes:gsub(wanted, "")), notes)
    end
    box.output { "detector", "valid", "obj.data", "net.cfg", "backup/net_final.weights" }
    local results = box:read "results/comp4_det_test_0.txt"
    expect.contains(results, "4_red ")
    assert.is_nil(results:find "2_red ")
  end)

  it("trains with YOLOv4's rarer keys, and names those that it goes without", function()
    box:write("rare.data", "train=train.txt\ndifficult=hard.txt")
    box:write(
      "rare.cfg",
      support.cfg [[[net] batch=4 subdivisions=2 max_batches=3 width=8 height=8 channels=3
        adversarial_lr=1 attention=1 dynamic_minibatch=1 [conv] filters=4 cbn=1 [dropout] dropblock=1
        [conv] filters=7 activation=linear [yolo] classes=2 anchors=4,4]]
    )
    local log, notes = box.output { "detector", "train", "rare.data", "rare.cfg" }
    assert.matches("\n *3: %d+%.%d+", log)
    expect.contains(notes, "rare.cfg:10: dynamic_minibatch is ignored")
    expect.contains(notes, "rare.cfg:13: with cbn, each subdivision is normalised alone")
    local scoring =
      box.try { "detector", "map", "rare.data", "rare.cfg", "backup/rare_final.weights" }
    expect.contains(scoring.err, "rare.data:2: scores with difficult= are not supported")
  end)

  it("stops if it has no image or no box left", function()
    box:write("few.data", "train=few.txt")
    box:write("train/3_green.txt", "1 16 16 10 10\n")
    for image, wanted in pairs { gone = "few.txt:1: there is no file", ["3_green"] = "x is 16" } do
      box:write("few.txt", ("train/%s.png"):format(image))
      local outcome = box.try { "detector", "train", "few.data", "net.cfg" }
      expect.contains(outcome.err, wanted)
      assert.equal(1, outcome.status)
    end
  end)
end)

describe("Darknet's solver", function()
  local box

  setup(function()
    box = support.sandbox()
    box.scenes("train", 1, 2)
    box:write("obj.names", "red\ngreen\n")
  end)
  teardown(function() box:remove() end)

  -- Gives a function from a backup's suffix to its first layer's weights.
  local function train(name, keys, every)
    local body =
      " batch=2 width=4 height=4 channels=3 [conv] filters=2 activation=linear [avg] [soft]"
    box:write(name .. ".cfg", support.cfg("[net] " .. keys .. body))
    box:write("obj.data", "train=train.txt\nlabels=obj.names\nsavelast=2000\nsaveweights=" .. every)
    box.output { "classifier", "train", "obj.data", name .. ".cfg" }
    return function(suffix)
      local weights = box.path(("backup/%s_%s.weights"):format(name, suffix))
      return dnn.models.load(box.path(name .. ".cfg"), weights)[0].conv.weight:detach()
    end
  end

  it("trains on a JPEG that is cut off, with one warning", function()
    box.picture("red/cut.jpg", (support.scene(2)))
    box:write("red/cut.jpg", box:read("red/cut.jpg"):sub(1, -40))
    box:write("cut.txt", "red/cut.jpg\ntrain/1_green.png\n")
    box:write("cut.data", "train=cut.txt\nlabels=obj.names")
    box:write(
      "cut.cfg",
      support.cfg "[net] batch=2 max_batches=12 width=4 height=4 channels=3 [conn] output=2 [soft]"
    )
    local _, notes = box.output { "classifier", "train", "cut.data", "cut.cfg" }
    assert.equal(1, select(2, notes:gsub("cut.jpg is a damaged JPEG", "")))
  end)

  it("moves each weight by the rate with adam=1 and no memory", function()
    local after = train("adam", "adam=1 B1=0 B2=0 eps=0 learning_rate=.125 max_batches=2", 1)
    expect.close(dnn.full({ 2, 3, 1, 1 }, 0.125), (after(2) - after(1)):abs(), 1e-5)
  end)

  it("takes up the average of the weights 1,000 iterations before the end", function()
    -- With an alpha of 1, the average stays as it was half way through.
    local after = train("ema", "ema_alpha=1 learning_rate=.1 max_batches=2004", 1004)
    assert.equal(after("ema"):tobytes(), after(1004):tobytes())
    assert.are_not.equal(after("ema"):tobytes(), after("last"):tobytes())
  end)
end)
