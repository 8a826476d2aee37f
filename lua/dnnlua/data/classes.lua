-- Matches classes by name, wherever two sets meet, or a set and a model.
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local rearrange = require "dnnlua.ops.rearrange"
local text = require "dnnlua.util.text"

local classes = {}

---A function from a name to its label. It takes accents in either spelling.
---@param names string[]
---@return fun(name: string): integer?
function classes.index(names)
  local by_name = {}
  for label = #names, 1, -1 do
    by_name[text.composed(names[label])] = label
  end
  return function(name) return by_name[text.composed(name)] end
end

---The names without those that only spell an earlier one's accents otherwise. Names that differ in
---case or punctuation stay apart, with a notice.
---@param names string[]
---@param where string
---@return string[]
function classes.distinct(names, where)
  local label_of, kept, by_letters, twin = classes.index(names), {}, {}, nil
  for label, name in ipairs(names) do
    local letters = text.folded(name):gsub("[%s._-]", "")
    if label_of(name) == label then
      kept[#kept + 1] = name
      if by_letters[letters] and not twin and not tonumber(name) then
        twin = { by_letters[letters], name }
      end
      by_letters[letters] = name
    end
  end
  if twin then
    console.tell('%s has both "%s" and "%s", which count as two classes', where, twin[1], twin[2])
  end
  return kept
end

---@param names string[]
---@return boolean
function classes.are_numbers(names)
  for _, name in ipairs(names) do
    if not name:find "^%d+$" then return false end
  end
  return true
end

---The first number, if the names count up from 0 or 1, as those of unnamed labels do.
---@param names string[]
---@return integer?
local function first_number(names)
  local first = names[1] == "0" and 0 or 1
  for i, name in ipairs(names) do
    if name ~= tostring(first + i - 1) then return nil end
  end
  return first
end

---Like `index`, but "07" and "7" are one number.
---@param names string[]
---@return fun(name: string): integer?
local function numeric_index(names)
  local by_number = {}
  for label, name in ipairs(names) do
    by_number[tonumber(name)] = label
  end
  return function(name) return by_number[tonumber(name)] end
end

---For each of a set's labels, the one that its class has among `wanted`, or 0.
---@param own string[]
---@param wanted string[]
---@return integer[]
local function labels_by_name(own, wanted)
  local label_of, labels = classes.index(wanted), {}
  local by_number = classes.are_numbers(own)
    and classes.are_numbers(wanted)
    and numeric_index(wanted)
  for i, name in ipairs(own) do
    labels[i] = label_of(name) or by_number and by_number(name) or 0
    if wanted[i] == name then labels[i] = i end -- ImageNet has two classes called "crane"
  end
  return labels
end

---The first class that has examples and no label among the wanted ones.
---@param set dnn.Dataset
---@param labels integer[]
---@return string?
local function find_stranger(set, labels)
  -- The first and the last entry are for what is no class, such as an empty row of boxes.
  local is_strange, is_complete = { 0 }, true
  for label, wanted in ipairs(labels) do
    is_strange[label + 1], is_complete = wanted == 0 and 1 or 0, is_complete and wanted > 0
  end
  if is_complete then return nil end
  table.insert(is_strange, 0)
  local own = set:labels()
  if set.targets == "boxes" then own = own:select(3, 1):abs() end
  local places = (own:reshape(-1):to "i32" + 1):clamp(1, #is_strange)
  local found = core.from_numbers("u8", { #is_strange }, is_strange):index_select(1, places)
  if found:max():item() == 0 then return nil end
  return set.classes[places[found:argmax():item()]:item() - 1]
end

---Whether a set's labels can only mean places among `wanted`, since one side has no names.
---@param set dnn.Dataset
---@param wanted string[]
---@return boolean
local function goes_by_place(set, wanted)
  local own = set.classes --[[@as string[] ]]
  local first = first_number(own)
  if first == 0 and not classes.are_numbers(wanted) then return #own <= #wanted end
  if #own ~= #wanted then return false end
  if first and classes.are_numbers(wanted) then
    -- A net that has learnt from tensors counts from 1, and an LMDB or IDX file from 0.
    local has_files = set.source.stream and set.source.stream.labels
    return first == 0 and first_number(wanted) == 1 and not has_files
  end
  if first then return true end
  return first_number(wanted) ~= nil and not classes.are_numbers(own)
end

---For each of a set's labels, the one that its class has among `wanted`.
---@param set dnn.Dataset
---@param wanted string[]
---@param owner string who has the wanted classes, for messages
---@return integer[]? labels nil if all stay as they are
function classes.match(set, wanted, owner)
  local own = set.classes --[[@as string[] ]]
  -- The unnamed labels of tensors count from 1, and are places whatever the other side calls them.
  if not set.source.stream and first_number(own) == 1 and #own <= #wanted then return nil end
  local labels = labels_by_name(own, wanted)
  local stranger = find_stranger(set, labels)
  if stranger and goes_by_place(set, wanted) then return nil end
  if stranger then
    local message = 'the set has a class "%s", and %s has not; did you mean "%s"?'
    errors.raise(message, stranger, owner, errors.nearest(stranger, wanted))
  end
  for own_label, label in ipairs(labels) do
    if label ~= own_label then return labels end
  end
  return nil
end

---A source that gives the examples of another, with other labels.
---@param source dnn.Source
---@param labels integer[] the new one for each old one
---@return dnn.Source
function classes.relabel(source, labels)
  -- The first entry is for rows of boxes that are empty.
  local with_zero, copies = table.move(labels, 1, #labels, 2, { 0 }), {}
  local lookup = core.from_numbers("i32", { #with_zero }, with_zero)
  local function renumber(old, on_device)
    local places = old:reshape(-1):to "i32" + 1
    return on_device:index_select(1, places, { checked = false }):reshape(old.shape):to(old.dtype)
  end
  local function convert(targets, on_device)
    if source.targets ~= "boxes" then return renumber(targets, on_device) end
    local class = targets:slice(3, 1, 1) -- A crowd's is negated.
    return rearrange.cat(
      { renumber(class:abs(), on_device) * class:sign(), targets:slice(3, 2, 5) },
      3
    )
  end
  local relabelled = setmetatable({}, { __index = source })
  function relabelled.labels_of(_, indices) return convert(source:labels_of(indices), lookup) end
  function relabelled.feed(_, pass, pipeline)
    copies[pass.device] = copies[pass.device] or lookup:to(pass.device)
    return source:feed(pass, pipeline)
  end
  function relabelled.unpack(_, raw, pipeline)
    local inputs, targets = source:unpack(raw, pipeline)
    return inputs, convert(targets, copies[targets.device])
  end
  return relabelled
end

return classes
