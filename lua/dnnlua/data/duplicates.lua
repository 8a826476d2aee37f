-- Finds the images that a set has twice, or that two sets share. A score on images that were
-- trained on is too high, and nothing else shows it.
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local host = require "dnnlua.tensor.host"
local numbers = require "dnnlua.util.numbers"

local duplicates = {}

-- Opening a set must stay quick. Among more examples than this, only those of one name are
-- compared, and no more than so many bytes are ever read.
local MOST_COMPARED, MOST_BYTES = 20000, 256 << 20

-- The copies of one image that are a larger share of a set than this would upset any split.
local MOST_COPIES = 0.1

---@type table<dnn.Dataset, dnn.Dataset> the training set that a held-out one has been compared with
local compared = setmetatable({}, { __mode = "kv" })

---The examples of some sets, one set after the other.
---@class dnn.Examples
---@field records dnn.core.Records[]
---@field indices integer[]

---@param ... dnn.Dataset
---@return dnn.Examples
local function examples_of(...)
  local records, indices = {}, {}
  for _, set in ipairs { ... } do
    for _, index in ipairs(host.numbers(set:indices())) do
      records[#records + 1], indices[#indices + 1] = set.source.stream.records, index
    end
  end
  return { records = records, indices = indices }
end

---Divides groups of places by a key, and keeps the parts that `matters` accepts.
---@param groups integer[][] each in rising order
---@param key_of fun(place: integer): any nil leaves the place out
---@param matters fun(group: integer[]): boolean
---@return integer[][]
local function refine(groups, key_of, matters)
  local kept = {}
  for _, group in ipairs(groups) do
    local first_with, by_first, parts = {}, {}, {}
    for _, place in ipairs(group) do
      local key = key_of(place)
      local first = key and first_with[key]
      if first and not by_first[first] then
        by_first[first] = { first }
        parts[#parts + 1] = by_first[first]
      end
      if first then
        table.insert(by_first[first], place)
      elseif key then
        first_with[key] = place
      end
    end
    for _, part in ipairs(parts) do
      if matters(part) then kept[#kept + 1] = part end
    end
  end
  return kept
end

---Groups of the places whose examples have the same bytes.
---@param examples dnn.Examples
---@param matters fun(group: integer[]): boolean
---@return integer[][]
---@return string qualifier "at least " if there were too many to compare all
local function find_copies(examples, matters)
  local records, indices = examples.records, examples.indices
  local function name(place)
    local _, key = records[place]:name(indices[place])
    return key:match "^.*/(.*)" or key
  end
  local function size(place) return core.record_size(records[place], indices[place]) end
  local function checksum(place) return core.record_checksum(records[place], indices[place]) end
  local groups, is_whole = { host.numbers(core.permutation(#indices)) }, #indices <= MOST_COMPARED
  if not is_whole then groups = refine(groups, name, matters) end
  groups = refine(groups, size, matters)
  local bytes = 0
  for _, group in ipairs(groups) do
    bytes = bytes + #group * size(group[1])
  end
  if bytes > MOST_BYTES then
    -- Groups of one name are small, so the budget goes to whole ones, and finds their copies.
    local affordable, budget = {}, MOST_BYTES
    for _, group in ipairs(refine(groups, name, matters)) do
      budget = budget - #group * size(group[1])
      if budget < 0 then break end
      affordable[#affordable + 1] = group
    end
    groups, is_whole = affordable, false
  end
  return refine(groups, checksum, matters), is_whole and "" or "at least "
end

---@param examples dnn.Examples
---@param place integer
---@return string
local function name_of(examples, place)
  return (examples.records[place]:name(examples.indices[place]))
end

---Says how many held-out images another set has too.
---@param train dnn.Dataset
---@param held_out dnn.Dataset
---@param role string what the first set's images do, such as "are trained on"
function duplicates.tell_of_shared(train, held_out, role)
  if not ((train.source or {}).stream and (held_out.source or {}).stream) then return end
  local examples, trained, count = examples_of(train, held_out), #train, 0
  local groups, qualifier = find_copies(
    examples,
    function(group) return group[1] <= trained and group[#group] > trained end
  )
  for _, group in ipairs(groups) do
    for _, place in ipairs(group) do
      if place > trained then count = count + 1 end
    end
  end
  if count == 0 then return end
  local message = "%s of the %s held-out images are the same as images that %s, "
    .. "so the scores will be too high; the first: %s and %s"
  local held, original = name_of(examples, groups[1][#groups[1]]), name_of(examples, groups[1][1])
  console.tell(
    message,
    qualifier .. numbers.commas(count),
    numbers.commas(#held_out),
    role,
    held,
    original
  )
end

---Says how many held-out images are also trained on. It says so once for two sets.
---@param train dnn.Dataset
---@param held_out dnn.Dataset
function duplicates.tell_of_leaks(train, held_out)
  if train == held_out or compared[held_out] == train then return end
  compared[held_out] = train
  duplicates.tell_of_shared(train, held_out, "are trained on")
end

---Says how many images lie in more than one class folder.
---@param set dnn.Dataset
function duplicates.tell_of_conflicts(set)
  local examples, labels = examples_of(set), host.numbers(set:labels())
  local groups, qualifier = find_copies(
    examples,
    function(group) return labels[group[1]] ~= labels[group[#group]] end
  )
  if not groups[1] then return end
  local message = "the same image has more than one label, in %s cases; the first: %s and %s"
  local one, other = name_of(examples, groups[1][1]), name_of(examples, groups[1][#groups[1]])
  console.tell(message, qualifier .. numbers.commas(#groups), one, other)
end

---Roboflow exports several changed copies of one photo, as NAME.rf.HASH.jpg.
---@param path string
---@return string
local function original_of(path) return path:match "^(.*)%.rf%.%x+%.%w+$" or path end

---Calls `join` for each example that shows the same image as an earlier one.
---@param set dnn.Dataset
---@param join fun(a: integer, b: integer) takes their indices in the source
---@return integer count of those examples
local function find_repeats(set, join)
  local examples, first_of, is_repeat, count = examples_of(set), {}, {}, 0
  local function add(first, place)
    join(examples.indices[first], examples.indices[place])
    count, is_repeat[place] = count + (is_repeat[place] and 0 or 1), true
  end
  for place = 1, set.source.stream.labels and #set or 0 do
    local path = original_of(name_of(examples, place))
    if first_of[path] then add(first_of[path], place) end
    first_of[path] = first_of[path] or place
  end
  local function can_stay_together(group) return #group <= MOST_COPIES * #set end
  for _, group in ipairs((find_copies(examples, function() return true end))) do
    for i = 2, can_stay_together(group) and #group or 0 do
      add(group[1], group[i])
    end
  end
  return count
end

---For each example that must stay on the same side of a split as an earlier one, the first of
---those. They are of one group, or show the same image.
---@param set dnn.Dataset
---@param tells? boolean a notice counts the repeated images
---@return table<integer, integer> by their indices in the source
function duplicates.companions(set, tells)
  local groups, first_of, earlier = set.source.groups, {}, {}
  local function first(index)
    while earlier[index] do
      index = earlier[index]
    end
    return index
  end
  local function join(a, b)
    a, b = first(a), first(b)
    if a ~= b then earlier[math.max(a, b)] = math.min(a, b) end
  end
  for _, index in ipairs(groups and host.numbers(set:indices()) or {}) do
    local group = assert(groups)[index]
    first_of[group] = first_of[group] or index
    join(first_of[group], index)
  end
  local count = set.source.stream and find_repeats(set, join) or 0
  if tells and count > 0 then
    local message = "%s of the %s examples repeat a file, and stay on its side of the split"
    console.tell(message, numbers.commas(count), numbers.commas(#set))
  end
  for index in pairs(earlier) do
    earlier[index] = first(index)
  end
  return earlier
end

return duplicates
