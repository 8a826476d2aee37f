local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local fixtures = require "tests.data.fixtures"
local records = require "tests.data.records"
local shell = require "tests.runner.shell"

local function utf16(text)
  return "\xff\xfe"
    .. text:gsub(utf8.charpattern, function(c) return ("<I2"):pack(utf8.codepoint(c)) end)
end

describe("dnn.data.open on a list", function()
  local box

  before_each(function()
    dnn.use "cpu"
    box = Sandbox.new()
    for level, name in ipairs { "a.jpg", "my cat 1.png", "été/B.PNG", 'x, "y"; z.png' } do
      box:write(name, fixtures.plain_png(1, 1, level))
    end
  end)
  after_each(function() box:remove() end)

  local function open(text, options) return dnn.data.open(box:write("list.txt", text), options) end

  -- Each example as its pixel and its class.
  local function listing(text, options)
    local set, lines = open(text, options):normalize {}, {}
    local x, labels = records.drain(set)
    for i, label in ipairs(labels:totable()) do
      lines[i] = ("%d=%s"):format(x[i]:item(), set.classes and set.classes[label] or label)
    end
    return table.concat(lines, " ")
  end

  local function refuses(message, text, options)
    assert.error_matches(function() open(text, options) end, message, 1, true)
  end

  for _, form in ipairs {
    { "Caffe's form", "a.jpg 9\nmy cat 1.png 3\nété/B.PNG 0\n" },
    { "stray blanks and CRLF", "a.jpg 9 \r\n\r\n  my cat 1.png   3\r\nété/B.PNG\t0" },
    {
      "a BOM, a header and commas",
      "\u{feff}file,label\na.jpg,9\nmy cat 1.png, 3\nété/B.PNG,0\n,\n",
    },
    {
      "semicolons under a title",
      "sep=;\nMy pets;\n\nimage;id\ra.jpg;9\rmy cat 1.png;3.0\rété/B.PNG;0",
    },
    { "quotes", '"a.jpg" "9"\n"my cat 1.png" 3\n\'été/B.PNG\' 0' },
    {
      "the label first, among others",
      "n\tClass\tpath\n1\t9\ta.jpg\n2\t3\tmy cat 1.png\n3\t0\tété/B.PNG",
    },
    { "UTF-16", utf16 "a.jpg\t9\r\nmy cat 1.png\t3\r\nété/B.PNG\t0\r\n" },
    { "backslashes", "a.jpg,9\nmy cat 1.png,3\nété\\B.PNG,0" },
    {
      "a note of two lines",
      'path,note,label\na.jpg,"a,\n""b""",9\nmy cat 1.png,,3\nété/B.PNG,,0',
    },
    {
      "comments and strays",
      "# pets\na.jpg 9\n.DS_Store 9\n._a.jpg 9\nmy cat 1.png 3\n# b.jpg 1\nété/B.PNG 0",
    },
  } do
    it("reads " .. form[1], function() assert.equal("1=9 2=3 3=0", listing(form[2])) end)
  end

  it("reads another encoding only when it is named", function()
    local list = "a.jpg,\xea\xee\xf2\nmy cat 1.png,\xef\xb8\xf1"
    refuses("list.txt, line 1: this is not UTF-8 text", list)
    refuses("encoding = ...", utf16("a.jpg,1"):sub(3))
    refuses('there is no encoding "klingon"', list, { encoding = "klingon" })
    assert.equal("1=кот 2=пёс", listing(list, { encoding = "windows-1251" }))
    assert.equal("1=é", listing(utf16 "a.jpg,é", { encoding = "windows-1251" }))
    local classes = box:write("classes.txt", "\xef\xb8\xf1\r\n\xea\xee\xf2\r\n")
    assert.same(
      { "пёс", "кот" },
      open(list, { encoding = "cp1251", classes = classes }).classes
    )
    box:write("caf\xe9.png", fixtures.plain_png(1, 1, 9))
    assert.equal("9=a 3=b", listing("caf\xe9.png,a\n\xe9t\xe9/B.PNG,b", { encoding = "latin1" }))
  end)

  it("finds files whose accents the disk spells otherwise, in any script", function()
    box:write("été/и\u{306}か\u{3099}e\u{323}\u{302}.png", fixtures.plain_png(1, 1, 8))
    assert.equal("8=a", listing "e\u{301}te\u{301}/йがệ.png a")
  end)

  local function notices(list)
    box:write("list.txt", list)
    return box:run({ shell.dnnlua, "--cpu", "-e", 'dnn.data.open "list.txt"' }).err
  end

  it("takes a column of splits for splits", function()
    for _, form in ipairs {
      { "path,label,split\n", "train", "Test" },
      { "path,label,usage\n", "Training", "validation" },
      { "path,label,is_valid\n", "False", "True" },
      { "path,label,Usage\n", "Training", "PublicTest" },
      { "path,label,is_train\n", "1.0", "0.0" },
      { "", "train", "dev" },
    } do
      local list = ("%sa.jpg,x,%s\nété/B.PNG,y,%s\nmy cat 1.png,y,%s"):format(
        form[1],
        form[2],
        form[3],
        form[2]
      )
      local train, held_out = open(list)
      assert.same({ { 1, 2 }, { 2 } }, { train:labels():totable(), held_out:labels():totable() })
    end
    local list = "path,label,split\na.jpg,x,train\nété/B.PNG,x,test\nmy cat 1.png,x,val"
    assert.matches("passed over 1 lines of list.txt that are for testing", notices(list))
    assert.equal(3, #open(list, { split_column = false }))
    refuses('line 2: "A" is not train, val or test', "path,label,split\na.jpg,x,A")
    refuses('no training line has the class "y"', "a.jpg,x,train\nété/B.PNG,y,val")
  end)

  it("takes sparse numbers for names", function()
    box:write("list.txt", "a.jpg,200345\nété/B.PNG,999")
    local code = 'print(table.unpack(dnn.data.open("list.txt").classes))'
    local run = box:run { shell.dnnlua, "--cpu", "-e", code }
    assert.equal("999\t200345\n", run.out)
    assert.matches("each is taken as the name of a class", run.err)
    assert.equal(1000, #open("a.jpg,999", { classes = 1000 }).classes)
  end)

  it("makes no classes of measurements or of several labels", function()
    refuses("label 0.5, which is not a class", "a.jpg;0,5\nété/B.PNG;1,5")
    assert.equal("1=0.5", listing("a.jpg;0,5", { raw_labels = true }))
    refuses('"12%" looks like a measurement', "a.jpg;12%")
    local prices = {}
    for i = 1, 20 do
      prices[i] = "a.jpg," .. 137 * i
    end
    refuses("look like measurements", table.concat(prices, "\n"))
    for i = 1, 40 do
      prices[i] = "a.jpg," .. i % 20
    end
    refuses("look like measurements", "path,Age (years)\n" .. table.concat(prices, "\n"))
    refuses('line 2: "a.jpg" has no label', "a.jpg,cat\na.jpg,#N/A")
    refuses('line 2: "a.jpg" has no label', "a.jpg,cat\na.jpg,NA")
    refuses('"50 kg" looks like a measurement', "a.jpg,50 kg")
    assert.same({ "007", "012" }, open("a.jpg,007\nété/B.PNG,012").classes)
    for _, joined in ipairs { "cat|dog", "cat;dog", "cat dog", '"cat, dog"' } do
      refuses("which is several labels", "a.jpg,cat\na.jpg,dog\na.jpg," .. joined)
    end
    assert.same({ "dog", "hot dog" }, open("a.jpg,dog\nété/B.PNG,hot dog").classes)
  end)

  it("trains on no class that its numbers leave empty", function()
    assert.same({ "1", "2" }, open("a.jpg,1\nété/B.PNG,2").classes)
    local function solver(settings)
      local net, set = dnn.nn.Linear(1, 3), open("a.jpg,0\nété/B.PNG,2", settings)
      local optimizer = dnn.optim.SGD(net, { lr = 1 })
      return dnn.Solver { net = net, train = set, optimizer = optimizer, batch_size = 1, steps = 1 }
    end
    expect.fails("count from 0, and no line has the class 1", solver)
    assert.truthy(solver { classes = 3 })
  end)

  it("finds the header between titles and units", function()
    for _, units in ipairs { ",kg", "-,(kg)", "text,kg" } do
      local list = ("Weighed on,Monday\nfile,mass\n%s\na.jpg,1.5\nété/B.PNG,2"):format(units)
      assert.same({ "mass" }, open(list, { targets = "numbers" }).target_names)
    end
    local list = "name,id,mass\ntext,number,kg\na.jpg,7,1.5"
    assert.equal(1.5, open(list, { targets = "numbers", label_column = "mass" }):labels():item())
  end)

  it("reads a column of lists from pandas as several labels", function()
    local list = "path,label\na.jpg,['big cat']\nété/B.PNG,\"['big cat', 'dog']\""
    assert.same({ "big cat", "dog" }, open(list, { targets = "labels" }).target_names)
  end)

  it("counts the files that have two labels", function()
    local told = notices "a.jpg,x\nété/B.PNG,x\na.jpg,y\na.jpg,z"
    assert.matches('gives 1 of its files more than one label; the first: "a.jpg"', told)
  end)

  it("keeps the lines of one file on one side of a split", function()
    local code = 'local a, b = dnn.data.open("list.txt"):split { share = 0.25 } print(#a, #b)'
    box:write("list.txt", ("a.jpg,x\nété/B.PNG,x\nmy cat 1.png,x\n"):rep(4))
    local run = box:run { shell.dnnlua, "--cpu", "-e", code }
    assert.equal("8\t4\n", run.out)
    assert.matches("9 of the 12 examples repeat a file", run.err)
  end)

  it("never takes a missing file from another folder", function()
    box:write("other/list.txt", "été/B.PNG x\na.jpg y")
    box:write("other/été/B.PNG", fixtures.plain_png(1, 1, 5))
    local run = box:run { shell.dnnlua, "--cpu", "-e", 'dnn.data.open "other/list.txt"' }
    assert.matches('line 2: there is no file "a.jpg"', run.err)
  end)

  it("lets no class vanish with its bad examples", function()
    box:write("c.jpg", "broken")
    refuses('no example of the class "y"', "a.jpg x\ngone.jpg y", { skip_bad = true })
    refuses('no example of the class "y"', "a.jpg x\nc.jpg y", { skip_bad = true })
  end)

  it("takes an accent as one character or as two", function()
    box:write("cafe\u{301}.png", fixtures.plain_png(1, 1, 8))
    assert.equal("3=thé 8=thé", listing "e\u{301}te\u{301}/B.PNG thé\ncafé.png the\u{301}")
  end)

  it("warns of names that differ only in case", function()
    box:write("list.txt", "a.jpg cat\na.jpg Cat")
    local run = box:run { shell.dnnlua, "--cpu", "-e", 'dnn.data.open "list.txt"' }
    assert.matches('both "Cat" and "cat", which count as two classes', run.err)
  end)

  it(
    "reads separators and quotes within quotes",
    function() assert.equal("4=b, c 1=a", listing '"x, ""y""; z.png","b, c"\na.jpg,a') end
  )

  it("matches whole names, and never a part of the path", function()
    box:write("classification/train/notperson/1.png", fixtures.plain_png(1, 1, 7))
    local classes = { "person", "notperson", "cat", "rain" }
    assert.equal(
      "7=notperson",
      listing("classification/train/notperson/1.png notperson", { classes = classes })
    )
    assert.equal("1=cat", listing("a.jpg 2", { classes = classes }))
    assert.same({ "big cat", "dog" }, open("a.jpg dog\nmy cat 1.png big cat").classes)
    refuses(
      'line 1: "Cat" is not one of the classes; did you mean "cat"?',
      "a.jpg Cat",
      { classes = classes }
    )
  end)

  it("takes columns and a root from options", function()
    local text = "name,age,kind\nB.PNG,0.5,cat"
    refuses("several columns that could be the label", text)
    refuses('no column "sort"; its header has name, age, kind', text, { label_column = "sort" })
    refuses('no file "B.PNG"; give the images\' folder', text, { label_column = 3 })
    assert.equal("3=cat", listing(text, { root = box.folder .. "/été", label_column = "Kind" }))
    assert.equal(
      "3=0.5",
      listing(text, { root = box.folder .. "/été/", label_column = 2, raw_labels = true })
    )
  end)

  it("reads numbers as names or as labels, but never as both", function()
    local options = { classes = { "1", "2", "3" } }
    assert.equal("1=1 1=3", listing("a.jpg 1\na.jpg 3", options))
    refuses('line 1: "0" is not one of the classes', "a.jpg 0\na.jpg 1", options)
  end)

  it("names the line that is wrong", function()
    refuses('list.txt, line 3: there is no file "b.jpg"', "a.jpg 1\n\nb.jpg 2")
    refuses('list.txt, line 1: there is no file "b.jpg"', "b.jpg 1\na.jpg 2")
    refuses('line 2: "my cat 1.png" has no label', "a.jpg 1\nmy cat 1.png")
    refuses('line 3: the label "O" is not a number', "a.jpg 1\na.jpg 1\na.jpg O")
    refuses("line 1: label -1, which is not a class", "a.jpg -1")
    refuses("line 1: label 178, but there are 178 classes", "a.jpg 178", { classes = 178 })
    refuses("line 2: it has 3 fields, where the first has 2", "a.jpg,1\na.jpg,1,5")
    refuses('line 1: "0 1" is several labels', "a.jpg 0 1\na.jpg 1 1")
    refuses('"1.000" could be 1 or 1000', "a.jpg;1.000")
    refuses("list.txt is empty", "")
    refuses("list.txt lists no images", "path,label\n")
  end)

  it("skips and counts bad lines and images if it is asked to", function()
    box:write("c.jpg", "GIF89a")
    box:write("list.txt", "c.jpg 1\na.jpg 1\nb.jpg 1\na.jpg -4")
    local code =
      'local set = dnn.data.open("list.txt", { skip_bad = true }) print(#set, #set.skipped)'
    local run = box:run { shell.dnnlua, "--cpu", "-e", code }
    assert.equal("1\t3\n", run.out)
    assert.matches("skipped 3 bad examples of list.txt; the first: list.txt, line 3", run.err)
  end)
end)
