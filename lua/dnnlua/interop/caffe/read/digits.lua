-- What a DIGITS job folder holds.
local decoding = require "dnnlua.data.source.decoding"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"
local options = require "dnnlua.util.options"
local records = require "dnnlua.run.records"

local digits = {}

---@param path string
---@return boolean
function digits.is_job(path) return files.kind(path) == "directory" end

---The first of these files that the folder has.
---@param folder string
---@param ... string
---@return string
function digits.file(folder, ...)
  for _, name in ipairs { ... } do
    local path = folder:gsub("/+$", "") .. "/" .. name
    if files.kind(path) then return path end
  end
  local message = files.kind(folder .. "/run.json")
      and "%s is a run's folder without %s; once it has a checkpoint, it serves predict, export and dnn.evaluate"
    or "%s has no %s, so it is neither a run's folder nor a DIGITS model job"
  errors.raise(message, folder, table.concat({ ... }, " or "))
  return folder
end

---@param prefix string of a job's snapshots
---@return number iteration at which its latest run ended, if that is known
local function last_iteration(prefix)
  local run = records.read(prefix .. ".report", records.RUN)
  return run and run.status ~= "running" and tonumber(run.step) or math.huge
end

---Snapshots from beyond the end of the latest run are an earlier run's.
---@param folder string
---@return string path of the snapshot with the most iterations
function digits.latest_weights(folder)
  local latest, most = "snapshot_iter_N.caffemodel", -1
  for _, name in ipairs(files.list(folder)) do
    local prefix, digits_of = name:match "^(.*)_iter_(%d+)%.caffemodel$"
    local iteration = tonumber(digits_of)
    if iteration and iteration > most and iteration <= last_iteration(folder .. "/" .. prefix) then
      latest, most = name, iteration
    end
  end
  return digits.file(folder, latest)
end

---The pickle of a data set's job holds many of DIGITS's own classes, so it is only searched.
---@param path string
---@return string?
local function pickled_mode(path)
  if not files.kind(path) then return nil end
  for word in files.head(path):gmatch "resize_mode[^\n]*\np%d+\n[SV]'?([%l_]+)" do
    for _, mode in ipairs(decoding.RESIZE_MODES) do
      if word == mode then return mode end
    end
  end
  return nil
end

---How a job's images were resized. A downloaded model says so itself, or else its data's job does.
---@param folder string
---@param of_data? string a path in the data set's job
---@return { mode: string?, size: integer[]? }
function digits.resizing(folder, of_data)
  local path = files.trim(folder) .. "/info.json"
  if not files.kind(path) then
    return { mode = of_data and pickled_mode(files.parent(of_data) .. "/status.pickle") }
  end
  local info = json.decode(files.head(path))
  if type(info) ~= "table" then errors.raise("%s is not JSON; correct it or remove it", path) end
  ---@cast info table
  local mode, sides, size = info["image resize mode"], info["image dimensions"], nil
  if mode then options.check(path, '"image resize mode"', mode, decoding.RESIZE_MODES) end
  if sides then
    options.check(path, '"image dimensions"', sides, "table")
    size = {
      options.check(path, "the height", sides[1], "count"),
      options.check(path, "the width", sides[2], "count"),
    }
  end
  return { mode = mode, size = size }
end

return digits
