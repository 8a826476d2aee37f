-- A run's output folder.
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.data.files"
local formats = require "dnnlua.formats"

local folder = {}

---Makes the folder, and fails now if the end of the run would.
---@param path string
---@param option string the setting that named it
function folder.prepare(path, option)
  files.make_folder(path)
  local probe = path .. "/.probe"
  local file, why = io.open(probe, "w")
  if not file then
    return errors.raise("cannot write %s; choose another folder for %s", why, option)
  end
  file:close()
  os.remove(probe)
end

---Saves the parameters and buffers under their paths in the net.
---@param path string
---@param net dnn.Module
---@return string file
function folder.save_weights(path, net)
  local tensors, names = net:tensors()
  local by_name, file = {}, path:gsub("/+$", "") .. "/weights.safetensors"
  for i, name in ipairs(names) do
    by_name[name] = tensors[i]
  end
  formats.save(file, by_name)
  return file
end

return folder
