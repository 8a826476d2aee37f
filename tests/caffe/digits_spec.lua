-- The pixels that a DIGITS model gets.
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local Sandbox = require "tests.runner.sandbox"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local support = require "tests.caffe.support"

local DEPLOY = [[input: "data" input_shape { dim: [1, 1, 4, 4] }
layer { name: "f" type: "InnerProduct" bottom: "data" top: "f" inner_product_param { num_output: 2 } }]]

describe("a DIGITS model", function()
  local box

  local function path(name) return box.folder .. "/" .. name end

  -- The input that the model in that folder makes of a ramp of 19x8, which rises to the right.
  local function input(folder)
    local _, net = support.logged(dnn.models.load, path(folder), path "net.caffemodel")
    return preprocessing
      .files(net.preprocessing, { path "ramp.png" })
      :batches { size = 1 }()[{ 1, 1 }]
  end

  local function downloaded(mode)
    box:write(
      "model/info.json",
      ('{"image resize mode": "%s", "image dimensions": [4, 4, 1]}'):format(mode)
    )
    return input "model"
  end

  setup(function()
    box = Sandbox.new()
    box:write("model/deploy.prototxt", DEPLOY)
    dnn.models.export(dnn.models.load(path "model/deploy.prototxt"), path "net.caffemodel")
    dnn.image.save(path "ramp.png", (dnn.range(0, 18) * 14 * dnn.ones(1, 8, 1)):to "u8")
  end)
  teardown(function() box:remove() end)

  -- The levels are Pillow's, at the sizes that DIGITS scales to.
  it("is resized with Pillow's filter, in its job's mode", function()
    expect.close({ 33, 93, 159, 219 }, downloaded("squash")[2], 0)
    expect.close({ 86, 112, 140, 166 }, downloaded("crop")[2], 0)
    expect.close({ 60, 104, 148, 192 }, downloaded("half_crop")[2], 0)
    local filled = downloaded "fill"
    expect.close({ 33, 93, 159, 219 }, filled[2], 0)
    assert.is_true((filled[1] - filled[2]):abs():max():item() > 50)
    expect.fails('"image resize mode" must be', downloaded, "stretch")
  end)

  it("finds the mode in its data set's job, and lays images on white", function()
    support.write_lmdb(path "jobs/20170101-data/train_db", { { { 1, 4, 4 }, ("\0"):rep(16), 0 } })
    box:write("jobs/20170101-data/status.pickle", "sS'resize_mode'\np12\nVcrop\np13\ns")
    box:write("jobs/model/deploy.prototxt", DEPLOY)
    box:write(
      "jobs/model/train_val.prototxt",
      [[layer { type: "Data" top: "data" data_param { source: "/old/jobs/20170101-data/train_db" } }]]
    )
    expect.close({ 86, 112, 140, 166 }, input("jobs/model")[2], 0)
    local _, net = support.logged(dnn.models.load, path "jobs/model", path "net.caffemodel")
    assert.equal("white", net.preprocessing.alpha)
  end)
end)
