local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local examples = require "tests.data.examples"
local fixtures = require "tests.data.fixtures"

local idx, gzip = fixtures.idx, fixtures.gzip
local IMAGES, LABELS = idx({ 2, 1, 2 }, "\0\255\255\0"), idx({ 2 }, "\1\0")

describe("dnn.data.open on IDX files", function()
  local box

  before_each(function()
    dnn.use "cpu"
    box = Sandbox.new()
  end)
  after_each(function() box:remove() end)

  local function open(images, labels, settings)
    box:write("labels.idx1-ubyte", labels)
    return dnn.data.open(box:write("images.idx3-ubyte", images), settings)
  end

  local function refuses(message, images, labels, settings)
    assert.error_matches(function() open(images, labels, settings) end, message, 1, true)
  end

  it("reads a file and the labels beside it, gzipped or not", function()
    local expected = { { { { { 0, 1 } } }, { { { 1, 0 } } } }, { 2, 1 } }
    assert.same(expected, { examples(open(IMAGES, gzip(LABELS))) })
    assert.same(expected, { examples(open(gzip(IMAGES), LABELS)) })
  end)

  it("reads wider elements, and labels from anywhere", function()
    local settings = { labels = box:write("y", idx({ 1 }, (">i4"):pack(300), 12)) }
    local shorts, floats = (">i2i2"):pack(-2, 258), (">d"):pack(0.5)
    local set = open(idx({ 1, 2 }, shorts, 11), "", settings)
    assert.same({ { { -2, 258 } }, { 301 } }, { examples(set) })
    assert.same({ 0.5 }, (examples(open(idx({ 1 }, floats, 14), "", settings))))
  end)

  it("reads a folder as two sets with the same classes", function()
    box:write("train-images-idx3-ubyte", IMAGES)
    box:write("train-images-idx3-ubyte.gz", gzip(IMAGES))
    box:write("train-labels-idx1-ubyte.gz", gzip(LABELS))
    box:write("t10k-images-idx3-ubyte", idx({ 1, 1, 2 }, "\0\0"))
    box:write("t10k-labels-idx1-ubyte", idx({ 1 }, "\2"))
    local train, test = dnn.data.open(box.folder)
    assert.same({ 2, 1, { "0", "1", "2" } }, { #train, #test, train.classes })
    box:write("letters-train-images-idx3-ubyte", IMAGES)
    assert.error_matches(function() dnn.data.open(box.folder) end, "unclear which files")
  end)

  it("names the file that is wrong", function()
    refuses("idx3-ubyte: the file is cut off", IMAGES:sub(1, -2), LABELS)
    refuses("idx3-ubyte: the file is cut off", gzip(IMAGES):sub(1, -3), LABELS)
    refuses("idx3-ubyte: the file is cut off", idx({ 1 << 30, 256, 256 }, ""), LABELS)
    refuses("is impossible", idx({ 1 << 31, 1 << 31, 1 << 31 }, ""), LABELS)
    refuses("the gzip data is damaged", gzip(IMAGES):gsub("\255\255", "\255\254"), LABELS)
    refuses("longer than its header says", IMAGES .. "\0", LABELS)
    refuses("idx1-ubyte is not an IDX file", IMAGES, "<html>")
    refuses("has 2 examples, but", IMAGES, idx({ 1 }, "\0"))
    refuses(
      "label 2, but there are 2 classes (labels 0 to 1)",
      IMAGES,
      idx({ 2 }, "\0\2"),
      { classes = 2 }
    )
    local alone = box:write("x", IMAGES)
    assert.error_matches(function() dnn.data.open(alone) end, "found no labels")
  end)
end)
