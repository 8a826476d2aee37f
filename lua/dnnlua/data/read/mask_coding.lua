-- Works out how a set's masks name their classes: by index, by colour, or as black and white, and
-- which value marks the void pixels, which count for nothing.
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"

local codings = {}

---One file, as core/records/masks.h has it.
---@class dnn.MaskFile
---@field path string
---@field runs string
---@field height integer
---@field width integer
---@field has_palette boolean
---@field entries { colour: integer, level: integer, count: integer, value: any }[]

---@class dnn.MaskCoding
---@field classes string[]
---@field values dnn.MaskValue[] of each class
---@field is_void table<dnn.MaskValue, true>
---@field is_smoothed? boolean levels are rounded to black and white

local TRANSPARENT, NO_LEVEL = -1, -1
local WHITE, VOC_VOID = 255, "#e0e0c0"
local MOST_CLASSES = 255

-- Indices are small or dense. More scattered values than this are a picture's, and no classes.
local FEW = 64

local IS_VOID_NAME = { void = true, ignore = true, __ignore__ = true }

---Pascal VOC's palette, which LabelMe and CVAT use too, spreads an index's bits over the channels.
---@param index integer
---@return string colour
local function usual_colour(index)
  local colour = 0
  for bit = 0, 7 do
    colour = colour | (index >> bit & 1) << (8 * (2 - bit % 3) + 7 - bit // 3)
  end
  return ("#%06x"):format(colour)
end

---@param colour integer
---@return boolean
local function is_grey(colour) return colour == TRANSPARENT or colour == (colour & 0xff) * 0x010101 end

---A palette's indices count only if all files agree on them, since programs that shrink PNGs give
---each file a palette of its own.
---@param masks dnn.MaskFile[]
---@return "level"|"grey"|"colour" what tells the classes apart
---@return boolean has_black_ink all that is not transparent is black
local function find_key(masks)
  local palette, has_levels, are_grey, kinds, are_black, is_clear = {}, true, true, {}, true, false
  for _, mask in ipairs(masks) do
    kinds[mask.has_palette] = true
    for _, entry in ipairs(mask.entries) do
      if mask.has_palette then palette[entry.level] = palette[entry.level] or entry.colour end
      local is_odd = mask.has_palette and palette[entry.level] ~= entry.colour
      has_levels = has_levels and entry.level ~= NO_LEVEL and not is_odd
      are_grey = are_grey and is_grey(entry.colour)
      are_black = are_black and entry.colour <= 0
      is_clear = is_clear or entry.colour == TRANSPARENT
    end
  end
  local has_black_ink = are_black and is_clear and not kinds[true]
  if has_levels and not (are_grey and kinds[true] and kinds[false]) then
    return "level", has_black_ink
  end
  return are_grey and "grey" or "colour", has_black_ink
end

---@param colour integer
---@return string
local function spell_colour(colour) return ("#%06x"):format(math.max(colour, 0)) end

---@param masks dnn.MaskFile[]
---@param values dnn.MaskValue[]
---@return boolean are_all the masks have no other colours than these, and void
local function have_colours(masks, values)
  local is_listed = { [VOC_VOID] = type(values[1]) == "string" }
  for _, value in ipairs(values) do
    is_listed[value] = true
  end
  for _, mask in ipairs(masks) do
    for _, entry in ipairs(mask.entries) do
      if not is_listed[spell_colour(entry.colour)] then return false end
    end
  end
  return true
end

---Gives each entry of each mask its `value`.
---@param masks dnn.MaskFile[]
---@param wants_colours boolean
---@return table<dnn.MaskValue, integer> counts of pixels
local function name_values(masks, wants_colours)
  local counts, key, has_black_ink = {}, find_key(masks)
  for _, mask in ipairs(masks) do
    for _, entry in ipairs(mask.entries) do
      if has_black_ink then
        entry.value = entry.colour == TRANSPARENT and 0 or WHITE
      elseif key == "colour" or wants_colours then
        entry.value = spell_colour(entry.colour)
      else
        entry.value = key == "grey" and math.max(entry.colour, 0) & 0xff or entry.level
      end
      counts[entry.value] = (counts[entry.value] or 0) + entry.count
    end
  end
  return counts
end

---JPEG and resizing leave many levels just under white, which no numbering of classes has.
---@param counts table<dnn.MaskValue, integer>
---@return boolean
local function is_smoothed(counts)
  local near_white, lit, commonest_grey = 0, 0, 0
  for level = 32, WHITE do
    lit = lit + (counts[level] or 0)
    if counts[level] and level >= 200 and level < WHITE then near_white = near_white + 1 end
    if level < 224 then commonest_grey = math.max(commonest_grey, counts[level] or 0) end
  end
  if near_white < 3 or #options.sorted_keys(counts) <= 16 then return false end
  if commonest_grey > lit / 10 then
    errors.raise "the masks have several classes and smoothed edges; save them as PNG, without smoothing"
  end
  return true
end

---@param masks dnn.MaskFile[]
---@param values dnn.MaskValue[]
---@return boolean is_mixed some masks have 0 and 1, and the others 0 and 255
local function is_saved_two_ways(masks, values)
  if table.concat(values, " ") ~= "0 1 255" then return false end
  for _, mask in ipairs(masks) do
    local has = {}
    for _, entry in ipairs(mask.entries) do
      has[entry.value] = true
    end
    if has[1] and has[WHITE] then return false end
  end
  return true
end

---@param values dnn.MaskValue[] in order
---@param names? string[]
---@return dnn.MaskValue? void 255 among indices, or its colour in Pascal VOC
local function usual_void(values, names)
  local count, highest = #values - 1, values[#values - 1]
  if type(values[1]) == "string" then return VOC_VOID end
  if values[#values] ~= WHITE or count < 1 then return nil end
  local are_indices = count >= 2 and highest < math.max(FEW, 2 * count)
  return (are_indices or names and #names > 2 and highest < #names) and WHITE or nil
end

---@param count integer
---@param values dnn.MaskValue[]
---@return dnn.MaskValue[]? numbering of so many classes from 0, if it has all the values
local function numbering(count, values)
  local numbered, has = {}, {}
  for i = 1, count do
    numbered[i] = type(values[1]) == "string" and usual_colour(i - 1) or i - 1
    has[numbered[i]] = true
  end
  for _, value in ipairs(values) do
    if not has[value] then return nil end
  end
  return numbered
end

---@param values dnn.MaskValue[]
---@return string
local function spell(values)
  return table.concat(values, ", ", 1, math.min(#values, 12)) .. (values[13] and ", ..." or "")
end

---@param names string[]
---@param values dnn.MaskValue[] that the masks have, in order
---@return dnn.Legend
local function match_names(names, values)
  local numbered = numbering(#names, values)
  if numbered then return { names = names, values = numbered } end
  local has_order = type(values[1]) == "number" or #values == 2 and values[1] == "#000000"
  if has_order and #values == #names then return { names = names, values = values } end
  numbered = numbering(#names + 1, values)
  if has_order and #names == 1 and #values == 2 then numbered = values end
  if numbered and names[1]:lower() ~= "background" then
    return { names = { "background", table.unpack(names) }, values = numbered }
  end
  local message = "the masks have the values %s, which do not fit the %d names of classes; "
    .. 'give each name its value, as in "%s,%s"'
  errors.raise(message, spell(values), #names, names[#names], values[#values] or 0)
  return { names = names }
end

---@param values dnn.MaskValue[]
---@return dnn.Legend
local function name_by_values(values)
  local highest, names = values[#values], {}
  if #values < 2 then
    errors.raise("the masks have one value, %s, and so one class", spell(values))
  end
  if #values > FEW and (type(highest) == "string" or highest >= 2 * #values) then
    local message = "the masks have %d values, but a mask has one for each class; "
      .. "save them as PNG, without smoothing"
    errors.raise(message, #values)
  end
  for i, value in ipairs(values) do
    names[i] = tostring(value)
  end
  if #values == 2 and (values[1] == 0 or values[1] == "#000000") then
    names = { "background", "foreground" }
  end
  return { names = names, values = values }
end

---@param legend dnn.Legend with values
---@param coding dnn.MaskCoding which gets its classes, and its void values
local function take_classes(legend, coding)
  for i, name in ipairs(legend.names) do
    local value = legend.values[i]
    if IS_VOID_NAME[name:lower()] or coding.is_void[value] then
      coding.is_void[value] = true
    else
      table.insert(coding.classes, name)
      table.insert(coding.values, value)
    end
  end
  if #coding.classes > MOST_CLASSES then
    errors.raise("the masks have %d classes, and the limit is %d", #coding.classes, MOST_CLASSES)
  end
end

---@param masks dnn.MaskFile[]
---@param is_lit fun(level: integer): boolean
local function make_black_and_white(masks, is_lit)
  for _, mask in ipairs(masks) do
    for _, entry in ipairs(mask.entries) do
      entry.value = is_lit(entry.value) and WHITE or 0
    end
  end
end

---@param list dnn.MaskValue[]
---@param wanted? dnn.MaskValue|false
---@return dnn.MaskValue[] rest
---@return boolean was_there
local function without(list, wanted)
  local rest = {}
  for _, value in ipairs(list) do
    if value ~= wanted then table.insert(rest, value) end
  end
  return rest, #rest < #list
end

---Gives each entry of each mask its `value`, and tells what the values mean.
---@param masks dnn.MaskFile[]
---@param legend? dnn.Legend
---@param void? dnn.MaskValue|false false for none; by default 255, if the others are indices
---@return dnn.MaskCoding
function codings.settle(masks, legend, void)
  local names, given = legend and legend.names, legend and legend.values or {}
  local counts = name_values(masks, have_colours(masks, given))
  local values, coding = options.sorted_keys(counts), { classes = {}, values = {}, is_void = {} }
  -- A legend's colours may be only for showing the masks' indices.
  if type(given[1]) == "string" and type(values[1]) == "number" then given = {} end
  if is_smoothed(counts) then
    make_black_and_white(masks, function(level) return level > WHITE / 2 end)
    values, coding.is_smoothed = { 0, WHITE }, true
  elseif void == nil and #(names or {}) <= 2 and is_saved_two_ways(masks, values) then
    make_black_and_white(masks, function(level) return level > 0 end)
    values = { 0, WHITE }
  end
  local usual = usual_void(values, names)
  if void == nil and not select(2, without(given, usual)) then void = usual end
  local others, has_void = without(values, void)
  if void and has_void then coding.is_void[void] = true end
  if not names then
    legend = name_by_values(others)
  elseif not given[1] then
    legend = match_names(names, others)
  end
  take_classes(assert(legend), coding)
  return coding
end

---What core.paint_mask takes: a label for each of a mask's values, which is 0 for a void one.
---@param coding dnn.MaskCoding
---@param mask dnn.MaskFile
---@return string? labels
---@return string? fault
function codings.labels(coding, mask)
  local label_of, bytes = {}, {}
  for label, value in ipairs(coding.values) do
    label_of[value] = label
  end
  for i, entry in ipairs(mask.entries) do
    bytes[i] = coding.is_void[entry.value] and 0 or label_of[entry.value]
    if not bytes[i] then
      local message = "%s: it has the value %s, but the classes have %s"
      return nil, message:format(mask.path, entry.value, spell(coding.values))
    end
  end
  return string.char(table.unpack(bytes)) .. ("\0"):rep(256 - #bytes)
end

---@param coding dnn.MaskCoding
---@return string
function codings.describe(coding)
  local named, voids = {}, options.sorted_keys(coding.is_void)
  for label, name in ipairs(coding.classes) do
    local value = tostring(coding.values[label])
    named[label] = name == value and name or ("%s (%s)"):format(name, value)
  end
  local text = "the masks' classes are " .. spell(named)
  if coding.is_smoothed then text = text .. "; their greys are rounded to the nearer of those" end
  if not voids[1] then return text end
  return ("%s; %s marks void pixels, which do not count"):format(text, spell(voids))
end

return codings
