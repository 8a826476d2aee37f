-- Reads a database of Caffe's Datums: an LMDB, or a LevelDB.
local classes = require "dnnlua.data.classes"
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local host = require "dnnlua.tensor.host"
local json = require "dnnlua.util.json"
local labels = require "dnnlua.data.labels"
local lfs = require "lfs"
local options = require "dnnlua.util.options"
local record_sets = require "dnnlua.data.read.record_sets"
local splits = require "dnnlua.data.read.splits"

local lmdb = { has_records = true }

-- What Datums cannot say, beside a database that dnnlua has made: the keys of NOTED.
lmdb.NOTES, lmdb.NOTES_VERSION = "dnnlua.json", 1

local OPTIONS = options.merge(record_sets.OPTIONS, record_sets.LABEL_OPTIONS, {
  resident = { "boolean", false },
  raw_order = { { "rgb", "bgr" } },
})

local NOTED = {
  classes = { "table" },
  channels = { "count" },
  raw_order = OPTIONS.raw_order,
  range = { "table" },
  short_side = { "count" },
  split = { { "train", "val", "test" } },
}

-- LMDB 1.0 has a longer page header than 0.9, which Caffe and this reader use.
local MAGIC, MAGIC_AT, LATER_MAGIC_AT = ("=I4"):pack(0xbeefc0de), 17, 25
local MOST_CHANNELS, USUAL_CLASSES = 1 << 24, 1000

-- A process may lock a database only once, so the sets that read it share its records. If it has
-- been written to since, it is opened again under the first lock, which guards newer pages too.
local open_records = setmetatable({}, { __mode = "v" })
local lock_holders = setmetatable({}, { __mode = "k" })
local versions = {}

---@param folder string
---@return boolean
local function is_leveldb(folder)
  return files.kind(folder .. "/CURRENT") == "file" and not files.kind(folder .. "/data.mdb")
end

---@param folder string
---@return boolean
local function is_database(folder)
  return files.kind(folder .. "/data.mdb") ~= nil or is_leveldb(folder)
end

---@param file string
---@param at integer
---@return boolean
local function has_magic(file, at) return files.head(file, at + 3):sub(at) == MAGIC end

---@param path string
---@return boolean
function lmdb.recognises(path)
  if files.kind(path) ~= "directory" then
    return path:find "%.mdb$" ~= nil or has_magic(path, MAGIC_AT) or has_magic(path, LATER_MAGIC_AT)
  end
  return is_database(path) or splits.find(path, is_database, is_database) ~= nil
end

---Opening one reads all of it, so the sets that read it share its records until it changes.
---@param path string
---@return dnn.core.Records
local function leveldb_records(path)
  local version = { files.identity(path) }
  for _, name in ipairs(files.list(path)) do
    table.insert(version, ("%s %s"):format(name, lfs.attributes(path .. "/" .. name, "size")))
  end
  local key = table.concat(version, "/")
  local records, why = open_records[key], nil
  if not records then
    records, why = core.leveldb_records(path)
  end
  open_records[key] = records or errors.raise("%s: %s", path, why)
  return open_records[key]
end

---@param path string
---@return dnn.core.Records
local function records_at(path)
  if is_leveldb(path) then return leveldb_records(path) end
  local file = files.kind(path) == "directory" and path .. "/data.mdb" or path
  files.refuse_empty(file)
  if not has_magic(file, MAGIC_AT) then
    local later = "%s has the format of LMDB 1.0, and dnnlua reads that of 0.9, as Caffe does; "
      .. "copy it with mdb_dump of 1.0 and mdb_load of 0.9"
    errors.raise(
      has_magic(file, LATER_MAGIC_AT) and later or "%s is not an LMDB, or is damaged",
      file
    )
  end
  local facts = assert(lfs.attributes(file))
  local identity, version = facts.dev .. " " .. facts.ino, facts.size .. " " .. facts.change
  local former = open_records[identity]
  if former and versions[identity] == version then return former end
  if versions[identity] and not former then collectgarbage() end -- it may be yet to close
  local records, why = core.lmdb_records(path, not former)
  if not records then errors.raise("%s: %s", path, why) end
  ---@cast records -nil
  if not former and records:is_unlocked() then
    console.tell("%s cannot be locked; nothing may write to it while it is read", path)
  end
  open_records[identity], versions[identity], lock_holders[records] = records, version, former
  return records
