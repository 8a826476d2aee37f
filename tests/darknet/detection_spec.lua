-- Suppression, mAP, anchors and drawing, and a detector written in Lua.
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local precision = require "dnnlua.task.detect.average_precision"
local support = require "tests.darknet.support"

local detection, nn = dnn.detection, dnn.nn

local function field(name, items)
  local values = {}
  for i, item in ipairs(items) do
    values[i] = item[name]
  end
  return values
end

describe("dnn.detection", function()
  local on_cpu, everywhere = gpu.declare(it)
  local box

  setup(function() box = support.sandbox() end)
  teardown(function() box:remove() end)

  everywhere("suppresses within a class, and only by boxes that stay", function()
    local boxes = dnn.tensor { { 0, 0, 4, 1 }, { 1, 0, 4, 1 }, { 2, 0, 4, 1 }, { 9, 0, 1 / 0, 1 } }
    local scores = dnn.tensor { { 0.9, 0.2 }, { 0.8, 0.85 }, { 0.7, 0 / 0 }, { 1, 1 } }
    local found = detection.nms(boxes, scores)
    assert.same({ { 0, 1, 2 }, { 1, 2, 1 } }, { field("x", found), field("class", found) })
    -- Neighbours have an IoU of 0.6, less (1 / 26) ^ beta.
    assert.equal(3, #detection.nms(boxes, scores, { beta = 0.6 }))
    assert.equal(4, #detection.nms(boxes, scores, { beta = 0.5 }))
  end)

  it("ties a detection to its best truth, and averages the best precisions", function()
    local function at(x, score) return { class = 1, x = x, y = 0, w = 1, h = 1, score = score } end
    local function score(points)
      local tally = precision.tally(
        { "a", "none" },
        { iou = 0.5, threshold = 0.55, points = points }
      )
      -- The second detection would fit the second truth too, but gets no second choice.
      tally:add({ at(0, 0.9), at(0.1, 0.8), at(5, 0.6) }, { at(0), at(0.3), at(5) })
      tally:add({ at(9, 0.7), at(0, 0.5) }, { at(0) })
      return tally:score()
    end
    -- Right, wrong, wrong, right, right, of four truths.
    local whole = score(0)
    assert.near((1 + 0.6 + 0.6) / 4, whole.classes[1].ap, 1e-12)
    assert.near(whole.classes[1].ap / 2, whole.map, 1e-12)
    assert.same(
      { 2, 2, 0.5, 0.5 },
      { whole.true_positives, whole.false_positives, whole.recall, whole.iou }
    )
    assert.near((3 * 1 + 5 * 0.6) / 11, score(11).classes[1].ap, 1e-12)
  end)

  on_cpu("fits anchors to the boxes", function()
    box.picture("sizes/a.png", (support.scene(1)))
    box:write(
      "sizes/a.txt",
      "0 .5 .5 .09 .2\n0 .5 .5 .11 .2\n0 .5 .5 .1 .2\n0 .5 .5 .8 .4\n0 .5 .5 .8 .6"
    )
    local set = dnn.data.boxes(box.path "sizes", { classes = 1 })
    local anchors, iou = detection.anchors(set, { count = 2, size = { 50, 100 } })
    assert.same({ { 10, 10 }, { 80, 25 } }, anchors)
    assert.near((0.9 + 10 / 11 + 1 + 0.8 + 25 / 30) / 5, iou, 1e-6)
    expect.fails(
      "5 boxes are too few for 6 anchors",
      detection.anchors,
      set,
      { count = 6, size = 64 }
    )
  end)

  on_cpu("draws a frame and a caption, also for a box that leaves the image", function()
    local found = {
      { class = 1, name = "é", score = 1, x = 0.5, y = 0.625, w = 0.5, h = 0.5 },
      { class = 2, score = 0.5, x = 1e30, y = 2, w = 1, h = 1 },
    }
    local drawn = detection.draw(dnn.full({ 1, 64, 64 }, 1, { dtype = "u8" }), found):max(1)
    local row = drawn[40]
    assert.same({ 1, 1 }, { row[16]:item(), row[18]:item() })
    assert.is_true(row[17]:item() > 128 and row[49]:item() > 128)
    -- The caption starts with an e.
    expect.holds({
      { 0, 1, 1, 1, 0 },
      { 1, 0, 0, 0, 1 },
      { 1, 1, 1, 1, 1 },
      { 1, 0, 0, 0, 0 },
      { 0, 1, 1, 1, 1 },
    }, drawn[{ { 18, 22 }, { 18, 22 } }]:eq(0))
  end)

  everywhere("trains a net of the user's own, which still detects after it was stored", function()
    dnn.seed(1)
    local train = dnn.data.boxes(box.scenes("train", 1, 48), { classes = { "red", "green" } })
    local valid = dnn.data.boxes(box.scenes("valid", 101, 116), { classes = train.classes })
    local aug, net = dnn.data.augment, nn.Sequential()
    train:augment { aug.jitter { share = 0.15 }, aug.resize { size = 32 }, aug.flip() }
    for _, inputs in ipairs { 3, 16, 16 } do
      net:add {
        nn.Conv2d(inputs, 16, 3, { stride = 2, pad = 1, bias = false }),
        nn.BatchNorm(16),
        nn.ReLU(),
      }
    end
    local anchors = detection.anchors(train, { count = 1, size = 32 })
    net:add {
      nn.Conv2d(16, 7, 3, { pad = 1 }),
      detection.Yolo {
        classes = 2,
        anchors = anchors,
        stride = 8,
        iou_loss = "ciou",
        iou_normalizer = 0.2,
      },
    }
    local optimizer, out =
      dnn.optim.Adam(net, { lr = dnn.schedule.one_cycle(0.02) }),
      box.path(("run-%s"):format(dnn.device():name()))
    local result = dnn
      .Solver({
        net = net,
        train = train,
        test = valid,
        test_every = 300,
        checkpoint_every = 300,
        optimizer = optimizer,
        batch_size = 16,
        steps = 300,
        out = out,
        quiet = true,
      })
      :run()
    assert.is_true(detection.evaluate(net, valid).map > 0.9)

    assert.near(detection.evaluate(net, valid).map, dnn.evaluate(net, valid).map50, 1e-2)
    assert.near(result.map, dnn.evaluate(net, valid).map, 1e-2)

    local best = detection.detect(dnn.models.load(out), box.path "valid/101_green.png")[1]
    assert.equal("green", best.name)
    expect.close(valid:labels()[1][1], { best.class, best.x, best.y, best.w, best.h }, 0.06)
  end)
end)
