-- Reads the columns of a list as several labels, or as numbers, for each image, and tells which
-- kind of targets a list has.
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local list_labels = require "dnnlua.data.read.list_labels"
local options = require "dnnlua.util.options"
local text = require "dnnlua.util.text"

local target_columns = {}

-- Spreadsheets, R and pandas write these for an empty cell.
target_columns.MISSING =
  { ["#n/a"] = true, ["n/a"] = true, nan = true, na = true, null = true, ["<na>"] = true }

local FLAG_WORDS = { ["true"] = 1, yes = 1, ["false"] = 0, no = 0 }

-- Labels in one field are joined by the first of these that any field has.
local JOINERS = { "|", ";", ",", "%s" }

local LARGEST_F32 = 3e38

---@param field string
---@return number? flag
local function flag_of(field)
  local number = FLAG_WORDS[field:lower()] or tonumber(field)
  return (number == 0 or number == 1) and number or nil
end

---A spreadsheet leaves such columns after the last one that it has ever used.
---@param rows dnn.ListRow[]
---@param header string[]
---@param column integer
---@return boolean
local function is_blank(rows, header, column)
  for _, row in ipairs(rows) do
    if (row.fields[column] or "") ~= "" then return false end
  end
  return (header[column] or "") == ""
end

---@param header string[]
---@param names (string|integer)[]
---@return integer[]? columns
local function columns_named(header, names)
  local columns = {}
  for i, name in ipairs(names) do
    columns[i] = delimited.column(header, name)
    if not columns[i] then return nil end
  end
  return columns
end

---Whether columns have 1 and -1 alone. Beside a 0 or an empty field, -1 may mean "not sure".
---@param rows dnn.ListRow[]
---@param columns integer[]
---@return boolean
local function are_signs(rows, columns)
  for _, row in ipairs(rows) do
    for _, column in ipairs(columns) do
      local number = tonumber(row.fields[column] or "")
      if not row.fault and number ~= 1 and number ~= -1 then return false end
    end
  end
  return true
end

---@param rows dnn.ListRow[]
---@param columns integer[]
---@return boolean
local function are_flags(rows, columns)
  if are_signs(rows, columns) then return true end
  for _, row in ipairs(rows) do
    for _, column in ipairs(columns) do
      local field = row.fields[column] or ""
      if not row.fault and field ~= "" and not flag_of(field) then return false end
    end
  end
  return true
end

---@param path string
---@param rows dnn.ListRow[]
---@param layout dnn.ListLayout
---@param settings table
---@return integer[] columns that have been named, or else all that have no other meaning
---@return boolean are_named
local function candidates(path, rows, layout, settings)
  local header, given = layout.header or {}, settings.label_column
  if given then
    local columns = {}
    for i, name in ipairs(options.list(given)) do
      columns[i] = delimited.column(header, name)
        or delimited.column_number(name)
        or errors.raise('%s has no column "%s"; it has %s', path, name, table.concat(header, ", "))
    end
    return columns, true
  end
  local named = type(settings.classes) == "table" and columns_named(header, settings.classes)
  if named then return named, true end
  if layout.headed_label then return { layout.headed_label }, true end
  local others = {}
  for column = 1, layout.width do
    local is_taken = column == layout.split_column or column == layout.group_column
    if column ~= layout.path and not is_taken and not is_blank(rows, header, column) then
      table.insert(others, column)
    end
  end
  return others, false
end

