-- Reads a text or CSV file that has an image's path and its label on each line.
local console = require "dnnlua.util.console"
local core = require "dnnlua.core"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local find_layout = require "dnnlua.data.read.list_layout"
local labels = require "dnnlua.data.labels"
local list_labels = require "dnnlua.data.read.list_labels"
local locator = require "dnnlua.data.read.locator"
local numbers = require "dnnlua.util.numbers"
local options = require "dnnlua.util.options"
local record_sets = require "dnnlua.data.read.record_sets"
local splits = require "dnnlua.data.read.splits"
local target_columns = require "dnnlua.data.read.target_columns"
local text = require "dnnlua.util.text"

local lists = { has_records = true, finds_classes_by_name = true }

local OPTIONS = options.merge(record_sets.OPTIONS, record_sets.LABEL_OPTIONS, {
  root = { "string" },
  path_column = { "string|count" },
  label_column = { "string|count|table" },
  targets = { { "label", "labels", "numbers" }, "label" },
  split_column = { "string|count|boolean" },
  split = { { "train", "val", "test" } },
  group_column = { "string|count|boolean|table" },
})

local EXTENSIONS = { csv = true, tsv = true, txt = true }

local MISSING = target_columns.MISSING

---A line of a list that names an example.
---@class dnn.ListRow
---@field line integer
---@field name string of the file, as the list has it
---@field path? string if there is such a file
---@field label string
---@field fields string[]
---@field targets? number[] if it has several labels, or numbers
---@field split? dnn.Split
---@field group? string
---@field number? number the label's, from 0
---@field fault? string
---@field kind? "numbers" of targets, if it would have no fault as one of those

---@param path string
---@return boolean
function lists.recognises(path)
  if files.kind(path) ~= "file" then return false end
  return EXTENSIONS[path:lower():match "%.(%a+)$"] or text.is_text(files.head(path, 512))
end

---@param name string
---@return boolean
local function is_stray(name)
  local base = name:match "^.*[/\\](.*)" or name
  return base == ".DS_Store" or base == "Thumbs.db" or base:find "^%._" ~= nil
end

---@param fields string[]
---@param layout dnn.ListLayout
---@return boolean
local function is_filler(fields, layout)
  local joined = table.concat(fields, "\n")
  return not joined:find "%S"
    or joined:find "^#" ~= nil
    or layout.header ~= nil and joined == table.concat(layout.header, "\n")
end

