-- A run's output folder: its names, its lock and its checkpoints' files.
local Aside = require "dnnlua.io.aside"
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"

local folder = {}

local EAGAIN, EACCES = 11, 13

folder.MODEL, folder.BEST, folder.CHECKPOINTS =
  "model.safetensors", "best.safetensors", "checkpoints"

-- What a run writes, as patterns.
local OWN = {
  "^model%.safetensors$",
  "^best%.safetensors",
  "^checkpoints$",
  "^run%.json$",
  "^details%.json$",
  "^metrics%.jsonl$",
  "^report%.html$",
  "^%l+%-predictions%.csv$",
  "^events%.out%.tfevents%..*%.dnnlua$",
}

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

---Keeps other processes out until the result is closed or this one ends, in whatever way. On a file
---system without locks it keeps nobody out.
---@param path string
---@param option string the setting that named it
---@return file*
function folder.lock(path, option)
  local file, why = io.open(path .. "/.lock", "a")
  if not file then errors.raise("cannot write %s; choose another folder for %s", why, option) end
  ---@cast file file*
  local _, _, errno = core.lock_file(file)
  if errno == EAGAIN or errno == EACCES then
    file:close()
    errors.raise("another process is training in %s; stop it, or choose another %s", path, option)
  end
  return file
end

---@param path string
---@param step integer
---@return string
function folder.checkpoint(path, step)
  return ("%s/%s/step-%08d.safetensors"):format(path, folder.CHECKPOINTS, step)
end

---@param path string
---@return string[] checkpoints the newest first
function folder.checkpoints(path)
  local inner, steps, paths = path .. "/" .. folder.CHECKPOINTS, {}, {}
  if files.kind(inner) ~= "directory" then return paths end
  for _, name in ipairs(files.list(inner)) do
    local digits = name:match "^step%-(%d+)%.safetensors$"
    if digits then
      table.insert(paths, inner .. "/" .. name)
      steps[paths[#paths]] = tonumber(digits)
    end
  end
  table.sort(paths, function(a, b) return steps[a] > steps[b] end)
  return paths
end

---Whether a file is the result, the best weights or a checkpoint of a run.
---@param path string
---@return boolean
function folder.owns(path)
  if not files.kind(path) then return false end
  local parent, name = files.parent(path), path:match "[^/]*$"
  if name == folder.MODEL or name == folder.BEST then
    return files.kind(parent .. "/" .. folder.CHECKPOINTS) == "directory"
  end
  local is_inside = files.are_same(parent, parent .. "/../" .. folder.CHECKPOINTS)
  return is_inside and name:find "^step%-%d+%.safetensors$" ~= nil
end

---Removes the halves of files that a killed process has left.
---@param path string
function folder.remove_drafts(path)
  local inner = path .. "/" .. folder.CHECKPOINTS
  os.remove(("%s/%s.partial"):format(path, folder.MODEL))
  os.remove(("%s/%s.partial"):format(path, folder.BEST))
  for _, name in ipairs(files.list(inner)) do
    if name:find "^step%-%d+%.safetensors%.partial$" then os.remove(inner .. "/" .. name) end
  end
end

---Moves what a run has written into a new subfolder.
---@param path string
---@return string? subfolder nil if there was nothing to keep
function folder.set_aside(path)
  os.remove(path .. "/" .. folder.CHECKPOINTS) -- if it is empty
  local aside, target = Aside.new(path .. "/", function() end), nil
  for _, name in ipairs(files.list(path)) do
    for _, pattern in ipairs(OWN) do
      if name:find(pattern) then target = aside:move(path .. "/" .. name) end
    end
  end
  return target and files.parent(target)
end

return folder
