-- Reads an LMDB of Caffe's Datums.
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.data.files"
local json = require "dkjson"
local labels = require "dnnlua.data.labels"
local lfs = require "lfs"
local options = require "dnnlua.util.options"
local record_sets = require "dnnlua.data.record_sets"

local lmdb = {}

-- What Datums cannot say, beside a database that dnnlua has made: classes, channels and raw_order.
lmdb.NOTES = "dnnlua.json"

local OPTIONS = options.merge(record_sets.OPTIONS, record_sets.LABEL_OPTIONS, {
  resident = { "boolean", false },
  raw_order = { { "rgb", "bgr" } },
})

local MAGIC, MAGIC_AT = ("=I4"):pack(0xbeefc0de), 17

-- A process may open a database only once, so the sets that read it share its records.
local open_records = setmetatable({}, { __mode = "v" })

---@param path string
---@return boolean
function lmdb.recognises(path)
  if files.kind(path) == "directory" then return files.kind(path .. "/data.mdb") ~= nil end
  return path:find "%.mdb$" ~= nil or files.head(path, MAGIC_AT + 3):sub(MAGIC_AT) == MAGIC
end

---@param path string
---@param file string that holds the data
---@return dnn.core.Records
local function records_at(path, file)
  if files.head(file, MAGIC_AT + 3):sub(MAGIC_AT) ~= MAGIC then
    errors.raise("%s is not an LMDB, or is damaged", file)
  end
  local facts = assert(lfs.attributes(file))
  local identity = table.concat({ facts.dev, facts.ino, facts.size, facts.change }, " ")
  local records, why = open_records[identity], nil
  if records then return records end
  records, why = core.lmdb_records(path)
  if not records then errors.raise("%s: %s", path, why) end
  ---@cast records -nil
  if records:is_unlocked() then
    io.stderr:write(
      "dnnlua: ",
      path,
      " cannot be locked; nothing may write to it while it is read\n"
    )
  end
  open_records[identity] = records
  return records
end

---@param path string
---@return table
local function read_notes(path)
  if not files.kind(path) then return {} end
  local notes = json.decode(files.head(path))
  if type(notes) ~= "table" then errors.raise("%s is not JSON; correct it or remove it", path) end
  local known = { classes = notes.classes, channels = notes.channels, raw_order = notes.raw_order }
  return options.read(
    path,
    known,
    { classes = { "table" }, channels = { "count" }, raw_order = OPTIONS.raw_order }
  )
end

---@param path string a folder, or the one file of a database
---@param settings? table
---@return dnn.Dataset
function lmdb.open(path, settings)
  settings = options.read("dnn.data.open", settings, OPTIONS)
  path = path == "data.mdb" and "." or path:gsub("(.)/data%.mdb$", "%1")
  local records = records_at(path, files.kind(path) == "directory" and path .. "/data.mdb" or path)
  local notes = read_notes(path .. "/" .. lmdb.NOTES)
  settings.channels = settings.channels or notes.channels
  settings.raw_order = settings.raw_order or notes.raw_order
  local classes = settings.classes or not settings.raw_labels and notes.classes or nil
  classes = classes and labels.names("dnn.data.open", classes, 0)
  return record_sets.open({ { name = path, records = records, classes = classes } }, settings)
end

return lmdb
