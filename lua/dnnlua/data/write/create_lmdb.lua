-- Writes data sets as LMDBs of Datums, as Caffe's convert_imageset does.
local Progress = require "dnnlua.util.progress"
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local depth = require "dnnlua.data.source.depth"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local host = require "dnnlua.tensor.host"
local json = require "dnnlua.util.json"
local lmdb = require "dnnlua.data.read.lmdb"
local messages = require "dnnlua.data.write.caffe_messages"
local options = require "dnnlua.util.options"
local random = require "dnnlua.ops.random"
local sampling = require "dnnlua.data.sampling"
local shapes = require "dnnlua.graph.shape"
local survey = require "dnnlua.data.source.survey"

---@class dnn.CreateLmdbOptions
---@field encode "raw"|"png"|"jpeg"|"original"
---@field quality integer of a JPEG
---@field shuffle boolean
---@field seed integer
---@field prefix string of the images' paths, which keys leave out

local TRANSACTION_BYTES, MOST_RECORDS = 64 << 20, 1024
local LONGEST_KEY = 511

---Floats are never taken for colours, so their planes keep their order.
---Each record may have a size of its own.
---@param stream dnn.Stream of float Datums
---@param indices dnn.Tensor
---@param labels dnn.Tensor
---@return string[] datums
local function pack_floats(stream, indices, labels)
  local facts, datums = survey.facts(stream.records, stream.decoding, indices), {}
  for i, label in ipairs(host.numbers(labels)) do
    local size = survey.row(facts, i)
    local shape = { stream.shape[1], size.height, size.width }
    local pixels = core.empty(indices.device, "f32", { size.height, size.width, shape[1] })
    survey.stop_at(
      stream.records:decode(stream.decoding, indices:slice(1, i, i), facts:slice(1, i, i), pixels)
    )
    datums[i] = messages.datum(shape, "f32", pixels:permute(3, 1, 2):tobytes(), label)
  end
  return datums
end

---@param stream dnn.Stream
---@param indices dnn.Tensor
---@param labels dnn.Tensor
---@param settings dnn.CreateLmdbOptions
---@return string[] datums
---@return string[] names
local function pack_records(stream, indices, labels, settings)
  -- Raw Datums of an unknown order count as BGR, so that Caffe reads the same planes from the copy.
  local how = options.merge(stream.decoding, { swaps_raw = not stream.knows_colours or nil })
  how.gives_floats = nil
  local faults, datums
  if stream.dtype == "f32" and not stream.is_encoded and settings.encode == "raw" then
    datums = pack_floats(stream, indices, labels)
  else
    faults, datums = stream.records:pack(how, indices, labels, settings.encode, settings.quality)
    survey.stop_at(faults)
  end
  local names = {}
  for i, index in ipairs(host.numbers(indices)) do
    local _, name = stream.records:name(index)
    names[i] = name:sub(1, #settings.prefix) == settings.prefix and name:sub(#settings.prefix + 1)
      or name
  end
  return datums, names
end

---@param set dnn.Dataset whose source is tensors
---@param indices dnn.Tensor
---@param labels dnn.Tensor
---@return string[] datums
---@return integer[] names
local function pack_tensors(set, indices, labels)
  local images, shape, datums = set.source:unpack(indices, set.pipeline), set.source.shape, {}
  if shape[1] == 3 and not set.source.has_unknown_colours then
    images = images:index_select(2, sampling.indices { 3, 2, 1 })
  end
  local bytes = images:tobytes()
  local each = #bytes // #indices
  for i, label in ipairs(host.numbers(labels)) do
    datums[i] = messages.datum(shape, images.dtype, bytes:sub((i - 1) * each + 1, i * each), label)
  end
  return datums, host.numbers(indices)
end

---@param set dnn.Dataset
---@param folder string
---@param split? dnn.Split the part that it is of its source
local function write_notes(set, folder, split)
  local stream, notes = set.source.stream, { classes = set.classes, channels = set.source.shape[1] }
  notes.version, notes.split = lmdb.NOTES_VERSION, split
  local knows_colours = not set.source.has_unknown_colours and (not stream or stream.knows_colours)
  if knows_colours then notes.raw_order = "bgr" end
  -- A model that learns from the database must read its images' originals in the same way.
  notes.range = depth.range_of(set.source)
  if stream and stream.decoding.short_side > 0 then
    notes.short_side = stream.decoding.short_side
  end
  files.write(folder .. "/" .. lmdb.NOTES, json.encode(notes, true) .. "\n")
end

---@param set dnn.Dataset
---@param folder string
---@param path string that it will have
---@param settings dnn.CreateLmdbOptions
local function write_set(set, folder, path, settings)
  local function check(result, why) return result or errors.raise("cannot write %s: %s", path, why) end
  files.make_folder(folder)
  local writer <close> = check(core.create_lmdb(folder))
  local progress <close> = Progress.new("writing", #set)
  local source, order =
    set.source,
    set:indices(settings.shuffle and core.permutation(#set, random.stream(settings.seed)()) or nil)
  local size = math.max(
    math.min(TRANSACTION_BYTES // shapes.count(source.shape), MOST_RECORDS),
    core.thread_count()
  )
  for indices, before in survey.pieces(order, size) do
    local labels, parts = (source:labels_of(indices) - 1):to "i32", {}
    local datums, names
    if source.stream then
      datums, names = pack_records(source.stream, indices, labels, settings)
    else
      datums, names = pack_tensors(set, indices, labels)
    end
    for i, datum in ipairs(datums) do
      parts[2 * i - 1], parts[2 * i] =
        (("%08d_"):format(before + i - 1) .. names[i]):sub(1, LONGEST_KEY), datum
    end
    check(writer:append(parts))
    progress:show(before + #indices)
  end
  check(writer:sync())
end

---One set becomes the database `path`, and two become its folders train and val. Jobs name those
---folders, so a test set is in val too, and its notes say what it is. Nothing is at `path` until
---all is.
---@param sets dnn.Dataset[] as dnn.data.open gives them
---@param path string
---@param settings dnn.CreateLmdbOptions
return function(sets, path, settings)
  local source = sets[1].source
  local holds_images = #source.shape == 3 and (source.dtype == "u8" or source.dtype == "f32")
  if not source.stream and not (holds_images and settings.encode == "raw") then
    errors.raise "HDF5, IDX and CIFAR files can only be stored raw, and only if they hold images"
  elseif sets[1].targets ~= "label" then
    errors.raise "a Datum holds one class, and this set has other targets"
  end
  if source.stream and source.stream.decoding.gives_floats and settings.encode ~= "original" then
    local message = "the images have 16 bits, and their levels from %g to %g are stored in 8; "
      .. "--encode original keeps them all"
    console.tell(message, table.unpack(depth.range_of(source) or {}))
  end
  files.create_folder(path, function(draft)
    for i, set in ipairs(sets) do
      local part = sets[2] and (i == 1 and "/train" or "/val") or ""
      write_set(set, draft .. part, path .. part, settings)
      write_notes(set, draft .. part, i == 2 and set.source.split or nil)
    end
  end)
  if sets[2] and sets[2].source.split == "test" then
    console.tell("%s/val holds the test set, which finetune will only score", path)
  end
end
