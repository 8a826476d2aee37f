-- Data sets with boxes, and their augmentation.
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local mosaic = require "dnnlua.interop.darknet.mosaic"
local sorted = require "tests.support.sorted"
local support = require "tests.darknet.support"
local trace = require "dnnlua.graph.trace"

local aug = dnn.data.augment

describe("a set with boxes", function()
  local on_cpu, everywhere = gpu.declare(it)
  local box, list

  setup(function()
    box = support.sandbox()
    list = box.scenes("scenes", 1, 8)
  end)
  teardown(function() box:remove() end)

  local function with_labels(text, folder)
    box.picture((folder or "one") .. "/a.png", (support.scene(1)))
    box:write((folder or "one") .. "/a.txt", text)
    return dnn.data.boxes(box.path(folder or "one"), { classes = { "red", "green" } })
  end

  on_cpu("clips a box whose numbers are a little out of range", function()
    local labels = with_labels("0 0.4 0.499 0.4 1.0025\n1 1.05 0.5 0.3 0.5"):labels()
    expect.close({ 1, 0.4, 0.5, 0.4, 1, 2, 0.95, 0.5, 0.1, 0.5 }, labels:flatten(), 1e-6)
  end)

  on_cpu("reads labels however they were saved", function()
    local wanted = { { { 1, 0.5, 0.25, 0.5, 0.5 }, { 2, 0.75, 0.5, 0.125, 1 } } }
    for _, text in ipairs {
      "0 0.5 0.25 0.5 0.5\n1 0.75 0.5 0.125 1\n",
      "\u{feff}\r\n0\t.5\t.25\t.5\t5e-1 \r\n\r\n# a note\r\n1.0 0.75 0.5 0.125 1.0",
      "0,0.5,0.25,0.5,0.5\r1, 0.75, 0.5, 0.125, 1",
      "0 0,5 0,25 0,5 0,5\n1;0,75;0,5;0,125;1",
    } do
      expect.holds(wanted, with_labels(text):labels())
    end
    expect.holds({ { { 0, 0, 0, 0, 0 } } }, with_labels("\r\n"):labels())
  end)

  on_cpu("names the file and line of each bad label", function()
    expect.fails(
      "a.txt:2: class 2, but there are 2 classes (0 to 1)",
      with_labels,
      "\n2 .5 .5 .1 .1"
    )
    expect.fails("a.txt:1: class -1, but", with_labels, "-1 .5 .5 .1 .1")
    expect.fails(
      "a.txt:2: w is 140, but a box is given in shares",
      with_labels,
      "9\n0 .5 .5 140 .1"
    )
    expect.fails('a.txt:1: expected "class x y w h", not 6 fields', with_labels, "0 .5 .5 .1 .1 .9")
    expect.fails('a.txt:1: class is "red", which is not a number', with_labels, "red .5 .5 .1 .1")
    box:write("lost.txt", "scenes/1_green.png\nscenes/none.png\n")
    expect.fails(
      "lost.txt:2: there is no file scenes/none.png",
      dnn.data.boxes,
      box.path "lost.txt",
      { classes = 2 }
    )
  end)

  it("finds labels in their own folder, and takes an image without any as background", function()
    for _, name in ipairs { "voc/JPEGImages/a.png", "voc/images/b.png", "voc/images/c.png" } do
      box.picture(name, (support.scene(1)))
    end
    box:write("voc/labels/a.txt", "0 .5 .5 .5 .5")
    box:write("voc/labels/b.txt", "1 .5 .5 .5 .5\n1 .5 .5 0 .5")
    local code =
      "print(table.unpack(dnn.data.boxes('voc', { classes = 2 }):labels()[{ {}, 1, 1 }]:totable()))"
    local out, err = box.output { "-e", code }
    assert.equal("1.0\t2.0\t0.0\n", out)
    expect.contains(err, "count as background (1); the first: voc/images/c.png")
    expect.contains(err, "without an area are left out (1); the first: voc/labels/b.txt:2")
  end)

  -- The block is the only part of a scene whose blue is dark, and the fill is light.
  local function expect_on_blocks(x, boxes)
    local height, width = x:size(3), x:size(4)
    for i, rows in ipairs(boxes:totable()) do
      local is_block, row = x[{ i, 3 }]:lt(70 / 255):to "f32", rows[1]
      for axis, side in ipairs { width, height } do
        local covered = is_block:max(axis)
        local length = covered:sum():item()
        assert.near(length, row[axis + 3] * side, 2.5)
        if length > 2 then
          assert.near(
            (covered * dnn.range(0.5, side)):sum():item() / length,
            row[axis + 1] * side,
            1.5
          )
        end
      end
    end
  end

  for name, steps in sorted {
    jitter = {
      aug.jitter { share = 0.3, scale = { 0.8, 1.4 } },
      aug.resize { size = { 40, 24 } },
      aug.flip(),
    },
    ["a crop, and padding around it"] = {
      aug.random_crop { size = 20 },
      aug.pad { pixels = 6 },
      aug.flip { vertical = true },
    },
    letterbox = { aug.letterbox { size = { 24, 48 } }, align_corners = true },
    ["a turn"] = { aug.pad { pixels = 8 }, aug.rotate { degrees = { 90, 90 } } },
  } do
    everywhere("has them follow " .. name, function()
      steps.fill = 200
      for _, resident in ipairs { true, false } do
        local set = dnn.data.boxes(list, { classes = 2, resident = resident }):augment(steps)
        expect_on_blocks(set:batches { size = 8, shuffle = true }())
      end
    end)
  end

  on_cpu("drops a box that a crop leaves less than a pixel of", function()
    local set =
      with_labels("0 .1 .5 .32 .5\n1 .5 .5 .25 1", "two"):augment { aug.center_crop { size = 16 } }
    expect.close(
      { { 0, 0, 0, 0, 0 }, { 2, 0.5, 0.5, 0.5, 1 } },
      select(2, set:batches { size = 1 }()),
      1e-6
    )
    expect.fails("mixup cannot mix images that have boxes", set.augment, set, { aug.mixup() })
    expect.fails("jitter needs a resize", set.augment, set, { aug.jitter { share = 0.1 } })
  end)

  everywhere("has them follow the parts of a mosaic", function()
    local set = dnn.data.boxes(list, { classes = 2 }):augment { mosaic(200) }
    local x, boxes = set:batches { size = 8, shuffle = true }()
    local class, cx, cy, w, h = table.unpack(boxes:reshape(8, -1, 5, 1, 1):split(1, 3))
    local middles = dnn.range(0.5, 32) / 32
    local is_inside = (middles - cx):abs():lt(w / 2) * (middles:unsqueeze(2) - cy):abs():lt(h / 2)
    for channel = 1, 2 do
      local is_block = x:slice(2, channel, channel):gt(200 / 255)
      assert.same(is_block:totable(), (is_inside * class:eq(channel)):max(2):totable())
    end
    local counts = class:gt(0):sum { 2, 3, 4, 5 }
    assert.is_true(counts:max():item() > 2)

    local _, few = set:augment({ mosaic(2) }):batches { size = 8, shuffle = true, epoch = 1 }()
    for i, rows in ipairs(boxes:totable()) do
      local wanted = {}
      for _, row in ipairs(rows) do
        if row[1] > 0 then table.insert(wanted, row) end
      end
      local none = { 0, 0, 0, 0, 0 }
      expect.holds({ wanted[1] or none, wanted[2] or none }, few[i])
    end
  end)

  everywhere("changes size from batch to batch, with one trace for each size", function()
    for _, resident in ipairs { true, false } do
      local set = dnn.data.boxes(list, { classes = 2, resident = resident })
      set
        :augment({ aug.resize { size = 32 } })
        :multiscale { sizes = { 16, { 48, 40 }, 24 }, every = 2 }
      local traces, heights = 0, {}
      local prepare = dnn.compile(function(raw)
        trace.outside(function() traces = traces + 1 end) -- or each run would repeat it
        return set:prepare(raw)
      end)
      local next_raw = set:feed { size = 2, shuffle = true, wrap = true }
      for i = 1, 24 do
        local x, boxes = prepare(next_raw())
        heights[i] = x:size(3)
        if i % 8 == 0 then expect_on_blocks(x, boxes) end
        assert.equal(heights[i - (i - 1) % 2], heights[i])
      end
      assert.equal(48, heights[1])
      assert.equal(3, traces)
      assert.equal(
        heights[8],
        set:batches { size = 2, shuffle = true, wrap = true, start = 14 }():size(3)
      )
      assert.equal(32, set:batches { size = 2 }():size(3))
    end
  end)
end)

