-- Sets of images with boxes, in the files of YOLO, Pascal VOC and COCO.
local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local scenes = require "tests.dense.scenes"
local scope = require "dnnlua.util.scope"

describe("a set with boxes", function()
  local box, root, quiet
  before_each(function()
    dnn.use "cpu"
    box, quiet = Sandbox.new(), scope.set(io, "stderr", io.tmpfile())
    root = box.folder
  end)
  after_each(function()
    local _ <close> = quiet
    box:remove()
  end)

  local function check(set, first, last)
    local wanted = {}
    for i = first, last do
      for _, each in ipairs(scenes.boxes(i)) do
        local class, left, top, w, h = table.unpack(each)
        if set.classes[class] ~= scenes.CLASSES[class] then class = 3 - class end
        table.insert(wanted, { class, (left + w / 2) / 32, (top + h / 2) / 24, w / 32, h / 24 })
      end
    end
    expect.close(wanted, set:labels(), 1e-6)
  end

  local function check_both(path, classes, split)
    local train, val = dnn.data.open(path)
    assert.same({ classes, classes }, { train.classes, val.classes })
    check(train, 1, 2)
    check(val, 3, 3)
    assert.equal(split or "val", val.source.split)
  end

  it("follows a data.yaml, even one that was written elsewhere", function()
    scenes.images(root .. "/train/images", 1, 2)
    scenes.yolo(root .. "/train/labels", 1, 2)
    scenes.images(root .. "/valid/images", 3, 3)
    scenes.yolo(root .. "/valid/labels", 3, 3)
    for _, yaml in ipairs {
      "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['red', 'green']",
      "\u{feff}path: /content/set # gone\r\ntrain: [train/images]\r\nval: valid\\images\r\ntest:\r\nnames:\r\n  1: green\r\n  0: red",
      "Train: train\nValidation: valid\nnames: [red, green]",
    } do
      check_both(box:write("data.yaml", yaml), scenes.CLASSES)
      check_both(root, scenes.CLASSES)
    end
    check(dnn.data.open(root, { split = "val" }), 3, 3)
    local tested = box:write("data.yaml", "train: train\ntest: valid\nnames: [red, green]")
    check_both(tested, scenes.CLASSES, "test")
    expect.fails(
      'a box of "red", which is not',
      dnn.data.open,
      root,
      { classes = { "green", "blue" } }
    )
    box:write("valid/labels/3.txt", "1 0.25 0.5 0.75 0.5 0.5 1")
    expect.holds({ { { 2, 0.5, 0.75, 0.5, 0.5 } } }, select(2, dnn.data.open(root)):labels())
    check(dnn.data.open(root, { classes = { "green", "red" } }), 1, 2)
    assert.same(
      { "no", "007" },
      dnn.data.open(box:write("data.yaml", "train: train\nnames: [no, 007]")).classes
    )
    assert.equal(3, #dnn.data.open(box:write("data.yaml", "train: /"))) -- and not the whole disk
    expect.fails("data.yaml:", dnn.data.open, box:write("data.yaml", "train: train\nnames: [a, b"))
    expect.fails(
      "names nowhere, which is not in",
      dnn.data.open,
      box:write("data.yaml", "train: nowhere")
    )
  end)

  it("follows Darknet's .data, or finds YOLO's files by itself", function()
    scenes.images(root .. "/images", 1, 3)
    scenes.yolo(root .. "/images", 1, 3)
    assert.same({ "0", "1" }, dnn.data.open(root).classes)
    box:write("train.txt", "data/set/images/1.png\ndata/set/images/2.png\n")
    box:write("valid.txt", "data/set/images/3.png\n")
    box:write("obj.names", "red\ngreen\n")
    check_both(root, scenes.CLASSES)
    local data = "classes = 2\ntrain = set/train.txt\nvalid = set/valid.txt\nnames = set/obj.names"
    check_both(box:write("obj.data", data), scenes.CLASSES)
    assert.equal(3, #dnn.data.boxes(root, { classes = 2 }))
  end)

  it("finds YOLO's files in the layouts of masks, and follows Pascal VOC's lists", function()
    scenes.images(root .. "/voc/JPEGImages", 1, 3)
    scenes.yolo(root .. "/voc/labels", 1, 3)
    box:write("voc/ImageSets/Main/train.txt", "1\n2")
    box:write("voc/ImageSets/Main/val.txt", "3")
    for part, range in pairs { train = { 1, 2 }, val = { 3, 3 } } do
      scenes.images(("%s/flat/%s_images"):format(root, part), table.unpack(range))
      scenes.yolo(("%s/flat/%s_labels"):format(root, part), table.unpack(range))
    end
    for _, name in ipairs { "voc", "flat" } do
      box:write(name .. "/classes.txt", "red\ngreen")
      check_both(root .. "/" .. name, scenes.CLASSES)
    end
  end)

  it("reads Oxford's pets, whose test images have masks but no boxes", function()
    scenes.images(root .. "/images", 1, 3)
    scenes.masks(root .. "/annotations/trimaps", 1, 3)
    scenes.voc(root .. "/annotations/xmls", 1, 2)
    box:write("annotations/trainval.txt", "1 1 1 1\n2 1 1 1")
    box:write("annotations/test.txt", "3 1 1 1")
    expect.fails("has both masks and boxes", dnn.task.of_data, root)
    local train, held_out = dnn.data.boxes(root)
    check(train, 1, 2)
    assert.is_nil(held_out)
    expect.fails("has no boxes for its test part", dnn.data.boxes, root, { split = "test" })
  end)

  it("gives an image without a file no other image's boxes", function()
    scenes.images(root .. "/images", 1, 1)
    box:write("images/1_L.png", box:read "images/1.png")
    box:write("annotations/1_L.xml", scenes.xml(1))
    expect.holds({ { 0, 0 }, { 2, 1 } }, dnn.data.open(root):labels():select(3, 1))
  end)

  it("keeps boxes under a pixel for a test, but not for training", function()
    scenes.images(root .. "/images", 1, 1)
    scenes.yolo(root .. "/labels", 1, 1)
    local aug = dnn.data.augment
    local function classes(steps)
      return select(2, dnn.data.open(root):augment(steps):batches { size = 1 }()):select(3, 1)
    end
    expect.holds({ { 1, 2 } }, classes { aug.resize { size = 2 } })
    expect.holds({ { 0, 0 } }, classes { aug.resize { size = 2 }, aug.flip() })
  end)

  it("reads Pascal VOC's XML", function()
    scenes.images(root .. "/JPEGImages", 1, 3)
    scenes.voc(root .. "/Annotations", 1, 3)
    box:write("Annotations/2.xml", (scenes.xml(2):gsub(">32<", ">0<"))) -- as some tools write
    box:write("ImageSets/Main/train.txt", "1\r\n2\r\n")
    box:write("ImageSets/Main/val.txt", "3")
    check_both(root, { "green", "red" })
    check(dnn.data.open(root, { split = "val" }), 3, 3)
    check(dnn.data.open(root .. "/ImageSets/Main/val.txt"), 3, 3)
    local declared = '<?xml version="1.0" encoding="windows-1251"?>'
    box:write(
      "Annotations/3.xml",
      declared .. scenes.xml(3):gsub("red", "\xea\xee\xf2"):gsub(">0</d", ">1</d")
    )
    local _, val = dnn.data.open(root)
    assert.same({ "green", "red", "кот" }, val.classes)
    expect.holds({ { -3, -1 } }, val:labels():select(3, 1))
    box:write("Annotations/1.xml", scenes.xml(1):sub(1, -30))
    local has_lines = select(3, require("lxp.lom").parse "<")
    expect.fails(has_lines and "1.xml:5: this is not XML" or "1.xml: this", dnn.data.open, root)
    assert.equal(1, #dnn.data.open(root, { skip_bad = true }))
  end)

  it("reads COCO's JSON", function()
    scenes.images(root .. "/train2017", 1, 2)
    scenes.images(root .. "/val2017", 3, 3)
    scenes.write_json(root .. "/annotations/instances_train2017.json", scenes.coco(1, 2))
    local path, content = root .. "/annotations/instances_val2017.json", scenes.coco(3, 3)
    content.categories[1].supercategory, content.categories[3] = "all", { id = 0, name = "all" }
    scenes.write_json(path, content)
    check_both(root, scenes.CLASSES)
    check(dnn.data.open(root, { split = "val" }), 3, 3)
    content.annotations[1].iscrowd = 1
    scenes.write_json(path, content)
    expect.holds({ { -1, 2 } }, dnn.data.open(path):labels():select(3, 1))
    content.annotations[2].category_id = 5
    scenes.write_json(path, content)
    expect.fails("annotation 2: no category has the id 5", dnn.data.open, path)
    content = scenes.coco(3, 3)
    content.images[1].width, content.images[1].height = 24, 32
    scenes.write_json(path, content)
    expect.fails("it is for an image of 24x32, but the file is 32x24", dnn.data.open, path)
    content = scenes.coco(3, 3)
    content.annotations[2], content.annotations[1].bbox = nil, { 0.1, 0.2, 0.5, 0.5 }
    scenes.write_json(path, content)
    expect.fails("seem to be in shares of their images", dnn.data.open, path)
  end)

  it("joins COCO's files of one part, and leaves out an image whose boxes are at fault", function()
    scenes.images(root .. "/images", 1, 3)
    local content = scenes.coco(2, 3)
    content.images[2].width, content.images[2].height = 24, 32
    scenes.write_json(root .. "/annotations/batch1.json", scenes.coco(1, 1))
    scenes.write_json(root .. "/annotations/batch2.json", content)
    check(dnn.data.open(root, { skip_bad = true }), 1, 2)
    scenes.write_json(root .. "/annotations/batch2.json", scenes.coco(1, 2))
    expect.fails("1.png, as another file beside it does", dnn.data.open, root)
  end)

  it("trains on what remains beside a folder of held-out images", function()
    scenes.images(root .. "/images", 1, 2)
    scenes.yolo(root .. "/labels", 1, 2)
    scenes.images(root .. "/images/val", 3, 3)
    scenes.yolo(root .. "/labels/val", 3, 3)
    box:write("classes.txt", "red\ngreen")
    check_both(root, scenes.CLASSES)
  end)

  it(
    "is not seen in class folders with captions, and must be chosen if there are masks too",
    function()
      scenes.images(root .. "/classes/photos", 1, 1)
      scenes.images(root .. "/classes/sketches", 2, 2)
      box:write("classes/photos/1.txt", "a red thing")
      assert.equal("classify", dnn.task.of_data(root .. "/classes").name)
      scenes.images(root .. "/voc/JPEGImages", 1, 1)
      scenes.voc(root .. "/voc/Annotations", 1, 1)
      assert.equal("detect", dnn.task.of_data(root .. "/voc").name)
      scenes.masks(root .. "/voc/SegmentationClass", 1, 1)
      expect.fails("has both masks and boxes", dnn.task.of_data, root .. "/voc")
      assert.equal("boxes", dnn.data.open(root .. "/voc", { targets = "boxes" }).targets)
    end
  )
end)
