-- Writes a Caffe net as Lua source.
local command = require "dnnlua.formats.caffe.command"
local devices = require "dnnlua.device"
local digits = require "dnnlua.formats.caffe.digits"
local export = require "dnnlua.formats.caffe.export"
local model = require "dnnlua.formats.caffe.model"

local parser = command.parser("export", "Writes a net as Lua, and its weights beside it.")
parser:option("--model", "a net's prototxt, or a DIGITS job folder"):count(1)
parser:option("--weights", "its caffemodel (default for a job: the last)")
parser:option("--out", "a file that ends in .lua"):count(1)
local flags = command.parse(parser)
if not flags.out:find "%.lua$" then parser:error "--out must end in .lua" end

devices.use "cpu" -- nothing is computed
local problem = command.attempt(function()
  local settings = { dialect = flags.dialect, stages = flags.stage, level = flags.level }
  local net = model.load(flags.model, flags.weights, settings)
  export(net, flags.out, flags.weights ~= nil or digits.is_job(flags.model))
end)
if problem then error(problem, 0) end