---@param row dnn.ListRow
---@param fields string[]
---@param layout dnn.ListLayout
---@return string?
local function find_fault(row, fields, layout)
  if row.name == "" then return "it has no path" end
  if not row.path then
    local hint = utf8.len(row.name) and "" or "; the list's encoding is not UTF-8"
    return ('there is no file "%s"%s'):format(row.name, hint)
  end
  if table.concat(fields, "", layout.width + 1) ~= "" then
    local message = "it has %d fields, where the first has %d; "
      .. "put quotes around one that holds the separator"
    return message:format(#fields, layout.width)
  end
  if layout.label > 0 and row.label == "" then return ('"%s" has no label'):format(row.name) end
  if row.group == "" then return ('"%s" has no group'):format(row.name) end
  if layout.split_column and not row.split then
    local message = '"%s" is not train, val or test; write those, or head a column of 0 and 1 '
      .. '"is_valid"; to read all lines as one set, pass '
      .. errors.option("split_column", "false")
    return message:format(fields[layout.split_column] or "")
  end
  return nil
end

---@param path string
---@param settings table
---@return dnn.ListRow[]
---@return dnn.ListLayout
local function read_rows(path, settings)
  local lines = delimited.join_quoted(text.read_lines(path, settings.encoding))
  local roots = settings.root and { settings.root }
    or { locator.folder_of(path), "", table.unpack(locator.usual_folders(path)) }
  local layout, names, rows = find_layout(path, lines, roots, settings), {}, {}
  for line = layout.first, #lines do
    names[#names + 1] = layout.split(lines[line])[layout.path]
  end
  local locate = locator.choose(roots, names, settings.encoding)
  for line = layout.first, #lines do
    local fields = layout.split(lines[line])
    local name, label = fields[layout.path] or "", text.composed(fields[layout.label] or "")
    if MISSING[label:lower()] and not settings.classes then label = "" end
    local row = { line = line, name = name, path = locate(name), label = label, fields = fields }
    if not is_stray(name) and (row.path or not is_filler(fields, layout)) then
      row.split = layout.split_column and layout.split_of(fields[layout.split_column] or "")
      row.group = layout.group_column and text.composed(fields[layout.group_column] or "")
      if row.group and MISSING[row.group:lower()] then row.group = "" end
      if row.group == "" and layout.has_guessed_groups then row.group = "line " .. line end
      row.fault = find_fault(row, fields, layout)
      if not (settings.split and row.split) or row.split == settings.split then
        rows[#rows + 1] = row
      end
    end
  end
  if settings.split and layout.split_column and not rows[1] then
    errors.raise('no line of %s has the split "%s"', path, settings.split)
  elseif rows[1] and not rows[1].path and not settings.root then
    rows[1].fault = rows[1].fault .. "; give the images' folder with " .. errors.option "root"
  end
  return rows, layout
end

---The training rows and the held-out ones, or else all as one part.
---@param path string
---@param rows dnn.ListRow[]
---@return dnn.ListRow[][]
local function divide(path, rows)
  local by_split = { train = {}, val = {}, test = {} }
  for _, row in ipairs(rows) do
    table.insert(by_split[row.split or "train"], row)
  end
  if #by_split.train == 0 then return { rows } end
  local parts = { by_split.train }
  for _, split in ipairs(splits.HELD_OUT) do
    local count = #by_split[split]
    if count > 0 and parts[2] then
      local message = "passed over %s lines of %s that are for testing, as it has validation lines"
      if not splits.is_scored_apart(path) then
        console.tell(message, numbers.commas(count), path)
      end
    elseif count > 0 then
      parts[2] = by_split[split]
    end
  end
  return parts
end

---@param path string
---@param rows dnn.ListRow[]
local function tell_of_conflicts(path, rows)
  local first_of, is_counted, count, example = {}, {}, 0, nil
  for _, row in ipairs(rows) do
    local first = first_of[row.path]
    if not row.fault and not first then
      first_of[row.path] = row
    elseif not row.fault and first.number ~= row.number and not is_counted[first] then
      count, is_counted[first], example = count + 1, true, example or { first, row }
    end
  end
  if not example then return end
  local message = '%s gives %s of its files more than one label; the first: "%s" is "%s" on line %d '
    .. 'and "%s" on line %d'
  local a, b = table.unpack(example)
  console.tell(message, path, numbers.commas(count), a.name, a.label, a.line, b.label, b.line)
end

---Gives each row its label's number, or a fault.
---@param path string
---@param rows dnn.ListRow[]
---@param heading string
---@param settings table
---@return string[]? classes
local function read_labels(path, rows, heading, settings)
  local given, largest = {}, 0
  for _, row in ipairs(rows) do
    -- A class whose files are all missing must not vanish, but a line of totals is no example.
    local is_example = row.path or files.is_image(row.name)
    if is_example and row.label ~= "" then given[#given + 1] = row.label end
  end
  local read_label, names = list_labels.reader(path, given, heading, settings)
  for _, row in ipairs(rows) do
    local number, fault = read_label(row.label)
    row.number, row.fault = number, row.fault or fault
    if fault and row.path and row.label:find "^[-+]?%d+[.,]%d+$" then row.kind = "numbers" end
    if not row.fault then largest = math.max(largest, number) end
  end
  if names or settings.raw_labels then return names end
  return labels.names("dnn.data.open", largest + 1, 0)
end

---@param path string
---@param rows dnn.ListRow[]
---@param settings table
---@return dnn.Part
local function new_part(path, rows, settings)
  local part, paths, targets = { name = path, skipped = {}, lost_labels = {} }, {}, {}
  local groups = {}
  for _, row in ipairs(rows) do
    if row.fault then
      table.insert(part.skipped, ("%s, line %d: %s"):format(path, row.line, row.fault))
      if not settings.skip_bad then errors.fail({ kind = row.kind }, "%s", part.skipped[1]) end
      if row.number and files.is_image(row.name) then part.lost_labels[row.number + 1] = true end
    elseif row.targets then
      paths[#paths + 1], groups[#paths + 1] = row.path, row.group
      table.move(row.targets, 1, #row.targets, #targets + 1, targets)
    else
      paths[#paths + 1], groups[#paths + 1] = row.path, row.group
      targets[#paths] = settings.raw_labels and row.number or row.number + 1
    end
  end
  if #paths == 0 then
    errors.raise("nothing in %s can be read; %s", path, part.skipped[1] or "it lists no images")
  end
  part.records, part.groups, part.split = files.records(paths), groups[1] and groups, rows[1].split
  if settings.targets == "label" then
    part.labels = core.from_numbers(settings.raw_labels and "f32" or "i32", { #paths }, targets)
  else
    part.labels = core.from_numbers("f32", { #paths, #targets // #paths }, targets)
    part.targets = settings.targets
  end
  return part
end

---A list that is only scored may lack a class, so this is an error once the list is trained on.
---@param path string
---@param rows dnn.ListRow[]
---@param classes string[]
---@return string? fault
local function find_empty_class(path, rows, classes)
  local is_filled = {}
  for _, row in ipairs(rows) do
    if not row.fault then is_filled[row.number + 1] = true end
  end
  for label, name in ipairs(classes) do
    if not is_filled[label] then
      local message = "the labels of %s count from 0, and no line has the class %s; list the "
        .. "classes that there are with %s, or all %d if that is meant"
      return message:format(path, name, errors.option "classes", #classes)
    end
  end
  return nil
end

---@param path string
---@param train dnn.ListRow[]
---@param held_out dnn.ListRow[]
local function expect_trained_classes(path, train, held_out)
  local is_trained = {}
  for _, row in ipairs(train) do
    if not row.fault then is_trained[row.number] = true end
  end
  for _, row in ipairs(held_out) do
    if not row.fault and not is_trained[row.number] then
      local message = '%s, line %d: no training line has the class "%s"; '
        .. "if that is meant, list the %s"
      errors.raise(message, path, row.line, row.label, errors.option "classes")
    end
  end
end

---@param path string
---@param train dnn.ListRow[]
---@param held_out dnn.ListRow[]
local function tell_of_shared_groups(path, train, held_out)
  local is_trained, shared = {}, {}
  for _, row in ipairs(train) do
    if row.group then is_trained[row.group] = true end
  end
  for _, row in ipairs(held_out) do
    if not row.fault and is_trained[row.group] then table.insert(shared, row) end
  end
  if not shared[1] then return end
  local message = '%s of the held-out lines of %s are of groups that are trained on, such as "%s", '
    .. "so the scores will be too high"
  console.tell(message, numbers.commas(#shared), path, shared[1].group)
end

---Lists of boxes or of masks would pass for lists of labels.
---@param rows dnn.ListRow[]
---@param layout dnn.ListLayout
---@return string? what the list has, if it is such
local function find_foreign_targets(rows, layout)
  local is_seen, has_repeats, has = {}, false, {}
  for _, row in ipairs(rows) do
    has_repeats, is_seen[row.name] = has_repeats or is_seen[row.name], true
  end
  for _, heading in ipairs(layout.header or {}) do
    has[heading:lower():gsub("%A", "")] = true
  end
  if has_repeats and (has.xmin or has.bbox) then return "boxes" end
  if layout.headed_label then return nil end
  if has.encodedpixels or has.rle or has.rlemask then return "masks as run lengths" end
  local fields = rows[1] and rows[1].fields or {}
  local are_files = #fields == 2 and files.is_image(fields[1]) and files.is_image(fields[2])
  return are_files and "the paths of masks" or nil
end

---What a list gives each image. It is one label, unless the list leaves no doubt of another kind.
---@param path string
---@param settings table
---@return dnn.Targets
function lists.find_targets(path, settings)
  settings = options.merge(settings, { targets = "labels" })
  local rows, layout = read_rows(path, settings)
  local foreign = find_foreign_targets(rows, layout)
  if foreign and not (settings.label_column or settings.classes) then
    local message = "%s seems to hold %s, which are not read from a list; save masks as images, and "
      .. "boxes as YOLO, Pascal VOC or COCO do; or if its labels are meant, set %s"
    errors.raise(message, path, foreign, errors.option "task")
  end
  return target_columns.find_kind(path, rows, layout, settings)
end

---@param path string
---@param settings? table
---@return dnn.Dataset ... one, or the training set and the held-out one
function lists.open(path, settings)
  settings = options.read("dnn.data.open", settings, OPTIONS)
  local all, layout = read_rows(path, settings)
  if settings.targets == "label" and layout.label == 0 then
    target_columns.read_one_hot(path, all, layout, settings)
  end
  if layout.group_column and settings.group_column == true and not layout.split_column then
    local message = 'the lines of %s that have the same "%s" stay on one side of any split'
    console.tell(message, path, layout.header[layout.group_column])
  end
  local divided, used, parts = divide(path, all), {}, {}
  for _, rows in ipairs(divided) do
    table.move(rows, 1, #rows, #used + 1, used)
  end
  if divided[2] then tell_of_shared_groups(path, divided[1], divided[2]) end
  if settings.targets ~= "label" then
    local names = target_columns.read(path, used, layout, settings)
    for i, rows in ipairs(divided) do
      if settings.targets == "labels" then rows = target_columns.merge_lines(rows) end
      parts[i] = new_part(path, rows, settings)
      parts[i].target_names = names
    end
    return record_sets.open(parts, settings)
  end
  local heading = layout.header and layout.header[layout.label] or ""
  local classes = read_labels(path, used, heading, settings)
  for i, rows in ipairs(divided) do
    parts[i] = new_part(path, rows, settings)
    parts[i].classes = classes
  end
  if classes and not settings.classes then
    expect_trained_classes(path, divided[1], divided[2] or {})
    parts[1].empty_class = find_empty_class(path, divided[1], classes)
  end
  tell_of_conflicts(path, used)
  return record_sets.open(parts, settings)
end

return lists
