-- Caffe's and SINGA's files.
local Job = require "dnnlua.interop.caffe.job"
local Phase = require "dnnlua.interop.caffe.job.phase"
local blobs = require "dnnlua.interop.caffe.blobs"
local caffe = require "tests.caffe.support"
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local entries = require "tests.fuzz.readers.entries"
local files = require "dnnlua.util.files"
local fixtures = require "tests.data.fixtures"
local read_plan = require "dnnlua.interop.caffe.read.solver"
local samples = require "tests.fuzz.samples"
local singa = require "dnnlua.interop.singa"
local syntax = require "dnnlua.util.protobuf.syntax"
local weights = require "dnnlua.interop.caffe.weights"

local readers, add = entries.list()

add {
  name = "prototxt",
  file = "input.prototxt",
  is_text = true,
  is_net = true,
  seeds = function() return { samples.DEPLOY, samples.OLD_DEPLOY, samples.SSD_DEPLOY } end,
  read = entries.load_and_run,
}

add {
  name = "caffemodel",
  file = "input.caffemodel",
  seeds = function()
    files.write("net.prototxt", samples.OLD_DEPLOY)
    local net = dnn.models.load "net.prototxt"
    return { entries.saved(function(path) weights.save(net, path) end, "seed.caffemodel") }
  end,
  read = function(path) entries.load_and_run("net.prototxt", path) end,
}

add {
  name = "binaryproto",
  file = "input.binaryproto",
  seeds = function() return { blobs.encode(dnn.ones(1, 3, 1, 2)) } end,
  read = blobs.read_mean,
}

local function open_job(path, snapshot)
  return Job.new(read_plan(syntax.read(path), {}), { snapshot = snapshot })
end

add {
  name = "solver",
  file = "input.prototxt",
  is_text = true,
  is_net = true,
  seeds = function()
    caffe.write_images("images", 6)
    return { samples.SOLVER }
  end,
  read = open_job,
}

-- Each is the file that a data layer names.
for _, case in ipairs {
  { "caffe-list", "ImageData", "image_data_param", "a.png 1\na.png\t0.5\n" },
  { "caffe-rows", "ImageData", "image_data_param", "a.png 1 0\na.png\t.5 -1\n", "label_dim: 2" },
  { "caffe-pairs", "ImageLabelmapData", "image_data_param", "a.png a.png\n" },
  {
    "caffe-windows",
    "WindowData",
    "window_data_param",
    "# 0 a.png 3 2 2 2\n1 1 0 0 1 1\n0 0 0 0 0 0",
  },
} do
  local text = "layer { type: '%s' top: 'x' top: 'y' transform_param { crop_size: 2 } "
    .. "%s { source: 'input.txt' batch_size: 4 %s } }"
  add {
    name = case[1],
    file = "input.txt",
    blames = 'layer ""',
    has_threads = case[2] == "ImageData",
    is_text = true,
    seeds = function()
      files.write("a.png", fixtures.plain_png(2, 2, 9))
      return { case[4] }
    end,
    read = function()
      local layer = text:format(case[2], case[3], case[5] or "")
      Phase.new(caffe.definition(layer), { dialect = "bvlc" }):next_batch()
    end,
  }
end

add {
  name = "solverstate",
  file = "input.solverstate",
  is_slow = true,
  seeds = function()
    caffe.write_images("images", 6)
    files.write("solver.prototxt", (samples.SOLVER:gsub("5, 5", "1, 1"):gsub("size: 5", "size: 1")))
    files.write(
      "longer.prototxt",
      (files.head("solver.prototxt"):gsub("max_iter: 2", "max_iter: 3"))
    )
    open_job("solver.prototxt"):run()
    return { files.head "snapshot_iter_2.solverstate" }
  end,
  read = function(path) open_job("longer.prototxt", path):run() end,
}

add {
  name = "singa",
  file = "input.conf",
  is_text = true,
  is_net = true,
  seeds = function()
    caffe.write_images("images", 6)
    return { samples.SINGA }
  end,
  read = function(path) Job.new(singa.plan(syntax.read(path), "images"), {}) end,
}

add {
  name = "pfm",
  file = "input.pfm",
  seeds = function() return { "Pf\n1 1\n-1.0\n\0\0\128\66", "PF 1 1 2 " .. ("abcd"):rep(3) } end,
  read = function(path)
    local pixels = require "dnnlua.interop.caffe.job.sources.pixels"
    pixels.read(files.records { path }, pixels.decoding(3), core.permutation(1))
  end,
}

return readers
