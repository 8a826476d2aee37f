-- dnn.data: the ways to get a data set, and tools for stored ones.
local tools = require "dnnlua.data.tools"

local data = {
  open = require "dnnlua.data.open",
  tensors = require "dnnlua.data.source.tensors",
  custom = require "dnnlua.data.source.custom",
  zip = require "dnnlua.data.zip",
  boxes = require("dnnlua.data.read.box_sets").boxes,
  augment = require "dnnlua.data.transform.augment",
  fashion_mnist = require "dnnlua.data.read.fashion_mnist",

  match_run = require("dnnlua.data.first_release").match_run,
  create_lmdb = tools.create_lmdb,
  mean = tools.mean,
  describe = tools.describe,
}

return data
