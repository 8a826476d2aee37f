-- Sets of images with masks, as people save them.
local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local fixtures = require "tests.data.fixtures"
local scenes = require "tests.dense.scenes"
local scope = require "dnnlua.util.scope"

describe("a set with masks", function()
  local box, quiet, made
  setup(function()
    box, made = Sandbox.new(), 0
  end)
  teardown(function() box:remove() end)
  before_each(function()
    dnn.use "cpu"
    quiet = scope.set(io, "stderr", io.tmpfile())
  end)
  after_each(function() local _ <close> = quiet end)

  local function write(contents)
    made = made + 1
    local root = box.folder .. "/" .. made
    for name, content in pairs(contents) do
      scenes.write(root .. "/" .. name, content)
    end
    return root
  end

  local IMAGE = fixtures.plain_png(4, 1, 9, 9, 9)

  local function row(bytes, kind, more)
    more = more or {}
    return fixtures.png {
      bytes,
      width = 4,
      kind = kind or "grey",
      palette = more.palette,
      depth = more.depth,
    }
  end

  -- Opens images of 4x1 with these masks. Other files may be given by name.
  local function open(masks, settings)
    local contents = {}
    for key, content in pairs(masks) do
      contents[math.type(key) and ("masks/%d.png"):format(key) or key] = content
      if math.type(key) then contents[("images/%d.png"):format(key)] = IMAGE end
    end
    return dnn.data.open(write(contents), settings)
  end

  local function check(set, classes, labels)
    assert.same(classes, set.classes)
    expect.holds(labels, set:labels():squeeze(2))
  end

  local BLACK, RED, BLUE, BINARY = "\0\0\0", "\255\0\0", "\0\0\255", { "background", "foreground" }
  local COLOURS = row(BLACK .. RED .. BLUE .. RED, "rgb")

  it("takes 255 among indices for void, unless told otherwise", function()
    check(open { row "\0\1\2\255" }, { "0", "1", "2" }, { { 1, 2, 3, 0 } })
    check(
      open({ row "\0\1\2\255" }, { void = false }),
      { "0", "1", "2", "255" },
      { { 1, 2, 3, 4 } }
    )
    check(open({ row "\0\1\2\3" }, { void = 0 }), { "1", "2", "3" }, { { 0, 1, 2, 3 } })
    check(open { row "\0\128\255\0" }, { "0", "128", "255" }, { { 1, 2, 3, 1 } })
  end)

  it("reads two classes however they are saved", function()
    for _, mask in ipairs {
      row "\0\255\255\0",
      row "\0\1\1\0",
      row("\x60", "grey", { depth = 1 }),
      row("\0\0\255\255\255\255\0\0", "grey", { depth = 16 }),
      row(BLACK .. RED .. RED .. BLACK, "rgb"),
      row("\9\0\0\255\0\255\9\0", "grey_alpha"),
    } do
      check(open { mask }, BINARY, { { 1, 2, 2, 1 } })
    end
    check(open { row "\0\1\1\0", row "\255\0\0\0" }, BINARY, { { 1, 2, 2, 1 }, { 2, 1, 1, 1 } })
  end)

  it("rounds the greys that JPEG leaves", function()
    local root = write {}
    scenes.images(root .. "/images", 1, 1)
    local mask = select(2, scenes.draw(1)):gt(0)
    scenes.write(root .. "/masks/1.jpg", "")
    dnn.image.save(root .. "/masks/1.jpg", (mask * 255):to "u8", { quality = 70 })
    assert.same((mask + 1):totable(), dnn.data.open(root):labels():totable())
  end)

  it("takes a palette's indices, or its colours if each file has its own", function()
    local first = row("\0\1\2\2", "palette", { palette = RED .. BLACK .. BLUE })
    check(open { first }, { "0", "1", "2" }, { { 1, 2, 3, 3 } })
    local second = row("\x10", "palette", { palette = BLUE .. RED, depth = 1 })
    check(
      open { first, second },
      { "#000000", "#0000ff", "#ff0000" },
      { { 3, 1, 2, 2 }, { 2, 2, 2, 3 } }
    )
  end)

  it("names the classes from a file beside them", function()
    local names = { "sky", "road", "car" }
    check(
      open { row "\0\2\2\255", ["classes.txt"] = "sky\r\nroad\r\ncar\r\n" },
      names,
      { { 1, 3, 3, 0 } }
    )
    check(open({ row "\1\2\3\3" }, { classes = names }), names, { { 1, 2, 3, 3 } })
    check(
      open({ row "\0\255\0\0" }, { classes = { "mole" } }),
      { "background", "mole" },
      { { 1, 2, 1, 1 } }
    )
    for _, legend in ipairs {
      "name,r,g,b\ncar,255,0,0\nsky,0,0,255\nvoid,0,0,0",
      "# label:color_rgb:parts:actions\ncar:255,0,0::\nsky:0,0,255::\nignore:0,0,0::",
      "255 0 0\tcar\n0 0 255\tsky\n0 0 0\tVoid",
    } do
      check(open { COLOURS, ["class_dict.csv"] = legend }, { "car", "sky" }, { { 0, 1, 2, 1 } })
    end
  end)

  it("goes by a legend's colours where the masks have them, and else by its order", function()
    local legend = "road,255,255,255\nfield,0,0,0"
    check(
      open { row "\0\255\0\0", ["classes.csv"] = legend },
      { "road", "field" },
      { { 2, 1, 2, 2 } }
    )
    check(
      open { row "\0\1\0\0", ["classes.csv"] = legend },
      { "road", "field" },
      { { 1, 2, 1, 1 } }
    )
  end)

  it("reads a second set as it read the first, though classes are missing", function()
    local first = open { row "\0\100\255\0" }
    check(
      open({ row "\255\0\0\0" }, { classes = first.classes }),
      first.classes,
      { { 3, 1, 1, 1 } }
    )
    expect.fails("1.png: it has the value 7", open, { row "\7\0\0\0" }, { classes = first.classes })
  end)

  it("finds its parts in the usual layouts", function()
    for _, layout in ipairs {
      { "train/images/a", "train/masks/a", "val/images/b", "val/masks/b" },
      {
        "images/training/a",
        "annotations/training/a",
        "images/validation/b",
        "annotations/validation/b",
      },
      { "images/a", "masks/a_mask", "test/images/b", "test/masks/B" },
      { "images/a", "masks/a", "images/test/b", "masks/test/b" },
      { "train/a", "train_labels/a_L", "val/b", "val_labels/b_L" },
      { "skin_train_input/a", "skin_train_gt/a", "skin_test_input/b", "skin_test_gt/b" },
      { "t12_train_input/a", "t1_train_gt/a", "t12_val_input/b", "t1_val_gt/b" },
      { "JPEGImages/a", "SegmentationClass/a", "JPEGImages/b", "SegmentationClass/b" },
    } do
      local contents =
        { ["ImageSets/Segmentation/train.txt"] = "a\n", ["ImageSets/Segmentation/val.txt"] = "b" }
      for i, content in ipairs { IMAGE, row "\0\1\0\0", IMAGE, row "\1\1\0\0" } do
        contents[layout[i] .. ".png"] = content
      end
      local train, val = dnn.data.open(write(contents))
      check(train, BINARY, { { 1, 2, 1, 1 } })
      check(val, BINARY, { { 2, 2, 1, 1 } })
      local split = layout[3]:find "test" and "test" or "val"
      assert.equal(split, val.source.split)
      check(dnn.data.open(write(contents), { split = split }), BINARY, { { 2, 2, 1, 1 } })
    end
  end)

  it("pairs names that differ in words such as img and mask, or that share a folder", function()
    for _, names in ipairs {
      { "images/img_1", "masks/mask_1", "images/img_2", "masks/mask_2" },
      { "images/1", "annotations/trimaps/1", "images/2", "annotations/trimaps/2" },
      { "Task_Input/1", "Task_GroundTruth/1_seg", "Task_Input/2", "Task_GroundTruth/2_seg" },
      { "train/1", "train/1_mask", "train/2", "train/2_mask" },
      { "PNGImages/1", "PedMasks/1_mask", "PNGImages/2", "PedMasks/2_mask" },
      { "images/1_sat", "masks/1_road_map", "images/2_sat", "masks/2_road_map" },
      { "images/1_mask", "masks/1_mask", "images/1_mask_2", "masks/1_mask_2" },
    } do
      local contents = {}
      for i, content in ipairs { IMAGE, row "\0\1\0\0", IMAGE, row "\1\1\0\0" } do
        contents[names[i] .. ".png"] = content
      end
      local root = write(contents)
      assert.equal("segment", dnn.task.of_data(root).name)
      check(dnn.data.open(root, { targets = "mask" }), BINARY, { { 1, 2, 1, 1 }, { 2, 2, 1, 1 } })
    end
  end)

  it("takes Cityscapes' labels and DRIVE's vessels, and not the masks beside them", function()
    local RIGHT, OTHER = row "\0\1\0\0", row "\1\1\1\0"
    local city = write {
      ["leftImg8bit/train/ulm/ulm_1_leftImg8bit.png"] = IMAGE,
      ["gtFine/train/ulm/ulm_1_gtFine_color.png"] = COLOURS,
      ["gtFine/train/ulm/ulm_1_gtFine_instanceIds.png"] = OTHER,
      ["gtFine/train/ulm/ulm_1_gtFine_labelIds.png"] = RIGHT,
    }
    local drive = write {
      ["training/images/21_training.png"] = IMAGE,
      ["training/1st_manual/21_manual1.png"] = RIGHT,
      ["training/mask/21_training_mask.png"] = OTHER,
      ["test/images/01_test.png"] = IMAGE,
      ["test/mask/01_test_mask.png"] = OTHER,
    }
    for root, other in pairs { [city] = "instanceIds", [drive] = "mask" } do
      local train, held_out = dnn.data.open(root .. "/.")
      check(train, BINARY, { { 1, 2, 1, 1 } })
      assert.is_nil(held_out)
      check(dnn.data.open(root, { masks = other }), BINARY, { { 2, 2, 2, 1 } })
      expect.fails('is "typo", but the masks', dnn.data.open, root, { masks = "typo" })
    end
  end)

  it("pairs folders with unlike names only where that leaves no doubt", function()
    local MASK = row "\0\1\0\0"
    local plants =
      write { ["Acer/1.png"] = IMAGE, ["cordata/1.png"] = IMAGE, ["damask/1.png"] = MASK }
    assert.equal("classify", dnn.task.of_data(plants).name)
    assert.same({ "Acer", "cordata", "damask" }, dnn.data.open(plants).classes)
    check(dnn.data.open(plants, { targets = "mask" }), BINARY, { { 1, 2, 1, 1 } })
    local two = write {
      ["day_images/1.png"] = IMAGE,
      ["day_road_masks/1.png"] = MASK,
      ["night_images/1.png"] = IMAGE,
      ["night_road_masks/1.png"] = MASK,
    }
    expect.fails("has no folder images/ beside", dnn.data.open, two, { targets = "mask" })
  end)

  it("follows lists of its parts that lie beside the folders", function()
    local masks = { row "\0\1\0\0", row "\1\1\0\0", ["test.txt"] = "2 7 1" }
    masks["train.txt"] = "data\\images\\1.png masks/1.png"
    local train, test = open(masks)
    check(train, BINARY, { { 1, 2, 1, 1 } })
    check(test, BINARY, { { 2, 2, 1, 1 } })
    assert.equal("test", test.source.split)
  end)

  it("may have a pair of folders for each class or case", function()
    local root = write {
      ["ill/images/1.png"] = IMAGE,
      ["ill/masks/1.png"] = row "\0\1\0\0",
      ["well/images/1.png"] = IMAGE,
      ["well/masks/1.png"] = row "\0\0\0\0",
    }
    expect.fails("has both masks and folders that could be classes", dnn.task.of_data, root)
    assert.same({ 1, 2 }, dnn.data.open(root):labels():totable())
    local set = dnn.data.open(root, { targets = "mask", group_column = "folder" })
    check(set, BINARY, { { 1, 2, 1, 1 }, { 1, 1, 1, 1 } })
    assert.same({ "ill", "well" }, set.source.groups)
  end)

  it("is painted from the outlines of COCO and YOLO", function()
    local root, content = write {}, scenes.coco(1, 1)
    scenes.images(root .. "/images", 1, 1)
    local function painted(path)
      scenes.write_json(root .. "/set.json", content)
      local set = dnn.data.open(root .. path, { targets = "mask" })
      assert.same({ "background", "red", "green" }, set.classes)
      return set:labels():totable()
    end
    expect.fails("1.png: a thing has a box, but no outline", painted, "/set.json")
    content.annotations[1].segmentation, content.annotations[2].segmentation = { {} }, { {} }
    expect.fails("1.png: a thing has a box, but no outline", painted, "/set.json")
    local wanted = (select(2, scenes.draw(1)) + 1):totable()
    content.annotations[1].segmentation = { { 1, 3, 10, 3, 10, 15, 1, 15 } }
    content.annotations[2].segmentation = scenes.GREEN_RUNS
    assert.same(wanted, painted "/set.json")
    content.annotations[2].segmentation = { size = { 24, 32 }, counts = { 700, 69 } }
    expect.fails('do not fill its "size"', painted, "/set.json")
    scenes.write(root .. "/data.yaml", "train: images\nnames: [red, green]")
    scenes.write(root .. "/labels/1.txt", "1 0 0 .25 0 0 .25\n0 0 0 1 0 1 1 0 1")
    local rows = painted("/data.yaml")[1]
    assert.same({ 3, 3, 3, 2, 2 }, { rows[1][7], rows[3][5], rows[6][1], rows[3][6], rows[24][32] })
  end)

  it("is never taken for the classes images and masks, nor its masks for images", function()
    local root = write { ["images/a.png"] = IMAGE, ["masks/b.png"] = IMAGE }
    assert.equal("segment", dnn.task.of_data(root).name)
    expect.fails("a.png has no mask of its name", dnn.data.open, root, { targets = "mask" })
    root = write { ["ill/1.png"] = IMAGE, ["ill/1_mask.png"] = IMAGE, ["well/2_mask.png"] = IMAGE }
    expect.fails("has both masks and folders that could be classes", dnn.task.of_data, root)
    assert.same({ 1, 2 }, dnn.data.open(root):labels():totable())
  end)

  it("joins the folders of one part, and refuses an image with two masks", function()
    local contents = {}
    for _, site in ipairs { "east", "west" } do
      contents[site .. "_images/1.png"], contents[site .. "_masks/1_mask.png"] =
        IMAGE, row "\0\1\0\0"
    end
    assert.equal(2, #dnn.data.open(write(contents)))
    contents["west_masks/1_mask_1.png"] = row "\1\0\0\0"
    expect.fails("1_mask_1.png, but an image takes one", dnn.data.open, write(contents))
  end)

  it("moves masks of any size with their images, in memory or streamed", function()
    local root = write {
      ["images/1.png"] = IMAGE,
      ["masks/1.png"] = row "\0\1\2\2",
      ["images/2.png"] = fixtures.plain_png(4, 2, 9, 9, 9),
      ["masks/2.png"] = fixtures.png { "\2\1", width = 2, kind = "grey" },
    }
    local aug = dnn.data.augment
    for _, resident in ipairs { true, false } do
      local set = dnn.data.open(root, { resident = resident })
      set:augment {
        aug.resize { size = { 1, 4 } },
        aug.flip { probability = 1 },
        aug.pad { pixels = { 0, 1 } },
      }
      expect.holds(
        { { { 0, 3, 3, 2, 1, 0 } }, { { 0, 2, 2, 3, 3, 0 } } },
        select(2, set:batches { size = 2 }())
      )
    end
  end)

  it("says what is wrong, or leaves it out on request", function()
    local good, lonely = row "\0\1\0\0", { row "\0\1\0\0", ["images/7.png"] = IMAGE }
    expect.fails("7.png has no mask of its name", open, lonely)
    assert.equal(1, #open(lonely, { skip_bad = true }))
    expect.fails("2.png: it is 9x9, but its image", open, { good, fixtures.plain_png(9, 9, 1) })
    expect.fails("2.png: bad PNG", open, { good, good:sub(1, 50) })
    local legend = "Classes,,,\nname,r,g,b\na,0,0,0\nb,255.0,0,0\nc,0,0,255\nd,n/a,0,0"
    expect.fails('"d,n/a,0,0" needs a value', open, { COLOURS, ["classes.csv"] = legend })
    expect.fails("the masks have one value", open, { row "\0\0\0\0" })
    expect.fails("give each name its value", open, { COLOURS }, { classes = { "a", "b", "c" } })
  end)
end)
