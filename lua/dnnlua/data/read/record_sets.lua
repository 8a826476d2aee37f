-- Makes data sets of records. What folders, lists and LMDBs share: choosing the channels, leaving
-- out what cannot be read, and deciding between memory and streaming.
local Dataset = require "dnnlua.data.dataset"
local Stream = require "dnnlua.data.source.stream"
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local depth = require "dnnlua.data.source.depth"
local duplicates = require "dnnlua.data.duplicates"
local errors = require "dnnlua.util.errors"
local host = require "dnnlua.tensor.host"
local labels = require "dnnlua.data.labels"
local numbers = require "dnnlua.util.numbers"
local options = require "dnnlua.util.options"
local preload = require "dnnlua.data.source.preload"
local sampling = require "dnnlua.data.sampling"
local survey = require "dnnlua.data.source.survey"

local record_sets = {}

---@class dnn.RecordOptions: dnn.ImageOptions
---@field resident? boolean decode once and keep, or read on every pass
---@field skip_bad? boolean leave out and count what cannot be read
---@field encoding? string of lists, files of classes and folders' names, as iconv calls it
---@field raw_labels? boolean give labels as the file has them, in f32
---@field ignore? integer a raw label that need not be a class
---@field raw_order? "rgb"|"bgr"
---@field group_column? any "folder" makes a group of the images whose folders have one name

---Darknet's jobs are lenient. That is like `skip_bad`, but only the images' headers are read.
---@alias dnn.Leniency { is_lenient: boolean? }

record_sets.OPTIONS = options.merge(decoding.OPTIONS, {
  resident = { "boolean" },
  skip_bad = { "boolean", false },
  encoding = { "string" },
  group_column = { { "folder" } },
})

-- For files whose labels are numbers.
record_sets.LABEL_OPTIONS = {
  classes = { "table|count" },
  raw_labels = { "boolean", false },
  ignore = { "integer" },
}

-- It is fixed, so that a run does not depend on how much memory happened to be free.
local RESIDENT_BYTES = 2 << 30

---The records of one set.
---@class dnn.Part
---@field name string
---@field records dnn.core.Records
---@field labels? dnn.Tensor ready for use; without them, each record has its own
---@field classes? string[]
---@field skipped? string[] what its reader has left out already
---@field lost_labels? table<integer, true> those of the examples that its reader has left out
---@field targets? dnn.Targets if they are not labels or numbers
---@field target_names? string[]
---@field groups? string[] each record's
---@field empty_class? string as a source has it
---@field split? dnn.Split likewise

---The name of the folder that each image is in, or of the one above if that is just "images".
---@param records dnn.core.Records
---@return string[]
function record_sets.folder_names(records)
  local names = {}
  for index = 1, #records do
    local name, path = records:name(index)
    -- A database's keys start with their number, as in 00000412_patient/1.png.
    if name ~= path then path = path:gsub("^%d+_", "") end
    local folder = path:match "^(.*)/" or ""
    names[index] = folder:gsub("/[Ii]mages?$", ""):match "[^/]*$"
  end
  return names
end

