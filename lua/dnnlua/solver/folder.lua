-- A run's output folder.
local errors = require "dnnlua.util.errors"
local formats = require "dnnlua.formats"
local lfs = require "lfs"

local folder = {}

---@param path string
---@return any done
---@return string? why
local function make(path)
  if lfs.attributes(path, "mode") == "directory" then return true end
  local parent = path:match "^(.*[^/])/+[^/]+/*$"
  if parent then make(parent) end
  return lfs.mkdir(path)
end

---@param path string
---@return any done
---@return string? why
local function try_writing(path)
  local probe = path .. "/.probe"
  local file, why = io.open(probe, "w")
  if not file then return nil, why and why:sub(#probe + 3) end
  file:close()
  return os.remove(probe)
end

---Makes the folder, and fails now if the end of the run would.
---@param path string
function folder.prepare(path)
  local done, why = make(path)
  if done then
    done, why = try_writing(path)
  end
  if not done then errors.raise('cannot write to "%s": %s; choose another out', path, why) end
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
