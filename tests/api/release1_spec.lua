-- What the first release stored must open in every later one. If one of these fails, mend the code
-- or give it a migration. The files are never made again.
local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local lfs = require "lfs"
local shell = require "tests.runner.shell"
local train = require "tests.api.release1.train"
local wire = require "dnnlua.util.protobuf.wire"

local CLASSES, CAFFE_SCORES = { "dark", "light" }, { 0.0784832, 0.4382790 }

describe("the files of the first release", function()
  local box

  before_each(function()
    dnn.use "cpu"
    box = Sandbox.new()
    assert.equal(
      0,
      box:run({ "cp", "-r", lfs.currentdir() .. "/tests/api/release1/.", "." }).status
    )
  end)
  after_each(function() box:remove() end)

  local function load(name, weights)
    local function path(file) return file and box.folder .. "/" .. file end
    return dnn.models.load(path(name), path(weights), { quiet = true }):eval()
  end

  local function assert_begins(numbers, model)
    local y = model(dnn.range(1, 108):reshape(1, 3, 6, 6) % 7 / 7)
    assert.same(CLASSES, model.classes)
    expect.close(numbers, y:flatten():slice(1, 1, 2), 1e-5)
  end

  local function dnnlua(...) return box:run { shell.dnnlua, "--cpu", ... } end

  it("predict, with every kind of layer", function()
    assert_begins({ -0.6259526, 0.4754537 }, load "run")
    assert_begins({ -0.6259526, 0.4754537 }, load "run/checkpoints/step-00000004.safetensors")
    assert_begins(CAFFE_SCORES, load "caffe.safetensors")
    local exported = load("export/net.deploy.prototxt", "export/net.caffemodel")
    assert_begins(CAFFE_SCORES, exported)
    assert.same({ 255, 255, 255 }, exported.preprocessing.std)
  end)

  it("give Darknet's and Caffe's nets their own methods back", function()
    local detector = load "darknet.safetensors"
    assert_begins({ 0.6145921, 0.6563100 }, detector)
    assert.matches("filters=8", detector:replace_head(3).cfg)
    assert.same({ 1, 3 }, load("caffe.safetensors"):replace_head(3)(dnn.ones(1, 3, 6, 6)).shape)
  end)

  it("give an LMDB its classes and colours", function()
    local set = dnn.data.open(box.folder .. "/lmdb")
    assert.same({ 4, CLASSES }, { #set, set.classes })
    assert.near(0.8464465, dnn.evaluate(load "run", set, { loss = train.loss }).loss, 1e-5)
  end)

  it("hold a run that goes on, with its records", function()
    assert.equal(0, dnnlua("report", "run").status)
    assert.matches("predicts one class", box:read "run/report.html")
    local first
    local result = train.run(box.folder, 3, {
      step = function(solver) first = first or solver.step end,
      warning = function(_, text, kind) assert(kind ~= "checkpoint", text) end,
    })
    assert.same({ 5, 6 }, { first, result.steps })
    assert.matches('"loss":0.324285', box:read "run/metrics.jsonl")
  end)

  -- The list has transparent images, repeats them, and labels them 1 and 2 in unequal numbers.
  it("hold a run of finetune that the same command extends, twice", function()
    local stored = lfs.currentdir() .. "/tests/api/release1_finetune"
    assert.equal(0, box:run({ "cp", "-r", stored, "tuned" }).status)
    local words = "finetune --model tuned/base.safetensors --data tuned/list.csv --out tuned/run "
      .. "--size 9x6 --batch 4 --val-share 0.3 --epochs "
    local function extend(epochs)
      local run =
        box:run { "sh", "-c", shell.quote(shell.dnnlua, "--cpu") .. " " .. words .. epochs }
      assert.equal(0, run.status, run.err)
      return run.out .. run.err
    end
    -- That release printed 1.0065, and the last digit depends on how the core was compiled.
    assert.near(1.0065, tonumber(extend(4):match "step 12/12  test loss ([%d.]+)"), 1.5e-4)
    assert.matches("at step 12 of 15", extend(5))
  end)

  it("hold a solverstate that resumes with its place in the data", function()
    local run = dnnlua("train", "--solver=solver.prototxt", "--snapshot=caffe_iter_2.solverstate")
    assert.near(0.486931, tonumber(run.err:match "Iteration 3 .-loss = ([%d.]+)"), 1e-5)
  end)

  it("are refused with a later version", function()
    local function assert_refuses(file, text, ...)
      box:write(file, text or box:read(file):gsub('(version\\?":)1', "%12"))
      local run = dnnlua(...)
      assert.equal(1, run.status)
      assert.matches(file .. ".* has format version 2, and this dnnlua reads up to 1", run.err)
    end
    local state = "caffe_iter_2.solverstate"
    local later = wire.field(1000, 2) .. box:read(state)
    assert_refuses(state, later, "train", "--solver=solver.prototxt", "--snapshot", state)
    assert_refuses("lmdb/dnnlua.json", nil, "dataset", "info", "lmdb")
    assert_refuses("run/details.json", nil, "report", "run")
    assert_refuses("run/run.json", nil, "report", "run")
    assert_refuses("caffe.safetensors", nil, "export", "--model=caffe.safetensors", "--out=a.onnx")
    local deploy = "--model=export/net.deploy.prototxt"
    assert_refuses("export/net.info.json", nil, "export", deploy, "--out=a.onnx")
  end)
end)
