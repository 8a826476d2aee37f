-- The files that a run saves: sealed model files, with a `training` entry in their metadata.
-- doc/formats.md has the format.
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"
local options = require "dnnlua.util.options"
local refuse_later = require "dnnlua.util.refuse_later"
local safetensors = require "dnnlua.formats.safetensors"
local seal = require "dnnlua.formats.seal"

local checkpoint = {}

local VERSION = 1

---@alias dnn.Tensors table<string, dnn.Tensor>

---@class dnn.Mark A test's figures.
---@field step integer
---@field loss number
---@field accuracy? number
---@field samples? integer

---@class dnn.Training
---@field version? integer
---@field step integer
---@field steps integer the length that the run had
---@field recipe table
---@field score? dnn.Mark the latest; in best.safetensors, its own
---@field progress? dnn.RunProgress in a checkpoint
---@field result? dnn.Result in model.safetensors

---@class dnn.Checkpoint
---@field path string
---@field tensors dnn.Tensors on the CPU
---@field model? string the JSON of the model's description, if the net has one
---@field training dnn.Training

---@param saved dnn.Checkpoint
---@return dnn.core.TensorFile
function checkpoint.file(saved)
  local training = json.encode(options.merge(saved.training, { version = VERSION }))
  return seal.file(saved.path, saved.tensors, { dnnlua = saved.model, training = training })
end

---@param path string
---@return dnn.Tensors
---@return table<string, string> metadata
local function load(path)
  if not seal.check(path) then errors.raise("%s is damaged, or was not written by a run", path) end
  return safetensors.load(path, function(tensor) return tensor end)
end

---A file from a later release is an error, since passing it over would lose its work.
---@param path string
---@return dnn.Checkpoint? saved nil if it is damaged
---@return string? why
function checkpoint.read(path)
  files.open(path):close() -- one that may not be read is not damaged
  local ok, tensors, metadata = pcall(load, path)
  if not ok then
    if not tostring(tensors):find(path, 1, true) then error(tensors, 0) end
    return nil, errors.without_place(tensors)
  end
  local training = json.decode_figures(metadata.training or "") or {}
  refuse_later(path, training.version, VERSION)
  if math.type(training.step) ~= "integer" or type(training.recipe) ~= "table" then
    return nil, path .. " has no record of its training"
  end
  return { path = path, tensors = tensors, model = metadata.dnnlua, training = training }
end

return checkpoint