end

---@param database string
---@return table
local function read_notes(database)
  local path = database .. "/" .. lmdb.NOTES
  if not files.kind(path) then return {} end
  local notes = json.decode(files.head(path))
    or errors.raise("%s is not JSON; correct it or remove it", path)
  ---@cast notes -nil
  errors.refuse_later(path, notes.version, lmdb.NOTES_VERSION)
  local known = {}
  for name in pairs(NOTED) do
    known[name] = notes[name]
  end
  known = options.read(path, known, NOTED)
  decoding.check_range(path, known.range)
  if (known.channels or 1) > MOST_CHANNELS then errors.raise("%s has too many channels", path) end
  known.classes = known.classes and labels.names(path, known.classes, 0)
  return known
end

---@param path string
---@return string[] databases the one at `path`, or the training and held-out ones in it
local function find_databases(path)
  if path:find "/data%.mdb$" or path == "data.mdb" then return { path:match "^(.+)/" or "." } end
  if is_database(path) or files.kind(path) ~= "directory" then return { path } end
  local chosen = splits.find(path, is_database, is_database)
  if chosen then splits.tell_of_others(path, chosen, is_database) end
  return chosen or { path }
end

---The names that a database's labels have in its notes, if `wanted` has any of them at another
---place. Otherwise `wanted` names the labels, as it does those of a database without notes.
---@param database string
---@param wanted string[]
---@return string[]?
local function names_to_match(database, wanted)
  local noted, label_of = read_notes(database).classes, classes.index(wanted)
  for label, name in ipairs(noted or {}) do
    if label_of(name) and wanted[label] ~= name then return noted end
  end
  return nil
end

---@param path string a folder, or the one file of a database
---@param settings? table
---@return dnn.Dataset ...
function lmdb.open(path, settings)
  settings = options.read("dnn.data.open", settings, OPTIONS)
  local databases, parts = find_databases(path), {}
  local notes = read_notes(databases[1])
  settings.channels = settings.channels or notes.channels
  settings.raw_order = settings.raw_order or notes.raw_order
  if not (settings.size or settings.short_side) then settings.short_side = notes.short_side end
  if settings.range == nil or settings.range == "auto" then settings.range = notes.range end
  local wanted = settings.classes or not settings.raw_labels and notes.classes or nil
  wanted = wanted and labels.names("dnn.data.open", wanted, 0)
  local goes_by_name = wanted and not settings.raw_labels and type(settings.classes) ~= "number"
  for i, name in ipairs(databases) do
    local own = wanted
    if goes_by_name and settings.classes then
      own = names_to_match(name, assert(wanted)) or wanted
    elseif goes_by_name then
      own = read_notes(name).classes or wanted
    end
    parts[i] = { name = name, records = records_at(name), classes = own }
    parts[i].split = read_notes(name).split or splits.of_folder(name)
  end
  local sets = { record_sets.open(parts, settings) }
  -- A small database may well have just a few of ImageNet's labels.
  if not wanted and #(sets[1].classes or {}) > USUAL_CLASSES then
    local ids = labels.sparse_ids(host.numbers(sets[1]:labels() - 1))
    wanted = ids and labels.name_ids(path, ids)
    goes_by_name = wanted
  end
  if goes_by_name then
    for i, set in ipairs(sets) do
      sets[i] =
        set:with_classes(assert(wanted), settings.classes and "the option classes" or databases[1])
    end
  end
  return table.unpack(sets)
end

---One database, for a reader with rules of its own.
---@param path string
---@return dnn.core.Records
---@return { classes: string[]?, channels: integer?, short_side: integer? } notes
function lmdb.records(path)
  local database = find_databases(path)[1]
  return records_at(database), read_notes(database)
end

---@param database string
---@return string[]? classes that are noted beside it
function lmdb.classes_of(database) return read_notes(database).classes end

return lmdb