describe("augmentation", function()
  local on_cpu = gpu.declare(it)

  local function augmented(levels, steps)
    local pixels = dnn.tensor({ levels }, { dtype = "u8" })
    local set = dnn.data.tensors(pixels:expand(64, table.unpack(pixels.shape, 2)), dnn.zeros(64))
    return (set:augment(steps):normalize({}):batches { size = 64 }())
  end

  on_cpu("can keep the corners' centres, and repeat the edges", function()
    local row = { { { 0, 90 } } }
    expect.close(
      { 0, 30, 60, 90 },
      augmented(row, { aug.resize { size = { 1, 4 } }, align_corners = true })[1],
      1e-6
    )
    expect.close(
      { 0, 0, 0, 90, 90, 90 },
      augmented(row, { aug.pad { pixels = { 0, 2 } }, fill = "edge" })[1],
      1e-6
    )
  end)

  on_cpu("changes hue, saturation and value, each alone", function()
    local orange = { { { 160 } }, { { 120 } }, { { 80 } } }
    local function hsv(settings)
      local x = augmented(orange, { aug.hsv(settings) }):flatten(2)
      local value, chroma = x:max(2), x:max(2) - x:min(2)
      return (x:select(2, 2) - x:select(2, 3)) / chroma / 6, chroma / value, value
    end
    local function expect_range(low, high, x)
      local slack = math.max((high - low) / 8, 1e-4)
      assert.near(low + slack / 2, x:min():item(), slack)
      assert.near(high - slack / 2, x:max():item(), slack)
    end
    for settings, ranges in pairs {
      [{ hue = 0.05 }] = { 1 / 12 - 0.05, 1 / 12 + 0.05, 0.5, 0.5, 160, 160 },
      [{ saturation = 1.5 }] = { 1 / 12, 1 / 12, 0.5 / 1.5, 0.75, 160, 160 },
      [{ exposure = 1.5 }] = { 1 / 12, 1 / 12, 0.5, 0.5, 160 / 1.5, 240 },
    } do
      for i, x in ipairs { hsv(settings) } do
        expect_range(ranges[2 * i - 1], ranges[2 * i], x)
      end
    end
    for _, colour in ipairs { { 10, 200, 90 }, { 70, 20, 250 }, { 200, 10, 90 }, { 50, 50, 50 } } do
      expect.close(
        colour,
        augmented({ { { colour[1] } }, { { colour[2] } }, { { colour[3] } } }, { aug.hsv {} })[1],
        1e-6
      )
    end
  end)
end)