---Grey if every image is. A raw Datum settles the matter for those after it.
---@param parts dnn.Part[]
---@return integer
local function find_channels(parts)
  local as_stored = decoding.new({}, 0)
  for _, part in ipairs(parts) do
    for piece in survey.pieces(core.permutation(#part.records), 64) do
      local _, facts = part.records:survey(as_stored, piece)
      local channels, is_encoded = survey.COLUMNS.channels, survey.COLUMNS.is_encoded
      for _, row in ipairs(facts:totable()) do
        if row[channels] > 1 or row[channels] == 1 and row[is_encoded] == 0 then
          return row[channels]
        end
      end
    end
  end
  return 1
end

---Checks the records' own labels, and names the classes if nothing else has.
---@param part dnn.Part
---@param facts dnn.Tensor
---@param faults dnn.core.Faults
---@param settings dnn.RecordOptions
local function check_labels(part, facts, faults, settings)
  if part.labels or settings.raw_labels and not part.classes then return end
  local largest = 0
  for piece, before in survey.pieces(survey.column(facts, "label")) do
    for i, label in ipairs(host.numbers(piece)) do
      local fault = label ~= settings.ignore and labels.fault(label, part.classes)
      if fault then
        faults[before + i] = part.records:name(before + i) .. ": " .. fault
      else
        largest = math.max(largest, label)
      end
    end
  end
  part.classes = part.classes or labels.names("dnn.data.open", largest + 1, 0)
end

---@param part dnn.Part
---@param facts dnn.Tensor the rows of those at fault become 0
---@param faults dnn.core.Faults
---@return dnn.Tensor? members
local function leave_out(part, facts, faults)
  if not next(faults) then return nil end
  local members = {}
  for index = 1, #facts do
    if faults[index] then
      facts[index]:zero_()
      table.insert(part.skipped, faults[index])
    else
      members[#members + 1] = index
    end
  end
  if #members == 0 then errors.raise("nothing in %s can be read; %s", part.name, faults[1]) end
  return sampling.indices(members)
end

---Leaving out bad examples must not take away a whole class.
---@param part dnn.Part
---@param set dnn.Dataset
local function refuse_empty_classes(part, set)
  if not (part.skipped[1] and set.targets == "label") then return end
  local lost, is_left = options.merge(part.lost_labels or {}), {}
  for _, label in ipairs(host.numbers(set:labels())) do
    is_left[label] = true
  end
  if part.labels then
    for _, label in ipairs(host.numbers(part.labels)) do
      lost[label] = true
    end
  end
  for label, name in ipairs(set.classes) do
    if lost[label] and not is_left[label] then
      local message = 'no example of the class "%s" in %s can be read; the first fault: %s'
      errors.raise(message, name, part.name, part.skipped[1])
    end
  end
end

---Looks at every record.
---@param part dnn.Part
---@param how dnn.Decoding
---@param settings dnn.RecordOptions|dnn.Leniency
---@return dnn.Tensor facts
---@return dnn.Tensor? members unless all are
local function scan(part, how, settings)
  local faults, all = {}, core.permutation(#part.records)
  local skips = settings.skip_bad or settings.is_lenient
  local facts = survey.facts(
    part.records,
    how,
    all,
    skips and { faults = faults, decodes = settings.skip_bad } or nil
  )
  check_labels(part, facts, faults, settings)
  if not skips then survey.stop_at(faults) end
  return facts, leave_out(part, facts, faults)
end

---@param part dnn.Part
---@param how dnn.Decoding
---@param first_index integer
---@param settings dnn.RecordOptions
---@return dnn.Stream
local function new_stream(part, how, first_index, settings)
  local first = survey.row(survey.facts(part.records, how, sampling.indices { first_index }), 1)
  return Stream.new {
    records = part.records,
    decoding = how,
    first_index = first_index,
    shape = { how.channels, first.height, first.width },
    dtype = first.holds_floats == 1 and "f32" or "u8",
    is_bgr = settings.bgr,
    is_encoded = first.is_encoded == 1,
    knows_colours = first.is_encoded == 1 or settings.raw_order ~= nil,
    labels = part.labels,
    targets = part.targets,
    raw_labels = settings.raw_labels,
    class_count = not part.labels and part.classes and #part.classes or nil,
    ignore = settings.ignore,
  }
end

---@param part dnn.Part
---@param how dnn.Decoding
---@param settings dnn.RecordOptions|dnn.Leniency
---@param room number the bytes that it may keep in memory
---@return dnn.Dataset set
---@return integer bytes that it keeps
local function open_part(part, how, settings, room)
  local facts, members, bytes = nil, nil, 0
  local needs_classes = not (part.classes or part.labels or settings.raw_labels)
  if settings.skip_bad or settings.is_lenient or needs_classes then
    facts, members = scan(part, how, settings)
  end
  local stream = new_stream(part, how, members and members[1]:item() or 1, settings)
  local source = stream ---@type dnn.Source
  if room > 0 and (facts or preload.estimate(stream) <= 2 * room) then
    facts = facts or scan(part, how, settings)
    bytes = preload.bytes(stream, facts)
    if bytes <= room then source = preload.source(stream, facts, members) end
  end
  source.target_names, source.groups = part.target_names, part.groups
  source.empty_class, source.split = part.empty_class, part.split
  function source.reopen(changes)
    local again = options.merge(part, { skipped = {} })
    return open_part(again, options.merge(how, changes), settings, room).source
  end
  local set = Dataset.new(source, not settings.raw_labels and part.classes or nil, members)
  return set, source == stream and 0 or bytes
end

---@param part dnn.Part
local function report_skipped(part)
  local count = #part.skipped
  if count == 0 then return end
  local message = "skipped %s bad example%s of %s; the first: %s"
  console.tell(message, numbers.commas(count), count == 1 and "" or "s", part.name, part.skipped[1])
end

---One set for each part. They have the same channels and classes.
---@param parts dnn.Part[]
---@param settings dnn.RecordOptions
---@return dnn.Dataset ...
function record_sets.open(parts, settings)
  if settings.ignore and not settings.raw_labels then
    errors.raise 'dnn.data.open: the option "ignore" needs { raw_labels = true }'
  end
  local how = decoding.new(settings, settings.channels or find_channels(parts), settings.raw_order)
  local all_records = { parts[1].records, parts[2] and parts[2].records }
  depth.settle(how, all_records, settings.range == nil and "auto" or settings.range)
  local sets, room = {}, RESIDENT_BYTES ---@type dnn.Dataset[], number
  if settings.resident ~= nil then room = settings.resident and math.huge or 0 end
  for i, part in ipairs(parts) do
    part.skipped, part.classes = part.skipped or {}, part.classes or parts[1].classes
    if settings.group_column == "folder" and not part.groups then
      part.groups = record_sets.folder_names(part.records)
    end
    local set, bytes = open_part(part, how, settings, room)
    sets[i], set.skipped, room = set, part.skipped, room - bytes
    if i == 1 then refuse_empty_classes(part, set) end
    report_skipped(part)
  end
  if sets[2] then duplicates.tell_of_leaks(sets[1], sets[2]) end
  return table.unpack(sets)
end

return record_sets
