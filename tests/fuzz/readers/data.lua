-- Images and data sets.
local dnn = require "dnnlua"
local entries = require "tests.fuzz.readers.entries"
local files = require "dnnlua.util.files"
local fixtures = require "tests.data.fixtures"
local json = require "dnnlua.util.json"
local records = require "tests.data.records"
local samples = require "tests.fuzz.samples"
local scenes = require "tests.dense.scenes"
local sorted = require "tests.support.sorted"

local readers, add = entries.list()

local function drain(path)
  for _ in dnn.data.open(path):batches { size = 64 } do
  end
end

local function pictures()
  local jpeg = entries.saved(dnn.image.save, "seed.jpg", records.picture(19, 35))
  return {
    entries.saved(dnn.image.save, "seed.png", records.picture(9, 7)),
    jpeg,
    jpeg:sub(1, 2) .. fixtures.exif(6, ">") .. jpeg:sub(3),
    fixtures.png { "\1\2\3\4", width = 1, kind = "grey_alpha", depth = 16, exif = 6 },
    fixtures.RED_AND_BLUE.TIFF,
    fixtures.RED_AND_BLUE.WebP,
    fixtures.RED_AND_BLUE.BMP,
    fixtures.RED_AND_BLUE["BMP with runs"],
    fixtures.RED_AND_BLUE["Sun raster"],
    fixtures.RED_AND_BLUE.GIF,
    fixtures.RED_AND_BLUE.HDR,
    fixtures.HDR_WITH_RUNS,
    fixtures.RED_AND_BLUE.PPM,
    "P7\nWIDTH 2\nHEIGHT 1\nDEPTH 2\nMAXVAL 255\nENDHDR\n\1\2\3\4",
    "P2 2 1 1000\n7 999",
  }
end

add { name = "image", file = "input.png", seeds = pictures, read = dnn.image.load }

local function datums()
  return {
    records.datum({ 3, 2, 2 }, ("abc"):rep(4), 1),
    records.datum({ 2, 1, 2 }, { 1, 2, 3, 4 }, 0),
    records.encoded(pictures()[1], 2),
    records.annotated(records.datum({ 1, 1, 1 }, "a", 0), 1, { 0, 0, 1, 1 }),
  }
end

local function database(values)
  local bytes = files.head(records.lmdb("made", values) .. "/data.mdb")
  assert(os.remove "made/data.mdb" and (os.remove "made/lock.mdb" or true) and os.remove "made")
  return bytes
end

add {
  name = "datum",
  file = "input.mdb",
  seeds = datums,
  encode = function(datum) return database { datum } end,
  read = drain,
}

add {
  name = "lmdb",
  file = "input.mdb",
  seeds = function()
    local many = {}
    for i = 1, 300 do
      many[i] = records.datum({ 1, 1, 1 }, "a", i % 3)
    end
    return { database(many), database { records.datum({ 1, 70, 70 }, ("\0"):rep(4900), 1) } }
  end,
  read = drain,
}

add {
  name = "idx",
  file = "input-images-idx3-ubyte",
  blames = "input-",
  seeds = function()
    local plain = fixtures.idx({ 2, 2, 3 }, ("ab"):rep(6))
    files.write("input-labels-idx1-ubyte", fixtures.idx({ 2 }, "\0\1"))
    return { plain, fixtures.gzip(plain), fixtures.idx({ 2, 2 }, ("\0\1"):rep(4), 11) }
  end,
  read = drain,
}

add {
  name = "list",
  file = "input.txt",
  is_text = true,
  seeds = function()
    files.write("a.png", fixtures.plain_png(2, 2, 9))
    files.write("b c.png", fixtures.plain_png(2, 2, 99))
    return samples.LISTS
  end,
  read = drain,
}

for targets, seeds in sorted {
  labels = {
    "file,tags\na.png,x|y z\na.png,\n",
    "file;x;y;split\na.png;1;no;train\na.png;0;1;val\n",
  },
  numbers = { 'file,age\na.png,15e3\na.png,"-0,5"\n' },
} do
  add {
    name = "list-of-" .. targets,
    file = "input.csv",
    is_text = true,
    seeds = function()
      files.write("a.png", fixtures.plain_png(2, 2, 9))
      return seeds
    end,
    read = function(path) dnn.data.open(path, { targets = targets }):batches { size = 2 }() end,
  }
end

add {
  name = "lmdb-notes",
  file = "dnnlua.json",
  blames = "lmdb-notes", -- the folder, since the fault may be a record's
  is_text = true,
  seeds = function()
    files.write("data.mdb", database { records.datum({ 3, 1, 1 }, "abc", 1) })
    return { '{ "classes": ["a", "b"], "channels": 3, "raw_order": "bgr" }' }
  end,
  read = function() drain "../lmdb-notes" end,
}

add {
  name = "cifar",
  file = "test_batch.bin",
  seeds = function()
    files.write("batches.meta.txt", "a\nb\n")
    return { ("\1" .. ("\0"):rep(3072)):rep(2) }
  end,
  read = drain,
}

-- Each is one file of a set with masks or boxes, in a folder of that name.
for _, part in ipairs {
  { "mask", "masks/1.png", is_binary = true },
  {
    "mask-legend",
    "classes.txt",
    function() return "a\nb\nc", "name,r,g,b\na,0,0,0\nb,1,1,1\nc,2,2,2" end,
  },
  {
    "data-yaml",
    "data.yaml",
    function() return "path: .\ntrain: [images]\nnc: 2\nnames:\n  0: a\n  1: b\n" end,
  },
  { "voc", "annotations/1.xml", function() return scenes.xml(1) end },
  { "coco", "boxes.json", function() return json.encode(scenes.coco(1, 1)) end },
  {
    "coco-outlines",
    "set.json",
    function()
      local content = scenes.coco(1, 1)
      content.annotations[1].segmentation = { { 1, 3, 10.5, 3, 10, 15 }, { 0, 0, 4, 0, 0, 4 } }
      content.annotations[2].segmentation = scenes.GREEN_RUNS
      local coded = json.encode(content)
      content.annotations[2].segmentation = { size = { 24, 32 }, counts = { 700, 60, 8 } }
      return coded, json.encode(content)
    end,
    targets = "mask",
  },
} do
  local root, has_masks = part[1], part[1]:find "^mask" ~= nil
  add {
    name = root,
    file = root .. "/" .. part[2],
    blames = root,
    is_text = not part.is_binary,
    seeds = function()
      scenes.images(root .. "/images", 1, 1)
      scenes.write(root .. "/" .. part[2], "")
      if root == "data-yaml" then scenes.yolo(root .. "/labels", 1, 1) end
      if has_masks then scenes.masks(root .. "/masks", 1, 1) end
      if not part.is_binary then return { part[3]() } end
      local palette =
        { "\x1b", "\x1b", "\x1b", width = 4, kind = "palette", depth = 2, palette = "abcdefghijkl" }
      return { files.head(root .. "/masks/1.png"), fixtures.png(palette) }
    end,
    read = function(path)
      local source = (has_masks or root == "voc") and root or path
      dnn.data.open(source, { targets = part.targets }):batches { size = 1 }()
    end,
  }
end

return readers
