-- The tasks "segment" and "detect": their backbones and scores, and a run from data to prediction.
local Sandbox = require "tests.runner.sandbox"
local UNet = require "dnnlua.task.segment.unet"
local anchor_free = require "dnnlua.task.detect.anchor_free"
local backbone_of = require "dnnlua.task.dense.backbone"
local coco = require "dnnlua.task.detect.coco_score"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local finetune = require "dnnlua.finetune"
local gpu = require "tests.support.gpu"
local json = require "dnnlua.util.json"
local scenes = require "tests.dense.scenes"
local scope = require "dnnlua.util.scope"
local zoo = require "dnnlua.zoo"
local nn = dnn.nn

describe("a backbone", function()
  for _, case in ipairs {
    { "mobilenetv3_small_050", "act1 blocks.0 blocks.1 blocks.3 blocks" },
    { "vit_tiny_patch16_224", "patch_embed norm", { depth = 1 } },
  } do
    it("has the stages of " .. case[1] .. ", and no classifier", function()
      dnn.use "cpu"
      local net = zoo.build(case[1], case[3])
      local backbone = backbone_of(net, { 3, 256, 320 }, 1)
      assert.equal(case[2], table.concat(backbone.features.paths, " "))
      assert.same({}, net:parameters(zoo.head(case[1])))
    end)
  end
end)

describe("the anchor-free head", function()
  for _, case in ipairs {
    { "mobilenetv3_small_050" },
    { "vit_tiny_patch16_224", { depth = 1, embed_dim = 8, num_heads = 2 } },
  } do
    it("has grids up to cells of 32 pixels on " .. case[1], function()
      dnn.use "cpu"
      local net, shapes = anchor_free.Detector(zoo.build(case[1], case[2]), { 3, 64, 96 }, 3), {}
      for i, grid in ipairs { net:eval()(dnn.zeros(1, 3, 64, 96)) } do
        shapes[i] = table.concat(grid.shape, "x", 2)
      end
      assert.same({ "7x16x24", "7x8x12", "7x4x6", "7x2x3" }, shapes)
    end)
  end

  it("has the same grids at a size that every halving rounds up", function()
    dnn.use "cpu"
    local net, heights = anchor_free.Detector(zoo.build "resnet18", { 3, 65, 65 }, 1), {}
    for i, grid in ipairs { net:eval()(dnn.zeros(1, 3, 65, 65)) } do
      heights[i] = grid:size(3)
    end
    assert.same({ 17, 9, 5, 3 }, heights)
  end)

  it("teaches a large box to the coarse grid that fits it, and a small one to the fine", function()
    dnn.use "cpu"
    local function grid(cells, size)
      local places = (dnn.range(1, cells) - 0.5) / cells
      local planes = dnn.full({ 1, 5, cells, cells }, size)
      planes[1][1]:copy_(places:reshape(1, -1):expand(cells, cells))
      planes[1][2]:copy_(places:reshape(-1, 1):expand(cells, cells))
      planes[1][5]:fill_(-20)
      return dnn.parameter(planes)
    end
    local function learners(size)
      local grids, truths =
        { grid(32, 0.125), grid(8, 0.5) }, dnn.tensor { { { 1, 0.5, 0.5, size, size } } }
      anchor_free.loss(grids, truths, { net = {} }):backward()
      local function count(i) return grids[i].grad[1][5]:lt(-0.01):sum():item() end
      return count(1), count(2)
    end
    local fine, coarse = learners(0.125)
    assert.is_true(fine >= 10 and coarse == 0)
    fine, coarse = learners(0.5)
    assert.is_true(fine == 0 and coarse >= 10)
  end)
end)

