-- train, test, time and device_query, as users run them.
local blobs = require "dnnlua.interop.caffe.blobs"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local shell = require "tests.runner.shell"
local support = require "tests.caffe.support"

local contains = expect.contains

local DATA = [[
layer { name: "data" type: "Data" top: "data" top: "label" include { phase: %s }
        transform_param { crop_size: 5 mirror: true mean_value: 90 scale: 0.02 }
        data_param { source: "%s" backend: LMDB batch_size: 4 } }
]]

local BODY = [[
layer { name: "conv" type: "Convolution" bottom: "data" top: "c"
        convolution_param { num_output: 6 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "bn" type: "BatchNorm" bottom: "c" top: "c" }
layer { name: "drop" type: "Dropout" bottom: "c" top: "c" dropout_param { dropout_ratio: 0.1 } }
layer { name: "fc" type: "InnerProduct" bottom: "c" top: "fc" inner_product_param { num_output: 3 } }
]]

local SCORES = [[
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
layer { name: "acc" type: "Accuracy" bottom: "fc" bottom: "label" top: "accuracy" }
]]

local SOLVER = [[
net: "train_val.prototxt" base_lr: 0.01 lr_policy: "multistep" gamma: 0.5 stepvalue: [3, 12]
momentum: 0.9 max_iter: 20 display: 5 test_iter: 2 test_interval: 10 snapshot_prefix: "snapshot"
]]

local function net_text(source)
  return DATA:format("TRAIN", source) .. DATA:format("TEST", source) .. BODY .. SCORES
end

local box
before_each(function()
  box = support.sandbox()
  support.write_images(box.path "db", 10)
  box:write("train_val.prototxt", net_text "db")
  box:write("solver.prototxt", SOLVER)
end)
after_each(function() box:remove() end)

local function assert_fails(status, text, ...)
  local outcome = box.try(...)
  assert.equal(status, outcome.status, outcome.err)
  contains(outcome.err, text)
end

describe("dnnlua train", function()
  it("takes a list of device_id, and says how to use them all", function()
    box:write("solver.prototxt", SOLVER:gsub("max_iter: 20", "max_iter: 1 device_id: [2, 3]") .. "")
    local log = box.log("train", "--solver=solver.prototxt")
    contains(log, "device_id lists 2 GPUs, but the job runs on 1; --gpu 2,3 uses them all")
  end)

  it("learns, logs as glog does, and leaves what `test` scores", function()
    local log = box.log("train", "--solver=solver.prototxt")
    for line in log:gmatch "([^\n]*)\n" do
      assert.matches("^[IW]%d%d%d%d %d%d:%d%d:%d%d%.%d%d%d%d%d%d +%d+ [^%]]+%] [^%]]+$", line)
    end
    assert.matches(
      "Snapshotting to binary proto file snapshot_iter_20.caffemodel\n[^\n]*Snapshotting solver state",
      log
    )
    contains(log, "Dialect: bvlc (BVLC Caffe); 0 of 1 batch-norm layers are frozen")
    contains(log, "a test reads 8 examples of a set of 10")
    log = box.log(
      "test",
      "-model",
      "train_val.prototxt",
      "-weights=snapshot_iter_20.caffemodel",
      "--iterations",
      "5"
    )
    contains(log, "] Batch 4, accuracy = 1\n")
    assert.matches("%] Loss: [%d.e-]+\n[^\n]*%] accuracy = 1\n", log)
  end)

  for _, fields in ipairs { "", "type: 'Adam' iter_size: 2", "default_forward_type: FLOAT16" } do
    it("resumes bit for bit with " .. fields, function()
      box:write("solver.prototxt", SOLVER .. "snapshot: 7 " .. fields)
      local log = box.log("train", "--solver=solver.prototxt")
      local unbroken = box:read "snapshot_iter_20.caffemodel"
      local resumed =
        box.log("train", "--solver=solver.prototxt", "--snapshot=snapshot_iter_7.solverstate")
      assert.is_true(unbroken == box:read "snapshot_iter_20.caffemodel")
      assert.equal(
        log:match ".*Test net output #1: (.-)\n",
        resumed:match ".*Test net output #1: (.-)\n"
      )
    end)
  end

  it("refuses its own solverstate if the last field is cut off", function()
    box.log("train", "--solver=solver.prototxt")
    box:write("cut.solverstate", box:read("snapshot_iter_20.solverstate"):sub(1, -4))
    local flags = { "--solver=solver.prototxt", "--snapshot=cut.solverstate" }
    assert_fails(1, "cut.solverstate is cut off", "train", table.unpack(flags))
  end)

  it("tells weights from a solverstate", function()
    box.log("train", "--solver=solver.prototxt")
    local train = "--solver=solver.prototxt"
    assert_fails(
      1,
      "is a weights file; give --snapshot its .solverstate",
      "train",
      train,
      "--snapshot=snapshot_iter_20.caffemodel"
    )
    assert_fails(
      1,
      "is a solverstate; give it as --snapshot",
      "train",
      train,
      "--weights=snapshot_iter_20.solverstate"
    )
    assert_fails(
      2,
      "--weights does not go with --snapshot",
      "train",
      train,
      "--weights=a",
      "--snapshot=b"
    )
  end)

  it("snapshots on SIGHUP and stops on SIGINT", function()
    box:write("solver.prototxt", (SOLVER:gsub("max_iter: 20", "max_iter: 10000000")))
    local script = [[
      "$0" --cpu train -solver solver.prototxt 2>log &
      until_logged() { until grep -q "$1" log || ! kill -0 $! 2>/dev/null; do sleep 0.02; done; }
      until_logged 'lr = '; kill -HUP $!; until_logged solverstate; sleep 0.1; kill -INT $!; wait $!]]
    assert.equal(0, box:run({ "sh", "-c", script, shell.dnnlua }).status)
    assert.matches("%.solverstate\n.*Optimization stopped early", box:read "log")
    assert.matches("caffemodel\n.*solverstate\n", box:run({ "ls" }).out)
  end)

  it("takes gflags' spellings, stages and a user's layers", function()
    box:write(
      "own.lua",
      'dnn.caffe.register("Half", { build = function() return function(x) return x / 2 end end })'
    )
    box:write(
      "train_val.prototxt",
      net_text "db" .. 'layer { type: "Half" bottom: "loss" top: "half" include { stage: "b" } }'
    )
    box:write("flags", "\u{feff}-solver=solver.prototxt\r\n# a comment\r\n--stage=a,b\r\n")
    local log = box.log(
      "train",
      "-flagfile",
      "flags",
      "-logtostderr",
      "--sigint-effect=none",
      "--weights=",
      "-layers",
      "own.lua"
    )
    contains(log, "Train net output #1: half = ")
  end)

  it("passes over the flags of Caffe's other commands, with a warning", function()
    local log = box.log("train", "-iterations", "3", "-phase=TRAIN", "-solver=solver.prototxt")
    contains(log, "--iterations does nothing in this command")
    contains(log, "snapshot_iter_20.caffemodel")
    local model, weights = "-model=train_val.prototxt", "-weights=snapshot_iter_20.caffemodel"
    contains(box.log("test", model, weights, "-phase", "TEST"), "accuracy = ")
    box.log("time", model, "--batch=2", "--iterations=1", "--phase=TRAIN")
    assert_fails(2, "needs --forward-only", "time", model, "--batch=2", "--phase=TEST")
  end)

  it("warns of solver_mode: GPU without one, and refuses --gpu", function()
    if #dnn.gpus() > 0 then return pending "there is a GPU" end
    box:write("solver.prototxt", SOLVER .. "solver_mode: GPU")
    local outcome = box:run { shell.dnnlua, "train", "-solver", "solver.prototxt" }
    assert.equal(0, outcome.status)
    assert.matches("^W[^\n]*solver_mode is GPU. Using the CPU", outcome.err)
    for _, flag in ipairs { "-gpus=0", "-gpu=0", "-gpu=0,1", "--gpu=0,1", "--gpu=all" } do
      local refusal = box:run { shell.dnnlua, "train", "-solver", "solver.prototxt", flag }
      assert.equal(1, refusal.status)
      contains(refusal.err, "cannot use GPU 0")
    end
    contains(box:run({ shell.dnnlua, "device_query", "--gpu=all" }).err, "cannot use GPU 0")
  end)

  it("names a damaged LevelDB, a missing one and a record with a bad label", function()
    box:write("level/CURRENT", "")
    for _, case in ipairs {
      { "level", 'layer "data": level: ' },
      {
        "nowhere",
        'train_val.prototxt:3: layer "data": source "nowhere" does not exist',
      },
      { "bad", '"00000": label 3, but there are 3 classes' },
    } do
      if case[1] == "bad" then
        support.write_lmdb(box.path "bad", { { { 3, 6, 6 }, ("a"):rep(108), 3 } })
      end
      box:write("train_val.prototxt", net_text(case[1]))
      assert_fails(1, case[2], "train", "--solver=solver.prototxt")
    end
  end)

  it("says why a deploy file cannot learn", function()
    local body = BODY:gsub('weight_filler { type: "msra" }', "")
      :gsub('"BatchNorm"', "%0 batch_norm_param { use_global_stats: true }")
    box:write("train_val.prototxt", support.inputs { "data", { 1, 3, 5, 5 } } .. body)
    for _, text in ipairs {
      "are all zero",
      "frozen on empty statistics",
      "1 of 1 batch-norm",
      "the net has no loss",
    } do
      assert_fails(1, text, "train", "--solver=solver.prototxt")
    end
  end)

  it("fails before step 1 if it could not snapshot", function()
    box:write("solver.prototxt", (SOLVER:gsub('"snapshot"', '"db/data.mdb/x"')))
    local outcome = box.try("train", "--solver=solver.prototxt")
    assert.matches("\nF[^\n]*cannot make the folder db/data.mdb", outcome.err)
    assert.is_nil(outcome.err:find "Iteration")
  end)
end)

describe("dnnlua time", function()
  it("times a Caffe net as Caffe does, or its whole step", function()
    local log = box.log("time", "-model", "train_val.prototxt", "-iterations", "2")
    for _, line in ipairs { "Forward pass", "Backward pass", "Forward%-Backward", "Total Time" } do
      assert.matches(line .. ": [%d.e-]+ ms%.\n", log)
    end
    contains(box.try("time", "--model=train_val.prototxt", "--batch=2", "--json").out, '"img_s":')
  end)
end)

describe("a missing path", function()
  local function write_job(folder, source)
    box:write(folder .. "/net.prototxt", net_text(source))
    box:write(folder .. "/solver.prototxt", (SOLVER:gsub("train_val", "net")))
  end

  it("never becomes a file of that name near the config, or in the working folder", function()
    box:write("train_val.prototxt", net_text "/unmounted/birds/db")
    assert_fails(1, '"/unmounted/birds/db" does not exist', "train", "--solver=solver.prototxt")
    write_job("birds", "db")
    assert_fails(1, '"birds/db" does not exist', "train", "--solver=birds/solver.prototxt")
  end)

  it("never becomes a file of the job whose net is borrowed", function()
    write_job("birds", "own")
    support.write_images(box.path "birds/own", 10)
    box:write("solver.prototxt", (SOLVER:gsub("train_val", "birds/net")))
    assert_fails(1, '"own" does not exist', "train", "--solver=solver.prototxt")
  end)

  it("is followed into the config's own folder, if the job has moved with it", function()
    write_job("birds", "/old/home/birds/db")
    support.write_images(box.path "birds/db", 10)
    contains(
      box.log("train", "--solver=birds/solver.prototxt"),
      "birds/snapshot_iter_20.caffemodel"
    )
  end)
end)

describe("a DIGITS job that has been moved", function()
  it("trains, is tested, and is a model with its labels and mean", function()
    local old, job = "/var/lib/digits/jobs/", "jobs/20170102-model/"
    local text = net_text(old .. "20170101-data/train_db")
    support.write_images(box.path "jobs/20170101-data/train_db", 10)
    box:write("jobs/20170101-data/mean.binaryproto", blobs.encode(dnn.full({ 1, 3, 6, 6 }, 90)))
    box:write("jobs/20170101-data/labels.txt", "blue\r\ngreen sea\r\nred\r\n")
    box:write(
      job .. "train_val.prototxt",
      (text:gsub("mean_value: 90", 'mean_file: "' .. old .. '20170101-data/mean.binaryproto"'))
    )
    box:write(job .. "deploy.prototxt", 'input: "data" input_shape { dim: [1, 3, 5, 5] }' .. BODY)
    box:write(job .. "solver.prototxt", SOLVER .. "snapshot: 9")

    contains(box.log("train", "--solver", job), '20170101-data/train_db" as jobs/')
    contains(box.log("test", "--model", job, "--iterations=5"), "] accuracy = 1\n")
    local log, net = support.logged(dnn.models.load, box.path(job))
    contains(log, "snapshot_iter_20.caffemodel")
    assert.same({ "blue", "green sea", "red" }, net.classes)
    expect.close(90, net.preprocessing.mean:mean(), 1e-6)
    assert.same({ 2, 3 }, net:eval()(dnn.zeros(2, 3, 5, 5)).shape)
  end)
end)
