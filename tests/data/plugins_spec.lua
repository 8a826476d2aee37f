-- Data sets in the formats that have plug-ins: HDF5 and LevelDB.
local Sandbox = require "tests.runner.sandbox"
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local files = require "dnnlua.util.files"
local hdf5 = require "dnnlua.io.hdf5"
local shell = require "tests.runner.shell"

local box
before_each(function() box = Sandbox.new() end)
after_each(function() box:remove() end)

local function whole(set) return set:normalize({ mean = 0, std = 1 }):batches { size = #set }() end

describe("an HDF5 file", function()
  local function write(name, inputs, labels)
    hdf5.write(box.folder .. "/" .. name, function(put)
      put("data", inputs)
      put("label", dnn.tensor(labels))
    end)
    return box.folder .. "/" .. name
  end

  it("gives classes if its labels are whole, and numbers otherwise", function()
    if hdf5.obstacle() then return pending "no HDF5" end
    local inputs = dnn.rand(2, 3, 2, 4)
    local path = write("a.h5", inputs, { { 2 }, { 0 } })
    local x, labels = whole(dnn.data.open(path))
    expect.holds(inputs:totable(), x)
    expect.holds({ 3, 1 }, labels)
    assert.equal("numbers", dnn.data.open(path, { targets = "numbers" }).targets)
    assert.equal("numbers", dnn.data.open(write("b.h5", inputs, { 0.5, 1 })).targets)
    box:write("cut.h5", box:read("a.h5"):sub(1, 900))
    expect.fails("cut.h5: truncated file", dnn.data.open, box.folder .. "/cut.h5")
  end)

  it("refuses arguments that would reach past its memory, and any use once it is closed", function()
    if hdf5.obstacle() then return pending "no HDF5" end
    local file = assert(core.open_hdf5())
    for _, shape in ipairs { { 2 }, { -1 }, { 1 << 62, 4 }, { (1 << 62) + 1 } } do
      expect.fails("do not match the shape", file.write, file, "a", "floats", shape, "abcd")
    end
    expect.fails("do not match the shape", file.write, file, "a", "text", { 2, 2 }, "abcd")
    assert(file:write("a", "floats", { 1 }, "abcd") and file:write("b", "text", { 4 }, "abcd"))
    expect.fails("no such elements", file.read, file, "a", "text")
    expect.fails("no such elements", file.read, file, "b", "floats")
    assert.is_nil((file:write("a", "floats", { 1 }, "abcd")))
    getmetatable(file).__close(file)
    expect.fails("the file is closed", file.names, file)
  end)

  it("becomes an LMDB with the same planes, from a list of such files", function()
    if hdf5.obstacle() then return pending "no HDF5" end
    local inputs = dnn.rand(3, 3, 2, 4)
    write("a.h5", inputs:slice(1, 1, 2), { 1, 0 })
    write("b.h5", inputs:slice(1, 3, 3), { 1 })
    box:write("list.txt", "a.h5\nb.h5\n")
    local made = box:run { shell.dnnlua, "dataset", "create", "list.txt", "db", "--no-shuffle" }
    assert.equal(0, made.status, made.err)
    local x, labels = whole(dnn.data.open(box.folder .. "/db"))
    expect.holds(inputs:totable(), x)
    expect.holds({ 2, 1, 2 }, labels)
  end)
end)

-- Its library wrote this one. Three records are in a table, and the last is still in the log.
describe("a LevelDB", function()
  local function copy()
    for _, name in ipairs(files.list "tests/data/leveldb") do
      box:write("db/" .. name, files.head("tests/data/leveldb/" .. name))
    end
    return box.folder .. "/db"
  end

  local function is_missing()
    return (select(2, core.leveldb_records(box.folder)) or ""):find "has no LevelDB"
  end

  it("is read whole, and neither it nor the temporary folder keeps a trace", function()
    if is_missing() then return pending "no LevelDB" end
    local x, labels = whole(dnn.data.open(copy()))
    expect.holds({ 0, 0, 1, 10, 2, 20, 3, 30 }, x:flatten())
    expect.holds({ 1, 2, 1, 2 }, labels)
    files.make_folder(box.folder .. "/temporary")
    local made =
      box:run { "env", "TMPDIR=temporary", shell.dnnlua, "dataset", "create", "db", "new" }
    assert.equal(0, made.status, made.err)
    assert.same({}, files.list(box.folder .. "/temporary"))
    assert.equal(
      0,
      os.execute(shell.quote("diff", "-r", "tests/data/leveldb", box.folder .. "/db")) and 0
    )
  end)

  it("keeps the files that a killed writer has left over", function()
    if is_missing() then return pending "no LevelDB" end
    local path, orphans = copy(), {}
    for number = 7, 10 do
      table.insert(orphans, ("db/%06d.ldb"):format(number))
      table.insert(orphans, ("db/MANIFEST-%06d"):format(number))
    end
    for _, name in ipairs(orphans) do
      box:write(name, "left over")
    end
    assert.equal(4, #dnn.data.open(path))
    for _, name in ipairs(orphans) do
      assert.equal("left over", box:read(name))
    end
  end)

  it("is refused if a record has changed, in a table or in the log", function()
    if is_missing() then return pending "no LevelDB" end
    for _, name in ipairs { "db/000005.ldb", "db/000006.log" } do
      local path, bytes = copy(), box:read(name)
      box:write(name, bytes:sub(1, 24) .. "?" .. bytes:sub(26))
      expect.fails("db: Corruption", dnn.data.open, path)
    end
  end)
end)