describe("a backbone's low-rank adapters", function()
  it("are merged when its saved model is exported", function()
    dnn.use "cpu"
    local small = { depth = 1, embed_dim = 8, num_heads = 2, img_size = 32, num_classes = 0 }
    local net = UNet(zoo.build("vit_tiny_patch16_224", small), { 3, 32, 32 }, 2)
    for _, up in ipairs(dnn.models.add_lora(net, 2):parameters "*lora_up") do
      up:uniform_(-1, 1)
    end
    local box, x = Sandbox.new(), dnn.rand(1, 3, 32, 32)
    local _ <close> = scope.defer(function() box:remove() end)
    dnn.models.save(net, box.folder .. "/run.safetensors")
    local stored = dnn.models.load(box.folder .. "/run.safetensors")
    local merged = dnn.models.load(dnn.models.export(stored, box.folder .. "/out.safetensors")[1])
    assert.same({ 4, 0 }, { #stored:parameters "*lora_up", #merged:parameters "*lora_up" })
    expect.close(net:eval()(x), merged:eval()(x), 1e-4)
  end)
end)

describe("COCO's score", function()
  local function box(class, x, score)
    return { class = class, x = x, y = 0.5, w = 0.1, h = 0.1, score = score }
  end

  it(
    "gives a box its second choice, spares crowds, and leaves out classes without boxes",
    function()
      local truths = { box(1, 0.1), box(1, 0.12), box(-1, 0.5) }
      local found =
        { box(1, 0.5, 0.9), box(1, 0.1, 0.8), box(1, 0.9, 0.7), box(1, 0.1, 0.6), box(2, 0.1, 0.5) }
      local score = coco.score({ coco.match(found, truths) }, { "a", "b" })
      local both, one = (51 + 50 * 2 / 3) / 101, 51 / 101 -- The second choice has an IoU of 2/3.
      assert.near(both, score.map50, 1e-12)
      assert.near((4 * both + 6 * one) / 10, score.map, 1e-12)
      assert.is_nil(score.classes[2].ap)
    end
  )
end)

describe("a dense task", function()
  local box, root, quiet
  setup(function()
    dnn.use "cpu"
    box = Sandbox.new()
    root = box.folder
    for _, set in ipairs { "masked", "boxed" } do
      scenes.images(("%s/%s/images"):format(root, set), 1, 12)
    end
    scenes.masks(root .. "/masked/masks", 1, 12)
    box:write("masked/classes.txt", "background\nred\ngreen")
    scenes.voc(root .. "/boxed/annotations", 1, 12)
  end)
  teardown(function() box:remove() end)
  before_each(function() quiet = scope.set(io, "stderr", io.tmpfile()) end)
  after_each(function() local _ <close> = quiet end)

  local function fit(data, out, epochs)
    dnn.seed(1)
    local net = nn.Sequential {
      nn.Conv2d(3, 8, 4, { stride = 4 }),
      nn.GlobalAvgPool(),
      nn.Flatten(),
      nn.Linear(8, 5),
    }
    net.input_shape, net.class_count = { 3, 8, 8 }, 5
    out = ("%s/%s-%s"):format(root, out, dnn.device():name())
    local given =
      { model = net, data = root .. data, out = out, size = { 24, 32 }, epochs = epochs }
    given.batch_size, given.lr, given.val_share, given.crop, given.flip, given.quiet =
      3, 0.005, 0.25, false, false, true
    given.head_lr = given.lr
    local score = finetune(given)
    local shown = json.decode(box:read(out:sub(#root + 2) .. "/details.json")).test
    assert.equal(1, #shown.curves)
    return score, dnn.models.load(out), shown
  end

  it("goes on from a trained model at that model's size", function()
    dnn.use "cpu"
    for _, data in ipairs { "/masked", "/boxed" } do
      local _, model = fit(data, data:sub(2) .. "-first", 1)
      local out = root .. data .. "-second"
      finetune { model = model, data = root .. data, out = out, epochs = 1, quiet = true }
      assert.same({ 3, 24, 32 }, dnn.models.load(out).input_shape)
    end
  end)

  it("counts a mask's pixels by class, without the void ones", function()
    dnn.use "cpu"
    local found = dnn
      .tensor({ { { 1, 1, 2, 2, 3 } } }, { dtype = "i32" })
      :one_hot(4)
      :permute(1, 4, 2, 3)
    local task, truth = dnn.task.get "segment", dnn.tensor { { { 1, 2, 2, 2, 0 } } }
    local context = { mistakes = 0 }
    local score = task.score(
      { task.condense(task.measure(found:to "f32", truth, context)[1], context) },
      context
    )
    expect.close(
      { (1 / 2 + 2 / 3) / 2, (2 / 3 + 4 / 5) / 2, 3 / 4 },
      { score.mean_iou, score.dice, score.pixel_accuracy },
      1e-9
    )
    local scores = dnn.parameter(dnn.randn(1, 4, 1, 5))
    task.loss(scores, truth, context):backward()
    expect.holds({ 0, 0, 0, 0 }, scores.grad[{ 1, {}, 1, 5 }])
  end)

  gpu.it_everywhere(it, "learns masks, and predicts a large image by tiles", function()
    local score, model, shown = fit("/masked", "segment", 8)
    assert.is_true(shown.worst[1].is_comparison)
    assert.is_true(score.mean_iou > 0.85, score.mean_iou)
    assert.is_true(dnn.evaluate(model, root .. "/masked").mean_iou > 0.85)
    local pixels, mask = scenes.draw(13)
    dnn.image.save(root .. "/large.png", pixels:tile(1, 2, 3))
    local labels = dnn.segmentation.segment(model, root .. "/large.png")
    assert.is_true(labels:eq(mask:tile(1, 2, 3)[1] + 1):to("f32"):mean():item() > 0.93)
    dnn.image.save(root .. "/strip.png", pixels:tile(1, 1, 3):slice(2, 1, 20))
    labels = dnn.segmentation.segment(model, root .. "/strip.png")
    assert.is_true(
      labels:eq(mask:tile(1, 1, 3)[1]:slice(1, 1, 20) + 1):to("f32"):mean():item() > 0.9
    )
    assert.equal(12, dnn.task.predict(model, { root .. "/large.png" })[1].tiles)
    assert.equal(1, dnn.task.predict(model, { root .. "/large.png" }, { window = 999 })[1].tiles)
  end)

  it("turns back the boxes that it finds in a mirrored image", function()
    dnn.use "cpu"
    local net = nn.Sequential { function(x) return x:reshape(1, 1, 5) end }
    local x = dnn.tensor({ 0.3, 0.5, 0.1, 0.2, 0.9 }):reshape(1, 1, 1, 5)
    net.task = "detect"
    assert.equal(1, #dnn.detection.detect(net, x)[1])
    local own, mirrored = table.unpack(dnn.detection.detect(net, x, { tta = true })[1])
    expect.close({ 0.3, 0.1, 0.2, 0.3 }, { own.x, mirrored.x, mirrored.y, mirrored.score }, 1e-6)
  end)

  gpu.it_everywhere(it, "learns boxes", function()
    local score, model = fit("/boxed", "detect", 20)
    assert.is_true(score.map50 > 0.9, score.map50)
    local set = dnn.data.open(root .. "/boxed", { classes = { "red", "blue", "green" } })
    local _, again = dnn.models.adapt(model:clone(), set)
    assert.equal("backbone.features.net.1.weight", select(2, again:parameters())[1])
    assert.equal(4 + 3, again(dnn.zeros(2, 3, 24, 32)):size(2))
    local path = root .. "/boxed/images/1.png"
    for _, found in ipairs { table.unpack(dnn.task.predict(model, { path })[1].boxes, 1, 2) } do
      local wanted = scenes.boxes(1)[found.class == "red" and 1 or 2]
      expect.close(
        { table.unpack(wanted, 2) },
        { found.left, found.top, found.width, found.height },
        0.2
      )
    end
  end)
end)
