-- What a Caffe job writes besides its log, and what it never loses.
local dkjson = require "dkjson"
local expect = require "tests.support.expect"
local files = require "dnnlua.util.files"
local hdf5 = require "dnnlua.io.hdf5"
local lfs = require "lfs"
local shell = require "tests.runner.shell"
local support = require "tests.caffe.support"

local contains = expect.contains

local NET = [[
layer { name: "data" type: "Data" top: "data" top: "label" transform_param { scale: 0.01 }
        data_param { source: "db" backend: LMDB batch_size: 4 } }
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc" inner_product_param { num_output: 3 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
layer { name: "acc" type: "Accuracy" bottom: "fc" bottom: "label" top: "top-1" }
]]

local SOLVER = 'net: "net.prototxt" lr_policy: "fixed" display: 5 snapshot_prefix: "out/job" '

describe("a Caffe job", function()
  local box

  before_each(function()
    box = support.sandbox()
    support.write_images(box.path "db", 8)
    box:write("net.prototxt", NET)
  end)
  after_each(function() box:remove() end)

  local function train(fields, ...)
    box:write("solver.prototxt", SOLVER .. fields)
    return box.try("train", "--solver=solver.prototxt", ...)
  end

  local function entries(kind, folder)
    local found = {}
    for line in box:read((folder or "out/job.report") .. "/metrics.jsonl"):gmatch "[^\n]+" do
      local entry = dkjson.decode(line)
      if entry.kind == kind then table.insert(found, entry) end
    end
    return found
  end

  -- Starts an endless job, and runs a shell's commands with its number in $job once it has a step.
  local function while_training(commands)
    box:write("solver.prototxt", SOLVER .. "base_lr: 0.001 max_iter: 1000000")
    local script = '"$0" --cpu train --solver=solver.prototxt 2>log & job=$!\n'
      .. "until grep -qs 'Iteration 0, lr' log; do sleep 0.01; done\n"
    return box:run { "sh", "-c", script .. commands, shell.dnnlua }
  end

  it("stops after 30 steps that diverge, however seldom it displays", function()
    box:write("net.prototxt", (NET:gsub('type: "Data"', 'type: "Counted"')))
    box:write("solver.prototxt", 'net: "net.prototxt" lr_policy: "fixed" base_lr: 1 max_iter: 5000')
    box:write(
      "layers.lua",
      [[dnn.caffe.register("Counted", { data = function()
      return function(number) print(number) return dnn.ones(1, 1) / 0, dnn.zeros(1) end end })]]
    )
    local outcome = box.try("train", "--solver=solver.prototxt", "--layers=layers.lua")
    contains(outcome.err, "training has diverged: every gradient since step 1")
    assert.equal("31", outcome.out:match "(%d+)\n$")
  end)

  it("resumes exactly from snapshots in HDF5, and starts from their weights", function()
    if hdf5.obstacle() then return pending "no HDF5" end
    local fields = "base_lr: 0.1 momentum: 0.9 max_iter: 6 snapshot: 3 snapshot_format: HDF5"
    train(fields)
    local whole = box.weights("out/job_iter_6.caffemodel.h5").fc[1]:totable()
    contains(train(fields, "--snapshot=out/job_iter_3.solverstate.h5").err, "Restoring")
    expect.holds(whole, box.weights("out/job_iter_6.caffemodel.h5").fc[1])
    train("max_iter: 0", "--weights=out/job_iter_6.caffemodel.h5")
    expect.holds(whole, box.weights("out/job_iter_0.caffemodel").fc[1])
    contains(train(fields, "--weights=out/job_iter_3.solverstate.h5").err, "is a solverstate")
    contains(train(fields, "--snapshot=out/job_iter_3.caffemodel.h5").err, "is a weights file")
  end)

  it("saves as BINARYPROTO if HDF5 would lose a layer", function()
    box:write("net.prototxt", (NET:gsub('name: "fc"', 'name: "a/b"')))
    contains(train("max_iter: 0 snapshot_format: HDF5").err, "snapshots will be BINARYPROTO")
    assert.equal(2, #box.weights("out/job_iter_0.caffemodel")["a/b"])
  end)

  it("has a report with the log's figures, TensorBoard's events and the warnings", function()
    local log = train("base_lr: 0 max_iter: 130 test_iter: 1 test_interval: 65").err
    local tests, steps = entries "test", entries "train"
    assert.same({ 0, 65, 130 }, { tests[1].step, tests[2].step, tests[3].step })
    contains(log, ("Test net output #1: top-1 = %g"):format(tests[3].accuracy))
    assert.same({ 5, 3, "number" }, { steps[2].step, steps[2].epoch, type(steps[2].accuracy) })
    assert.near(math.log(3), steps[2].loss, 1e-5)
    contains(entries("warning")[1].text, "a test reads 4 examples of a set of 8")
    contains(entries("warning")[2].text, "which is chance")
    contains(table.concat(files.list(box.path "out/job.report"), " "), "events.out.tfevents")
    assert.equal("out/job.report/report.html\n", box.try("report", "out").out)
  end)

  it("keeps the snapshots and the curves of the job before it, and its own input", function()
    train "base_lr: 0.01 max_iter: 10 snapshot: 5"
    local first = box:read "out/job_iter_10.caffemodel"
    local again = train("base_lr: 0.01 max_iter: 10", "--weights=out/job_iter_10.caffemodel")
    contains(again.err, "is now out/job.earlier-1/job_iter_10.caffemodel")
    assert.is_true(first == box:read "out/job.earlier-1/job_iter_10.caffemodel")
    assert.equal(10, table.remove(entries("train", "out/job.report/earlier-1")).step)
    train("base_lr: 0.01 max_iter: 12", "--snapshot=out/job_iter_10.solverstate")
    assert.same({ 1, 12 }, { entries("train")[1].step, table.remove(entries "train").step })
  end)

  it("stands for its latest run, though an earlier one went further", function()
    train "base_lr: 0.01 max_iter: 10"
    train "base_lr: 0.02 max_iter: 6"
    box:write("out/train_val.prototxt", NET)
    contains(box.log("test", "--model=out", "--iterations=1"), "job_iter_6.caffemodel")
  end)

  it("does not resume with another job's weights", function()
    train "base_lr: 0.01 max_iter: 5"
    box:write("kept/job_iter_5.solverstate", box:read "out/job_iter_5.solverstate")
    train "base_lr: 0.02 max_iter: 5"
    local outcome = train("base_lr: 0.01 max_iter: 9", "--snapshot=kept/job_iter_5.solverstate")
    contains(outcome.err, "is not the weights that kept/job_iter_5.solverstate was saved with")
  end)

  it("refuses a test database that numbers the classes in another way", function()
    support.write_images(box.path "other", 8)
    box:write("db/dnnlua.json", '{ "classes": ["a", "b", "c"] }')
    box:write("other/dnnlua.json", '{ "classes": ["b", "a", "c"] }')
    box:write("test.prototxt", (NET:gsub('"db"', '"other"')))
    local outcome =
      train 'base_lr: 1 max_iter: 1 test_net: "test.prototxt" test_iter: 1 test_interval: 1'
    contains(outcome.err, 'label 0 is "b" in the TEST database, but "a" in the TRAIN one')
  end)

  it("snapshots when the pipe behind its log is closed", function()
    box:write("solver.prototxt", SOLVER .. "base_lr: 0.001 max_iter: 100000")
    local script =
      'env --default-signal=PIPE "$0" --cpu train --solver=solver.prototxt 2>&1 | grep -qm1 lr'
    box:run { "sh", "-c", script, shell.dnnlua }
    assert.matches(
      "job_iter_%d%d?%d?%d?%d?%.solverstate",
      table.concat(files.list(box.path "out"), " ")
    )
  end)

  it("goes on past a snapshot that cannot be written, and fails at its end", function()
    files.make_folder(box.path "out")
    lfs.mkdir(box.path "out/job_iter_4.solverstate")
    local outcome = train "base_lr: 0.01 max_iter: 8 snapshot: 4"
    assert.equal(1, outcome.status)
    assert.matches(
      "Optimization Done.*\nF[^\n]*cannot write out/job_iter_4.solverstate",
      outcome.err
    )
    assert.same(
      { "job.report", "job_iter_4.solverstate", "job_iter_8.caffemodel", "job_iter_8.solverstate" },
      files.list(box.path "out")
    )
  end)

  it("keeps a second job off its prefix, and snapshots on SIGTERM", function()
    local outcome = while_training '"$0" --cpu train --solver=solver.prototxt; kill $job; wait $job'
    contains(outcome.err, "another process is training in out/job.report")
    assert.equal(143, outcome.status)
    local last = box:read("log"):match "stopped by SIGTERM at step %d+; the last snapshot is (%S+)"
    assert.equal("file", files.kind(box.path(last)))
  end)
end)
