local Sandbox = require "tests.runner.sandbox"
local caffe_pixels = require "dnnlua.interop.caffe.job.sources.pixels"
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local fixtures = require "tests.data.fixtures"

describe("an image file", function()
  local box

  before_each(function()
    dnn.use "cpu"
    box = Sandbox.new()
  end)
  after_each(function() box:remove() end)

  -- Each pixel's channels, row by row.
  local function pixels(bytes, settings)
    local image = dnn.image.load(box:write("image", bytes), settings)
    return image:permute(2, 3, 1):reshape(-1):totable()
  end

  local function refuses(message, bytes)
    assert.error_matches(function() pixels(bytes) end, message, 1, true)
  end

  for _, name in ipairs { "TIFF", "WebP", "BMP", "GIF", "HDR", "PPM" } do
    local bytes = fixtures.RED_AND_BLUE[name]
    it("can be " .. name .. ", unless it is cut off", function()
      assert.same({ 255, 0, 0, 0, 0, 255 }, pixels(bytes))
      refuses("image: ", bytes:sub(1, #bytes - 7))
    end)
  end

  it("can be an HDR, with stb_image's gamma or, for Caffe, without as in OpenCV", function()
    local runs = fixtures.HDR_WITH_RUNS
    assert.same({ 136, 186, 255 }, pixels(runs, { size = 1 }))
    local paths = files.records { box.folder .. "/image" }
    local bgr = caffe_pixels.read(paths, caffe_pixels.decoding(3, { 1, 1 }), core.permutation(1))
    assert.same({ 255, 128, 64 }, bgr[1]:reshape(-1):totable())
    for lost = 1, 8 do
      refuses("bad HDR: the file is cut off", runs:sub(1, -1 - lost))
      refuses("bad HDR: the file is cut off", fixtures.RED_AND_BLUE.HDR:sub(1, -1 - lost))
    end
    refuses("not RGB with rows from the top", (runs:gsub("%-Y", "+Y")))
  end)

  it("can be any kind of PNM", function()
    local grey = { channels = 1 }
    assert.same({ 0, 255, 255, 0 }, pixels("P1 # two rows\n2 2\n10\n0 1", grey))
    assert.same({ 0, 255, 255, 0 }, pixels("P4 2 2\n\x80\x40", grey))
    assert.same({ 0, 85 }, pixels("P2\r\n2 1\r\n3\r\n0 1", grey))
    assert.same(
      { 1, 4095 },
      pixels("P5 2 1 4095\n\0\1\15\255", { channels = 1, range = { 0, 255 } })
    )
    refuses("a sample is above the maximum of 3", "P2 1 1 3 4")
  end)

  it("can be a PAM", function()
    local header = "P7\n# WIDTH 9\nHEIGHT 1\nWIDTH 2\nDEPTH %d\nMAXVAL %d\nTUPLTYPE %s\nENDHDR\n"
    local opaque = header:format(4, 255, "RGB_ALPHA") .. "\1\2\3\255\4\5\6\255"
    assert.same({ 1, 2, 3, 4, 5, 6 }, pixels(opaque))
    assert.same(
      { 0, 255 },
      pixels(header:format(1, 1, "BLACKANDWHITE") .. "\0\1", { channels = 1 })
    )
    local opencvs = "P7\nWIDTH 1\nHEIGHT 1\nDEPTH 3\nMAXVAL 255\nENDHDR\n\1\2\3"
    assert.same({ 3, 2, 1 }, pixels(opencvs))
    assert.same({ 1, 2, 3 }, pixels((opencvs:gsub("END", "TUPLTYPE RGB\nEND"))))
    local deep = header:format(2, 4095, "GRAYSCALE_ALPHA") .. "\0\1\15\255\0\9\15\255"
    assert.same({ 1, 9 }, pixels(deep, { channels = 1, range = { 0, 255 } }))
    refuses("cut off", opaque:sub(1, -2))
    refuses("header is damaged", opaque:sub(1, 30))
  end)

  it("can have 16 bits and more channels, and so can a model's input", function()
    box:write("set/a/1.tif", fixtures.tiff(1, 16, 5, ("<I2I2I2I2I2"):pack(0, 1, 2, 3, 1023)))
    local set = dnn.data.open(box.folder .. "/set")
    local net = dnn.nn.Sequential { dnn.nn.Conv2d(5, 1, 1), dnn.nn.Flatten() }
    net.input_shape, net.class_count, net.classes = { 5, 1, 1 }, 1, { "a" }
    dnn.models.adapt(net, set)
    assert.same({ 5, { 0, 1023 } }, { net.preprocessing.channels, net.preprocessing.range })
    assert.same({ 0, 1, 2, 3, 1023 }, (set[1][1] * 1023 + 0.5):to("i32"):reshape(-1):totable())
    local probability = dnn.models.classify(net, { box.folder .. "/set/a/1.tif" }):item()
    assert.near(net(set[1][1]:unsqueeze(1)):sigmoid():item(), probability, 1e-6)
  end)

  it("can have four channels for `dnnlua finetune`", function()
    for name, row in pairs { a = "\1\2\3\4", b = "\9\8\7\6" } do
      for _, split in ipairs { "train", "val" } do
        box:write(
          ("set/%s/%s/1.tif"):format(split, name),
          fixtures.tiff(2, 8, 4, row .. split:sub(1, 1):rep(4))
        )
      end
    end
    local settings = {
      model = "cifar10_convnet",
      data = box.folder .. "/set",
      channels = 4,
      epochs = 1,
      quiet = true,
    }
    local _, model = require "dnnlua.finetune"(settings)
    assert.same(
      { 1, 2 },
      { table.unpack(dnn.models.classify(model, { settings.data .. "/val/a/1.tif" }).shape) }
    )
    assert.equal(4, model.preprocessing.channels)
  end)

  it("gives its alpha as a fourth channel", function()
    local png = fixtures.png { "\1\2\3\4", width = 1, kind = "rgba" }
    assert.same({ 1, 2, 3, 4 }, pixels(png, { channels = 4 }))
  end)

  it(
    "can be a JPEG that lacks just its end marker",
    function() assert.equal(90, pixels(fixtures.jpeg({ { { 90 } } }):sub(1, -3))[1]) end
  )

  it("is refused, with a way to convert it, if it is DICOM or has floats", function()
    refuses("dcmj2pnm", ("\0"):rep(128) .. "DICM")
    refuses("convert it to 16-bit integers", fixtures.tiff(1, 32, 1, "\0\0\0\0"))
  end)
end)