---Without a name for them, the columns are taken only where there can be no doubt: a column of ids
---must not become a number to predict.
---@param path string
---@param rows dnn.ListRow[]
---@param layout dnn.ListLayout
---@param settings table
---@return integer[]
local function choose_columns(path, rows, layout, settings)
  local columns, are_named = candidates(path, rows, layout, settings)
  if are_named or #columns == 1 then return columns end
  if columns[1] and settings.targets == "labels" and are_flags(rows, columns) then
    return columns
  end
  local message = "%s has %d columns that could be the targets; name them with %s"
  return errors.raise(message, path, #columns, errors.option "label_column") --[[@as table]]
end

---@param row dnn.ListRow
---@param columns integer[]
---@return integer? column the only one that has a 1
local function hot_column(row, columns)
  local hot
  for _, column in ipairs(columns) do
    if flag_of(row.fields[column] or "") == 1 then
      if hot then return nil end
      hot = column
    end
  end
  return hot
end

---@param rows dnn.ListRow[]
---@param columns integer[]
---@return boolean
local function are_one_hot(rows, columns)
  local has_any = false
  for _, row in ipairs(rows) do
    if hot_column(row, columns) then
      has_any = true
    elseif not row.fault then
      return false
    end
  end
  return has_any and are_flags(rows, columns)
end

---Gives each row the label that heads its one column with a 1.
---@param path string
---@param rows dnn.ListRow[]
---@param layout dnn.ListLayout
---@param settings table
function target_columns.read_one_hot(path, rows, layout, settings)
  local columns = layout.label_choices or candidates(path, rows, layout, settings)
  if not (layout.header and are_one_hot(rows, columns)) then
    local message = "%s has several columns that could be the label; choose one with %s"
    local kind = layout.header and are_flags(rows, columns) and "labels" or nil
    errors.fail({ kind = kind }, message, path, errors.option "label_column")
  end
  for _, row in ipairs(rows) do
    row.label = text.composed(layout.header[hot_column(row, columns)] or "")
  end
end

---Whether an image has a line for each of its labels. Lines from several annotators would often
---agree, and a few slips would be rare.
---@param rows dnn.ListRow[]
---@param column integer
---@return boolean
local function has_line_per_label(rows, column)
  local labels_of, images, several = {}, 0, 0
  for _, row in ipairs(rows) do
    if not row.fault then
      local label, own = row.fields[column] or "", labels_of[row.path] or { count = 0, has = {} }
      if own.has[label] then return false end
      own.has[label], own.count, labels_of[row.path] = true, own.count + 1, own
      if own.count == 1 then images = images + 1 end
      if own.count == 2 then several = several + 1 end
    end
  end
  return several > 1 and several > images / 10
end

---Joins the labels of the lines that name one image.
---@param rows dnn.ListRow[] with their `targets`
---@return dnn.ListRow[] rows
function target_columns.merge_lines(rows)
  local merged, first_of = {}, {}
  for _, row in ipairs(rows) do
    local first = not row.fault and first_of[row.path]
    if first then
      for i, flag in ipairs(row.targets) do
        first.targets[i] = math.max(first.targets[i], flag)
      end
    else
      if not row.fault then first_of[row.path] = row end
      table.insert(merged, row)
    end
  end
  return merged
end

---@param path string
---@param rows dnn.ListRow[]
---@param layout dnn.ListLayout
---@param settings table
---@return dnn.Targets
function target_columns.find_kind(path, rows, layout, settings)
  local columns, are_named = candidates(path, rows, layout, settings)
  if columns[2] and are_flags(rows, columns) then
    return are_one_hot(rows, columns) and "label" or "labels"
  end
  if not columns[1] or settings.classes or columns[2] and not are_named then return "label" end
  local given = {}
  for _, row in ipairs(rows) do
    local field = not row.fault and row.fields[columns[1]] or ""
    if field ~= "" then table.insert(given, text.composed(field)) end
  end
  if columns[2] then return list_labels.are_numbers(given) and "numbers" or "label" end
  local kind = list_labels.kind_of(given, layout.header and layout.header[columns[1]] or "")
  local is_long = not are_flags(rows, columns) and has_line_per_label(rows, columns[1])
  return kind == "label" and is_long and "labels" or kind
end

---A decimal comma is taken unless it could also part the thousands.
---@param field string
---@return number? number
---@return string? fault
local function read_number(field)
  if field:find "^[-+]?[1-9]%d?%d?,%d%d%d$" then
    return nil,
      ('"%s" could have a decimal comma or be in thousands; write it with a point or without'):format(
        field
      )
  end
  local number = not field:find "[xX]" and tonumber((field:gsub("^([-+]?%d+),(%d+)$", "%1.%2")))
  if number and math.abs(number) < LARGEST_F32 then return number end
  return nil, ('"%s" is not a number'):format(field)
end

---Beside decimal commas, a point parts the thousands, so "1.500" would be misread.
---@param path string
---@param rows dnn.ListRow[]
---@param column integer
local function refuse_mixed_marks(path, rows, column)
  local with = {}
  for _, row in ipairs(rows) do
    local mark = not row.fault and row.fields[column]:match "[.,]"
    if mark then with[mark] = row end
  end
  if not (with["."] and with[","]) then return end
  local message = '%s has a point in "%s" on line %d, but a decimal comma on line %d; use one kind'
  errors.raise(message, path, with["."].fields[column], with["."].line, with[","].line)
end

---@param field string
---@return number? number
---@return string? fault
local function read_flag(field)
  local flag = flag_of(field)
  if flag then return flag end
  if field == "" then return nil, "it is empty; write 0 where an image lacks the label" end
  return nil, ('"%s" is neither 0 nor 1'):format(field)
end

---@param field string
---@return number flag
local function read_sign(field) return tonumber(field) == 1 and 1 or 0 end

---@param rows dnn.ListRow[]
---@param columns integer[]
---@param header string[]
---@param read fun(field: string): number?, string?
local function read_each(rows, columns, header, read)
  for _, row in ipairs(rows) do
    row.targets = {}
    for i, column in ipairs(columns) do
      local number, fault = read(row.fields[column] or "")
      if fault then fault = ('%s (column "%s")'):format(fault, header[column] or column) end
      row.targets[i], row.fault = number, row.fault or fault
    end
  end
end

---@param rows dnn.ListRow[]
---@param column integer
---@param given? string[] the known labels, which are never split
---@return string[][] labels of each row
local function split_joined(rows, column, given)
  local fields, joiner, labels, is_known = {}, nil, {}, {}
  for _, name in ipairs(given or {}) do
    is_known[name] = true
  end
  for i, row in ipairs(rows) do
    fields[i] = not row.fault and row.fields[column] or ""
    if target_columns.MISSING[fields[i]:lower()] and not is_known[fields[i]] then
      local message = '"%s" may mean unknown labels or none; leave the field empty for none'
      fields[i], row.fault = "", message:format(fields[i])
    end
    -- pandas writes a list as ['cat', 'big dog'].
    local listed = not is_known[fields[i]] and fields[i]:match "^%[(.*)%]$"
    if listed then
      fields[i], joiner = table.concat(delimited.fields(listed, ","), "|"), "|"
    end
  end
  for _, candidate in ipairs(JOINERS) do
    if not joiner and table.concat(fields):find(candidate) then joiner = candidate end
  end
  for i, field in ipairs(fields) do
    labels[i] = {}
    local is_whole = not joiner or is_known[text.composed(field)]
    for label in field:gmatch(is_whole and ".+" or "[^" .. joiner .. "]+") do
      if label:find "%S" then table.insert(labels[i], text.composed(delimited.trim(label))) end
    end
  end
  return labels
end

---@param rows dnn.ListRow[]
---@param column integer
---@param given? string[]
---@return string[] names
local function read_joined(rows, column, given)
  local labels, names, place_of = split_joined(rows, column, given), given, {}
  if not names then
    names = {}
    for _, own in ipairs(labels) do
      for _, label in ipairs(own) do
        if not place_of[label] then table.insert(names, label) end
        place_of[label] = 0
      end
    end
    files.sort(names)
  end
  for place, name in ipairs(names) do
    place_of[name] = place
  end
  for i, row in ipairs(rows) do
    row.targets = {}
    for place in ipairs(names) do
      row.targets[place] = 0
    end
    for _, label in ipairs(labels[i]) do
      if not place_of[label] then row.fault = ('"%s" is not among the classes'):format(label) end
      row.targets[place_of[label] or 1] = 1
    end
  end
  return names
end

---Gives each row its `targets`, or a fault.
---@param path string
---@param rows dnn.ListRow[]
---@param layout dnn.ListLayout
---@param settings table
---@return string[] names one for each target
function target_columns.read(path, rows, layout, settings)
  local columns, names = choose_columns(path, rows, layout, settings), {}
  if settings.targets == "labels" and #columns == 1 and not are_flags(rows, columns) then
    return read_joined(
      rows,
      columns[1],
      type(settings.classes) == "table" and settings.classes or nil
    )
  end
  local read = read_number
  if settings.targets == "labels" then
    read = are_signs(rows, columns) and read_sign or read_flag
  end
  read_each(rows, columns, layout.header or {}, read)
  local is_named = {}
  for i, column in ipairs(columns) do
    names[i] = text.composed(layout.header and layout.header[column] or "column " .. column)
    if is_named[names[i]] then
      local message =
        '%s has two columns called "%s"; the line above the first image must name them'
      errors.raise(message, path, names[i])
    end
    is_named[names[i]] = true
    if settings.targets == "numbers" then refuse_mixed_marks(path, rows, column) end
  end
  return names
end

return target_columns
