-- The data layers of HDF5, of the forks and of users, and how leniently images and lists are read.
local Phase = require "dnnlua.interop.caffe.job.phase"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local fixtures = require "tests.data.fixtures"
local gpu = require "tests.support.gpu"
local hdf5 = require "dnnlua.io.hdf5"
local records = require "tests.data.records"
local support = require "tests.caffe.support"

local box
before_each(function() box = support.sandbox() end)
after_each(function() box:remove() end)

-- Returns a function that gives the next batch's tops, and the pass. "@" is the sandbox.
local function open(fields, more)
  local text = "layer { name: 'd' top: 'x' top: 'y' " .. fields .. " }\n" .. (more or "")
  local _, phase = support.logged(
    function()
      return Phase.new(support.definition((text:gsub("@", box.folder))), { dialect = "bvlc" })
    end
  )
  return function() return table.unpack(phase:prepare(phase:next_batch())) end, phase
end

local function grey(name, ...) box:write(name, fixtures.png { width = #(...), kind = "grey", ... }) end

local function listed(kind, lines, fields, block)
  box:write("list.txt", lines)
  local text = "type: '%s' %s { source: '@/list.txt' root_folder: '@/' is_color: false %s }"
  return text:format(kind, block or "image_data_param", fields or "")
end

local LOSS =
  [[layer { type: 'InnerProduct' bottom: 'x' top: 's' inner_product_param { num_output: 2 } }
  layer { name: 'l' type: 'SoftmaxWithLoss' bottom: 's' bottom: 'y' top: 'loss' }]]

describe("a list with several labels on a line", function()
  before_each(function() grey("a.png", "\1\2") end)

  it("gives each image a row, under any fork's name", function()
    for _, case in ipairs {
      { "ImageData", "label_dim: 2", { 2, 2 } },
      { "ImageData", "label_size: 2 new_height: 1 new_width: 2", { 2, 2 } },
      { "MultilabelImageData", "multilabel_num: 2", { 2, 2, 1, 1 } },
    } do
      local lines = "a.png 1 -0.5\na.png\t3  4\n"
      local next_batch, phase = open(listed(case[1], lines, case[2] .. " batch_size: 2"))
      local _, y = next_batch()
      assert.same({ case[3], case[3] }, { y.shape, phase.sources[1].shapes[2] })
      expect.holds({ 1, -0.5, 3, 4 }, y:flatten())
    end
    local _, y = open(listed("ImageData", "a.png 5 6\n", "label_dim: 2"))()
    expect.holds({ { 5, 6 } }, y)
  end)

  it("names a line with other labels", function()
    local function read(lines) open(listed("ImageData", lines, "label_dim: 2")) end
    expect.fails("line 2: it has 1 labels, but label_dim is 2", read, "a.png 1 2\na.png 1\n")
    expect.fails('line 1: the label "cat" is no number', read, "a.png 1 cat\n")
  end)
end)

describe("caffe-augmentation's fields", function()
  local function batch(fields)
    local list = listed("ImageData", "a.png 0\n", "batch_size: 200")
    return (open(list .. (" transform_param { %s }"):format(fields))())
  end

  local function range(x) return { x:min():item(), x:max():item() } end

  before_each(function() grey("a.png", "\100\100\100", "\100\250\100", "\100\100\100") end)

  gpu.it_everywhere(it, "shift the levels of some images, within a byte", function()
    local x = batch "max_color_shift: 9 apply_probability: 0.75"
    assert.same({ 91, 255 }, range(x))
    assert.near(0.75 * 0.9, x[{ {}, 1, 1, 1 }]:ne(100):to("f32"):mean():item(), 0.1)
  end)

  gpu.it_everywhere(it, "change the contrast before the mean image is subtracted", function()
    box:write("mean", require("dnnlua.interop.caffe.blobs").encode(dnn.full({ 1, 1, 3, 3 }, 50)))
    local x = batch [[contrast_brightness_adjustment: true min_contrast: 0.5 max_contrast: 0.5
      max_brightness_shift: 1 apply_probability: 1 crop_size: 2 mean_file: '@/mean']]
    assert.same({ -1, 76 }, range(x))
  end)

  gpu.it_everywhere(it, "blur in four ways", function()
    local x, seen = batch "smooth_filtering: true max_smooth: 4 apply_probability: 1", {}
    for _, level in ipairs(x[{ {}, 1, 2, 2 }]:totable()) do
      seen[math.tointeger(level)] = true
    end
    assert.same({ [100] = true, [117] = true, [138] = true, [250] = true }, seen)
  end)

  it("give a loaded model their resize", function()
    local text = [[
      layer { type: "ImageData" top: "x" image_data_param { source: "absent.txt" }
              transform_param { min_side: 9 crop_size: 4 } }
      layer { type: "ReLU" bottom: "x" top: "y" }]]
    local _, model = support.logged(dnn.models.load, box:write("net.prototxt", text))
    assert.same({ name = "resize", short_side = 9 }, model.preprocessing.steps[1])
  end)

  it("resize the short side, and refuse to turn", function()
    assert.same({ 200, 1, 6, 6 }, batch("min_side: 6 crop_size: 6").shape)
    expect.fails("max_rotation_angle is not supported", batch, "max_rotation_angle: 5")
  end)
end)

describe("an HDF5Data layer", function()
  local function write(counts, shuffle)
    local first, names = 0, {}
    for i, count in ipairs(counts) do
      local rows = dnn.range(first, first + count - 1)
      hdf5.write(box.path(i .. ".h5"), function(put)
        put("x", rows:reshape(-1, 1, 1, 1):expand(count, 2, 1, 1):to "u8")
        put("y", rows)
      end)
      first, names[i] = first + count, box.path(i .. ".h5")
    end
    box:write("list.txt", table.concat(names, "\r\n"))
    local text =
      "type: 'HDF5Data' hdf5_data_param { source: '@/list.txt' batch_size: 4 shuffle: %s }"
    return text:format(shuffle or false)
  end

  local function test(body)
    return function(...)
      if hdf5.obstacle() then return pending "no HDF5" end
      body(...)
    end
  end

  it(
    "reads its files in turn, and wraps within a batch",
    test(function()
      local next_batch = open(write { 3, 2 })
      local x, y = next_batch()
      assert.same({ 4, 2, 1, 1 }, x.shape)
      expect.holds({ 0, 1, 2, 3 }, y)
      expect.holds({ 4, 0, 1, 2 }, next_batch():mean { 2, 3, 4 })
    end)
  )

  it(
    "shuffles within each file, and goes on from any batch",
    test(function()
      local fields = write({ 4, 4 }, true)
      local next_batch, seen = open(fields), {}
      for i = 1, 4 do
        seen[i] = select(2, next_batch())
        expect.holds({ 0, 1, 2, 3 }, seen[i]:sort(1) - seen[i]:min())
      end
      expect.holds(4, (seen[1]:min() - seen[2]:min()):abs())
      assert.are_not.same(
        dnn.cat({ seen[1], seen[2] }, 1):totable(),
        dnn.cat({ seen[3], seen[4] }, 1):totable()
      )
      local resumed, phase = open(fields)
      phase.position = 3
      expect.holds(seen[4]:totable(), select(2, resumed()))
    end)
  )

  it(
    "names the layer, the file and the row of a bad label",
    test(function()
      local _, phase = open(write { 3, 2 }, LOSS)
      local wanted = ('layer "l": %s, row 0: label 3, but there are 2 classes'):format(
        box.path "2.h5"
      )
      expect.fails(wanted, function()
        phase:forward()
        phase:read()
      end)
    end)
  )

  it(
    "comes out again through HDF5Output, with all the batches of a test",
    test(function()
      box:write("net.prototxt", ([[layer { top: 'x' top: 'y' %s }
        layer { type: 'HDF5Output' bottom: 'x' bottom: 'y' include { phase: TEST }
          hdf5_output_param { file_name: 'out.h5' } }
        ]]):format((write { 2 }):gsub("@", ".")) .. LOSS)
      box:write("solver.prototxt", "net: 'net.prototxt' test_iter: 2 test_interval: 1")
      box.log("train", "--solver=solver.prototxt")
      local file <close> = hdf5.open(box.path "out.h5")
      assert.same({ 8, 2, 1, 1 }, file:read("data", "f32").shape)
      assert.same({ 0, 1, 0, 1, 0, 1, 0, 1 }, file:read("label", "f32"):flatten():totable())
    end)
  )

  it(
    "names the arrays that a file does have",
    test(
      function()
        expect.fails('1.h5 has no array "z"; it has "x", "y"', open, write { 1 } .. " top: 'z'")
      end
    )
  )
end)

describe("an ImageData layer", function()
  it("cuts its lines and labels as Caffe does", function()
    grey("a b.png", "\1")
    local lines = "a b.png 1.9\r\n\r\na b.png\t-1 \na b.png 2,3\na b.png\n"
    local next_batch = open(listed("ImageData", lines, "batch_size: 4"))
    expect.holds({ 1, -1, 2, 0 }, select(2, next_batch()))
  end)

  it("refuses labels without any number only if the net reads them", function()
    grey("a.png", "\1")
    local fields = listed("ImageData", "a.png cat\n")
    expect.holds({ 0 }, select(2, open(fields)()))
    expect.fails('list.txt, line 1: the label is "cat"', open, fields, LOSS)
  end)

  gpu.it_everywhere(it, "takes images of any size, one at a time", function()
    grey("a.png", "\1")
    grey("b.png", "\2\3")
    local next_batch, phase = open(listed("ImageData", "a.png 0\nb.png 1\n"))
    expect.holds({ { { { 1 } } } }, (next_batch()))
    expect.holds({ { { { 2, 3 } } } }, (next_batch()))
    assert.is_true(phase.is_eager)
    next_batch = open(listed("ImageData", "a.png 0\nb.png 1\n", "batch_size: 2"))
    expect.fails("is 1x1; give new_height and new_width", next_batch)
  end)

  it("leaves a PGM's levels as they are, since they may be labels", function()
    box:write("a.pgm", "P5 2 1 20\n\1\20")
    expect.holds({ 1, 20 }, open(listed("ImageData", "a.pgm 0\n"))():flatten())
  end)

  it("keeps the high byte of 16 bits", function()
    box:write("a.pgm", "P5 3 1 65535\n\0\255\1\0\254\255")
    assert.same({ 0, 1, 254 }, open(listed("ImageData", "a.pgm 0"))():flatten():totable())
  end)

  it("heeds a scale beside its source only among V1 layers", function()
    box:write("a.pgm", "P5 1 1 255\n\8")
    local fields = listed("ImageData", "a.pgm 0", "scale: 0.5"):gsub("@", box.folder)
    assert.equal(8, open(fields)():item())
    local v1 = "layers { top: 'x' " .. fields:gsub("'ImageData'", "IMAGE_DATA") .. " }"
    local phase = Phase.new(support.definition(v1), { dialect = "bvlc" })
    assert.equal(4, phase:prepare(phase:next_batch())[1]:item())
  end)

  it("rounds a PFM to bytes, as OpenCV does", function()
    box:write("a.pfm", "Pf\n2 2\n2.0\n" .. (">ffff"):pack(1, 3.2, -4, 600))
    assert.same({ 0, 255, 0, 2 }, open(listed("ImageData", "a.pfm 0"))():flatten():totable())
  end)

  it("takes batches whose images are alike among themselves", function()
    grey("a.png", "\1")
    grey("b.png", "\2\3")
    local next_batch =
      open(listed("ImageData", "a.png 0\na.png 0\nb.png 1\nb.png 1\n", "batch_size: 2"))
    assert.same({ { 2, 1, 1, 1 }, { 2, 1, 1, 2 } }, { next_batch().shape, next_batch().shape })
  end)

  it("reads a JPEG that is cut off, with one warning", function()
    dnn.image.save(box.path "a.jpg", records.picture(64, 64))
    box:write("a.jpg", box:read("a.jpg"):sub(1, -200))
    local next_batch = open(listed("ImageData", "a.jpg 0\n", "batch_size: 2"))
    local log = support.logged(function() return next_batch(), next_batch() end)
    assert.equal(1, select(2, log:gsub("a.jpg is a damaged JPEG", "")))
  end)
end)

it("a bad label in a database of masks is named by its record", function()
  support.write_lmdb(box.path "db", { { { 2, 1, 1 }, "\0\0", 0 }, { { 2, 1, 1 }, "\0\0", 0 } })
  support.write_lmdb(box.path "masks", { { { 1, 1, 1 }, "\1", 0 }, { { 1, 1, 1 }, "\9", 0 } })
  local _, phase = open(
    "type: 'Data' data_param { source: '@/db' batch_size: 2 }",
    [[
    layer { type: 'Data' top: 'mask' data_param { source: '@/masks' batch_size: 2 } }
    layer { type: 'SoftmaxWithLoss' bottom: 'x' bottom: 'mask' }]]
  )
  expect.fails('masks, record "00001": label 9, but there are 2 classes', function()
    phase:forward()
    phase:read()
  end)
end)

describe("an encoded Datum", function()
  local function read(file, transform)
    box:run { "rm", "-rf", "db" }
    records.lmdb(box.path "db", { records.encoded(file, 0) })
    return (
      open("type: 'Data' data_param { source: '@/db' batch_size: 2 } " .. (transform or ""))()
    )[1]
  end

  it("keeps its alpha, after blue, green and red", function()
    expect.holds(
      { 3, 2, 1, 4 },
      read(fixtures.png { "\1\2\3\4", width = 1, kind = "rgba" }):flatten()
    )
    expect.holds(
      { 1, 1, 1, 2 },
      read(fixtures.png { "\1\2", width = 1, kind = "grey_alpha" }):flatten()
    )
  end)

  it("is turned upright only if its colours are forced", function()
    dnn.image.save(box.path "a.jpg", records.picture(8, 16))
    local turned = "\xff\xd8" .. fixtures.exif(6, ">") .. box:read("a.jpg"):sub(3)
    assert.same({ 3, 8, 16 }, read(turned).shape)
    assert.same({ 3, 16, 8 }, read(turned, "transform_param { force_color: true }").shape)
  end)
end)

describe("a layer of label maps", function()
  before_each(function()
    grey("a.png", "\10\20")
    grey("m.png", "\0\200")
  end)

  gpu.it_everywhere(it, "pads with the mean and the ignored label, as DeepLab's does", function()
    local fields = listed("ImageSegData", "a.png m.png\n", "label_type: PIXEL ignore_label: 9")
    local x, y, size = open(
      fields .. " top: 'size' transform_param { crop_height: 1 crop_width: 3 mean_value: 4 }"
    )()
    expect.holds({ { { { 6, 16, 0 } } } }, x)
    expect.holds({ { { { 0, 200, 9 } } } }, y)
    expect.holds({ { { { 1, 2 } } } }, size)
  end)

  it("scales, crops and mirrors an image and its labels alike", function()
    local fields = listed("ImageSegData", "m.png m.png\n", "label_type: PIXEL batch_size: 32")
    local x, y = open(fields .. " transform_param { crop_size: 2 mirror: true scale_factors: 2 }")()
    expect.holds(y:gt(100):totable(), x:gt(100))
    assert.same({ 0, 200 }, { y[{ {}, 1, 1, 1 }]:min():item(), y[{ {}, 1, 1, 1 }]:max():item() })
  end)

  it("never blends SegNet's labels", function()
    local fields = listed(
      "DenseImageData",
      "a.png m.png\n",
      "new_height: 1 new_width: 4",
      "dense_image_data_param"
    )
    local x, y = open(fields)()
    expect.holds({ 10, 13, 18, 20 }, x:flatten())
    expect.holds({ 0, 0, 200, 200 }, y:flatten())
  end)

  it("makes HED's edges 0 or 1, and balances its loss", function()
    grey("a.png", "\0\0\0\0")
    grey("m.png", "\0\200\100\0")
    local loss = "layer { type: 'SigmoidCrossEntropyLoss' bottom: 'x' bottom: 'y' top: 'loss' }"
    local next_batch, phase = open(listed("ImageLabelmapData", "a.png m.png\n"), loss)
    local x, y = next_batch()
    expect.holds({ 0, 1, 0, 0 }, y:flatten())
    expect.close(math.log(2) * (3 / 4 + 3 * 1 / 4), phase.net(x, y), 1e-6)
  end)
end)

describe("a WindowData layer", function()
  it("gives the background first, and leaves what lies outside the image at 0", function()
    grey("a.png", "\10\20", "\30\40")
    box:write(
      "windows.txt",
      "# 0\na.png\n3\n2\n2\n3\n5 0.9 0 0 1 1\n5 0.1 0 0 0 0\n7 0.4 0 0 1 1\n"
    )
    local x, y = open [[type: 'WindowData' transform_param { crop_size: 2 mean_value: 1 }
      window_data_param { source: '@/windows.txt' root_folder: '@/' batch_size: 4 bg_threshold: 0.3 }]]()
    expect.holds({ 0, 0, 0, 5 }, y)
    expect.holds({ { 9, 9 }, { 9, 9 } }, x[{ 1, 1 }])
    expect.holds({ { 9, 19 }, { 29, 39 } }, x[{ 4, 1 }])
    x = open [[type: 'WindowData' transform_param { crop_size: 5 mean_value: 1 }
      window_data_param { source: '@/windows.txt' root_folder: '@/' batch_size: 4 context_pad: 1 }]]()
    expect.holds({ 0, 9, 19, 0, 0 }, x[{ 4, 1, 2 }])
  end)
end)

describe("a job with Python layers", function()
  local NET = [[
    layer { name: "d" type: "Python" top: "x" top: "y"
            python_param { module: "feed" layer: "Points" param_str: "{'size':\n4}" } }
    layer { name: "p" type: "Python" bottom: "x" top: "end" python_param { module: "a.b" layer: "Twice" } }
    layer { name: "s" type: "InnerProduct" bottom: "end" top: "s" inner_product_param { num_output: 1 } }
    layer { name: "l" type: "Odd" bottom: "s" bottom: "y" top: "loss" loss_weight: 1 odd_param { by: 2 mode: SUM inner { at: 1 at: 0 } } }]]

  before_each(function()
    box:write("net.prototxt", NET)
    box:write(
      "solver.prototxt",
      [[net: "net.prototxt" base_lr: 0.05 lr_policy: "fixed" max_iter: 40
      snapshot: 20 snapshot_prefix: "out"]]
    )
  end)

  it("prints Lua that trains once it is filled in, and resumes exactly", function()
    local skeleton = box.try("train", "--solver=solver.prototxt").err:match "\n\n(.*)"
    box:write("layers.lua", skeleton)
    local command = { "train", "--solver=solver.prototxt", "--layers=layers.lua" }
    expect.contains(box.try(table.unpack(command)).err, "return a tensor for each top: x, y")
    box:write("layers.lua", (skeleton:gsub('error "[^"]*: ([^"]*)"', {
      ["x, y"] = "local x = dnn.randn(16, 1) return x, 6 * x",
      ["end"] = "return 2 * x",
      loss = "return ((s - y) ^ layer.odd_param.by):mean() * layer.odd_param.inner.at[1]",
    })))
    box.log(table.unpack(command))
    local learned = box.weights("out_iter_40.caffemodel").s[1]
    expect.close({ 3 }, learned, 0.01)
    box.log("train", command[2], command[3], "--snapshot=out_iter_20.solverstate")
    expect.holds(learned:totable(), box.weights("out_iter_40.caffemodel").s[1])
  end)

  it("asks for the data of a MemoryData layer, which a model takes as its input", function()
    box:write("net.prototxt", [[layer { type: "MemoryData" top: "x" top: "y"
      memory_data_param { batch_size: 2 channels: 3 height: 1 width: 1 } }]] .. LOSS)
    expect.contains(
      box.try("train", "--solver=solver.prototxt").err,
      '\ndnn.caffe.register("MemoryData"'
    )
    assert.same({ 3, 1, 1 }, dnn.models.load(box.path "net.prototxt").input_shape)
  end)
end)
