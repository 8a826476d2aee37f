-- What a list is taken to hold: its task, its ids, and its groups.
local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local fixtures = require "tests.data.fixtures"
local scope = require "dnnlua.util.scope"

describe("a list", function()
  local box, quiet

  setup(function()
    dnn.use "cpu"
    box = Sandbox.new()
    for i = 0, 23 do
      box:write(("images/%d.png"):format(i), fixtures.plain_png(2, 2, i, i, i))
    end
  end)
  teardown(function() box:remove() end)
  before_each(function() quiet = scope.set(io, "stderr", io.tmpfile()) end)
  after_each(function() local _ <close> = quiet end)

  -- In `line`, % stands for the image's number, and the fields take turns.
  local function list(header, line, ...)
    local lines, fields = { header }, { ... }
    for i = 0, 23 do
      local field = fields[i % #fields + 1]
      lines[#lines + 1] = line:gsub("%%", i) .. field:gsub("%%", i)
    end
    return box:write("list.csv", table.concat(lines, "\n"))
  end

  local function levels_of(set)
    return (set:batches { size = 3, shuffle = false }()[{ {}, 1, 1, 1 }] * 255):round():totable()
  end

  local cards = {}
  for _, rank in ipairs { "ace", "two", "ten" } do
    for _, suit in ipairs { "clubs", "hearts", "spades" } do
      table.insert(cards, rank .. " of " .. suit)
    end
  end

  for _, case in ipairs {
    { "classify", "image,label", "cat", "hot dog", "dog" },
    { "classify", "image,label", "golden eagle", "eagle", "golden retriever", "flat retriever" },
    { "classify", "image,grade", "0", "1", "2", "3" },
    { "classify", "image,sku", "90%" },
    { "classify", "image,cat,dog", "0,1", "1,0" },
    { "classify", "image,label,age", "cat,%.5", "dog,%" },
    { "multilabel", "image,tags", "a|b", "a", "" },
    { "multilabel", "image,tags", "haze primary", "primary", "haze road", "road primary" },
    { "multilabel", "image,target", "0 16", "16", "0", "0 5 16", "5" },
    { "multilabel", "image,target", "16 0", "7 1 2", "5" },
    { "multilabel", "image,tags", "a x", "b x", "a x y", "b x y", "b y" },
    {
      "classify",
      "image,label",
      "red hat",
      "blue hat",
      "red cap",
      "blue cap",
      "red top",
      "blue top",
    },
    { "multilabel", "image,cat,dog", "0,1", "1,1", "0,0" },
    { "classify", "image,card", "joker", table.unpack(cards) },
    { "multilabel", "image,bald,young", "-1,1", "1,1", "-1,-1" },
    { "multilabel", "image,patient,cat,dog", "p%,True,False", "p%,True,True" },
    { "regress", "image,target", "%.25" },
    { "regress", "image,age", "%" },
    { "regress", "image,mass", '"%,5"' },
  } do
    it(("is for %s with %s: %s"):format(table.unpack(case, 1, 3)), function()
      local path = list(case[2], "%.png,", table.unpack(case, 3))
      assert.equal(case[1], dnn.task.of_data(path, { group_column = true }).name)
    end)
  end

  it("is for regression by several columns only if they are named", function()
    local path = list("image,x,y", "%.png,", "%,7")
    assert.equal("classify", dnn.task.of_data(path).name)
    assert.error_matches(function() dnn.data.open(path) end, "several columns that could be")
    assert.equal("regress", dnn.task.of_data(path, { label_column = { "x", "y" } }).name)
  end)

  it("is not taken for labels if it holds boxes or masks", function()
    for held, content in pairs {
      boxes = "image,class,xmin,ymin\n1.png,a,0,0\n1.png,b,5,5",
      ["masks as run lengths"] = "ImageId,EncodedPixels\n1,5 2 9 2\n2,7 3",
      ["the paths of masks"] = "image,mask\n1.png,2.png",
    } do
      local path = box:write("other.csv", content)
      assert.error_matches(function() dnn.task.of_data(path) end, "seems to hold " .. held)
    end
  end)

  it("has no label called NA among several, unless the classes say so", function()
    local path = list("image,tags", "%.png,", "a|b", "NA")
    assert.error_matches(function() dnn.data.open(path, { targets = "labels" }) end, "line 3: ")
    local set = dnn.data.open(path, { targets = "labels", classes = { "a", "b", "NA" } })
    assert.same({ 0, 0, 1 }, set:labels()[2]:totable())
  end)

  it("may have a column of 0 and 1 for each class", function()
    local set = dnn.data.open(list("image,dog,cat", "%.png,", "1.0,0.0", "0.0,1.0"))
    assert.same({ { "cat", "dog" }, 2 }, { set.classes, set:labels()[1]:item() })
  end)

  it("may name its images by ids, beside labels and an index that are numbers too", function()
    local lines = { ",label,image_id" }
    for i = 0, 23 do
      lines[#lines + 1] = ("%d,%d,%d"):format(i, i % 2, 23 - i)
    end
    local set = dnn.data.open(box:write("ids.csv", table.concat(lines, "\r\n")))
    assert.same({ { "0", "1" }, { 23, 22, 21 } }, { set.classes, levels_of(set) })
  end)

  it("names an id that has no file, or two", function()
    local path = box:write("ids.csv", "id,label\n1,a\n77,b")
    assert.error_matches(function() dnn.data.open(path) end, 'line 3: there is no file "77"')
    local early = box:write("early.csv", "Photos,\nid,cat,dog\nlost,1,0\n5,1,1\n6,0,0")
    local function open_early() dnn.data.open(early, { targets = "labels" }) end
    assert.error_matches(open_early, 'line 3: there is no file "lost"')
    box:write("twice/1.png", fixtures.plain_png(2, 2, 0, 0, 0))
    box:write("twice/1.jpg", "")
    local function open() dnn.data.open(path, { root = box.folder .. "/twice" }) end
    assert.error_matches(open, '"1" could be .*1%.jpg or .*1%.png')
  end)

  it("has its patients found by their heading, unless they are its labels", function()
    local path = list("image,Patient ID,finding", "%.png,", "p,a", "p,b", "q,a", "q,b")
    local _, held_out = dnn.data.open(path, { group_column = true }):split { share = 0.4 }
    assert.equal(12, #held_out)
    path = list("image,patient", "%.png,", "p", "q")
    assert.same({ "p", "q" }, dnn.data.open(path, { group_column = true }).classes)
  end)

  it("may have a line for each image and label", function()
    local path = box:write("long.csv", "image,label\n1,a\n2,a\n1,b\n3,b\n2,b")
    assert.equal("multilabel", dnn.task.of_data(path).name)
    local targets = dnn.data.open(path, { targets = "labels" }):labels():totable()
    assert.same({ { 1, 1 }, { 1, 1 }, { 0, 1 } }, targets)
  end)

  it("gives the lines of one split", function()
    local path = list("image,label,split", "%.png,", "a,train", "b,train", "a,val", "b,test")
    assert.same({ 3, 7, 11 }, levels_of(dnn.data.open(path, { split = "test" })))
  end)
end)
