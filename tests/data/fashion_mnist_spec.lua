local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local download = require "dnnlua.data.download"
local files = require "dnnlua.util.files"
local fixtures = require "tests.data.fixtures"
local shell = require "tests.runner.shell"

local DEBIAN = "/usr/share/datasets/fashion-mnist"
local SHA256_OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"

describe("Fashion-MNIST", function()
  local box

  before_each(function()
    dnn.use "cpu"
    box = Sandbox.new()
  end)
  after_each(function() box:remove() end)

  local function has_curl() return box:run({ "curl", "--version" }).status == 0 end

  it("comes standardised, with its classes' names", function()
    if not files.kind(DEBIAN) then return pending "no dataset-fashion-mnist" end
    local train, test = dnn.data.fashion_mnist()
    assert.same({ 60000, 10000, { 1, 28, 28 } }, { #train, #test, test.shape })
    local x, labels = test:batches { size = 2000 }()
    assert.equal("Ankle boot", test.classes[labels[1]:item()])
    assert.near(0, x:mean():item(), 0.02)
    assert.near(1, x:std():item(), 0.02)
  end)

  it("is downloaded once", function()
    if not files.kind(DEBIAN) then return pending "no dataset-fashion-mnist" end
    if not has_curl() then return pending "no curl" end
    local function fetch(mirror)
      local code = "print(#dnn.data.fashion_mnist { folder = 'new/folder', mirror = %q })"
      return box:run { shell.dnnlua, "--cpu", "-e", code:format("file://" .. mirror) }
    end
    local first = fetch(DEBIAN)
    assert.same({ "60000\n", 4 }, { first.out, select(2, first.err:gsub("downloading", "")) })
    assert.same({ status = 0, out = "60000\n", err = "" }, fetch(box.folder .. "/gone"))
  end)

  it("is downloaded again if the cache is damaged", function()
    if not files.kind(DEBIAN) then return pending "no dataset-fashion-mnist" end
    if not has_curl() then return pending "no curl" end
    box:run { "cp", "-RL", DEBIAN, "." }
    box:write("fashion-mnist/train-images-idx3-ubyte.gz", "\x1f\x8b")
    local code = ("print(#dnn.data.fashion_mnist { mirror = 'file://%s' })"):format(DEBIAN)
    local result = box:run { "DNNLUA_CACHE=" .. box.folder, shell.dnnlua, "--cpu", "-e", code }
    assert.same({ "60000\n", 1 }, { result.out, select(2, result.err:gsub("downloading", "")) })
  end)

  it("keeps a download only if it is whole and right", function()
    if not has_curl() then return pending "no curl" end
    local folder, whole = box.folder .. "/it's $HOME 100%s", fixtures.gzip "abc"
    files.make_folder(folder)
    local function fetch(bytes)
      local source = bytes and box:write("source.gz", bytes) or box.folder .. "/none"
      download("file://" .. source, folder .. "/abc.gz", SHA256_OF_ABC)
    end
    assert.error_matches(fetch, "cannot download file://.*curl: .*put it at")
    for _, bytes in ipairs { whole:sub(1, -3), fixtures.gzip "abd", "<html>" } do
      assert.error_matches(function() fetch(bytes) end, "wrong checksum")
    end
    assert.same({}, files.list(folder))
    fetch(whole)
    assert.same({ "abc.gz" }, files.list(folder))
  end)
end)
