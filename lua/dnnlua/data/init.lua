-- dnn.data: the ways to get a data set.
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.data.files"
local options = require "dnnlua.util.options"

local data = {
  tensors = require "dnnlua.data.tensors",
  custom = require "dnnlua.data.custom",
  augment = require "dnnlua.data.augment",
  fashion_mnist = require "dnnlua.data.fashion_mnist",
}

-- Asked in this order. Each has `recognises(path)` and `open(path, settings)`.
local READERS = {
  require "dnnlua.data.lmdb",
  require "dnnlua.data.idx",
  require "dnnlua.data.cifar",
  require "dnnlua.data.lists",
  (require "dnnlua.data.folders"),
}

---Opens whatever kind of data set is at `path`.
---@param path string
---@param settings? table
---@return dnn.Dataset set
---@return dnn.Dataset? held_out if `path` has a training part and a validation or test part
function data.open(path, settings)
  path = options.check("dnn.data.open", "the path", path, "string"):gsub("(.)/+$", "%1")
  if not files.kind(path) then errors.raise("%s: no such file or folder", path) end
  local found
  for _, reader in ipairs(READERS) do
    found = found or reader.recognises(path) and reader
  end
  if not found then
    local kinds = "an LMDB, a folder of class folders, a list or CSV file, or IDX or CIFAR files"
    errors.raise("%s is not a data set; give %s", path, kinds)
  end
  return found.open(path, settings)
end

return data
