-- Sets with YOLO's label files, listed by Ultralytics' data.yaml, Darknet's .data or plain folders.
local box_files = require "dnnlua.data.read.box_files"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local folders = require "dnnlua.data.read.folders"
local labels = require "dnnlua.data.labels"
local layouts = require "dnnlua.data.read.layouts"
local list_images = require "dnnlua.data.read.image_lists"
local matching = require "dnnlua.data.classes"
local options = require "dnnlua.util.options"
local splits = require "dnnlua.data.read.splits"
local text = require "dnnlua.util.text"

local yolo = {}

---@class dnn.YoloPlan
---@field descriptor? string a file that tells the parts and the names
---@field parts? table[] the folders or lists of the training part, and of any held-out one, which
---  also has its `split`
---@field names_file? string

local MOST_YAML_BYTES, MOST_CLASSES = 1 << 20, 1 << 16
local PART_KEYS = { train = "train", val = "val", valid = "val", validation = "val", test = "test" }

---@type dnn.LayoutKind
local LAYOUT = {
  words = "labels",
  is_annotation = function(name) return name:find "%.txt$" ~= nil end,
  lists = { "ImageSets/Main" },
  may_lie_beside = true,
}

---@param path string
---@return boolean
local function is_folder(path) return files.kind(path) == "directory" end

---@param path string
---@return boolean
local function is_yaml(path) return path:lower():find "%.ya?ml$" ~= nil end

---Other programs keep their settings in such files too.
---@param path string
---@return boolean
local function is_descriptor(path)
  if not (is_yaml(path) or path:lower():find "%.data$") or is_folder(path) then return false end
  local head = files.head(path, MOST_YAML_BYTES):gsub("\0", ""):lower()
  return (head:find 'train"?%s*[:=]' and head:find 'names"?%s*[:=]') ~= nil
end

---Every scalar stays text, so that a class may be called "no" or "007".
---@param path string
---@param content string
---@return table
local function read_yaml(path, content)
  local is_read, fields =
    errors.try(require("lyaml").load, content, { implicit_scalar = function(word) return word end })
  if not is_read then errors.raise("%s:%s", path, errors.without_place(fields)) end
  return type(fields) == "table" and fields or {}
end

---CVAT calls the parts as its user has, such as "Train" and "Validation".
---@param fields table
---@return table fields with `train`, `val` and `test` for those that it has
local function with_usual_keys(fields)
  local usual = options.merge(fields)
  for key, value in pairs(fields) do
    local split = PART_KEYS[tostring(key):lower()]
    if split and (fields[split] or "") == "" then usual[split] = value end
  end
  return usual
end

---@param path string
---@param encoding? string
---@return table fields as a data.yaml has them
local function read_descriptor(path, encoding)
  files.check_size(path, MOST_YAML_BYTES)
  local content, fields = table.concat(text.read_lines(path, encoding), "\n"), {}
  if is_yaml(path) then return with_usual_keys(read_yaml(path, content)) end
  for key, value in ("\n" .. content):gmatch "\n[ \t]*(%a+)[ \t]*=([^\n]*)" do
    fields[key] = delimited.trim(value)
  end
  return with_usual_keys(options.merge(fields, { nc = fields.classes }))
end

---A descriptor often names the place where its set once was. So the path's first folders are
---dropped, one by one, until the rest is found beside the descriptor.
---@param descriptor string
---@param base any its `path`
---@param entry any
---@return string
local function locate(descriptor, base, entry)
  if type(entry) ~= "string" then
    errors.raise("%s: %s is no path", descriptor, errors.show(entry))
  end
  local folder, path = files.parent(descriptor), files.trim((entry:gsub("\\", "/")))
  if type(base) == "string" and base ~= "" and not path:find "^/" then
    path = base:gsub("\\", "/") .. "/" .. path
  end
  if path:find "^/+[^/]" and files.kind(path) then return path end
  local rest = path
  while rest do
    local candidate = folder .. "/" .. rest:gsub("^%./", "")
    if files.kind(candidate) then return candidate end
    rest = rest:match "^[^/]*/(.+)"
  end
  if files.kind(path) then return path end
  return errors.raise("%s names %s, which is not in %s", descriptor, entry, folder) --[[@as string]]
end

---@param path string
---@param fields table
---@param encoding? string
---@return string[]?
local function names_of(path, fields, encoding)
  local given, count, names = fields.names, math.tointeger(tonumber(fields.nc)), {}
  if type(given) == "string" then given = delimited.names(locate(path, nil, given), encoding) end
  if type(given) ~= "table" then
    return count and count > 0 and count <= MOST_CLASSES and labels.names(path, count, 0) or nil
  end
  local total = 0
  for _ in pairs(given) do
    total = total + 1
  end
  for i = 1, math.max(total, 1) do
    names[i] = given[i] or given[tostring(i - 1)]
    if type(names[i]) ~= "string" or names[i] == "" then
      errors.raise("%s has no name for class %d", path, i - 1)
    end
  end
  if count and count ~= #names then
    errors.raise("%s says that there are %d classes, but has %d names", path, count, #names)
  end
  return names
end

---@param path string
---@param settings dnn.BoxSetOptions
---@return table[] parts as a plan has them
---@return string[]? names
---@return boolean may_have_outlines
local function described(path, settings)
  local fields, parts = read_descriptor(path, settings.encoding), {}
  local wanted = fields[settings.split]
  if wanted and wanted ~= "" then
    fields.train, fields.val, fields.test = wanted, nil, nil
  end
  local function add(entries, split)
    local sources = { split = split }
    for i, entry in ipairs(options.list(entries)) do
      sources[i] = locate(path, fields.path, entry)
    end
    local is_training = parts[1] and table.concat(parts[1]) == table.concat(sources)
    if sources[1] and not is_training and not parts[2] then table.insert(parts, sources) end
  end
  for _, key in ipairs { "train", "val", "test" } do
    if not parts[2] and fields[key] and fields[key] ~= "" then add(fields[key], key) end
    if not parts[1] then errors.raise('%s does not name the images to "train" on', path) end
  end
  return parts, names_of(path, fields, settings.encoding), is_yaml(path) and not fields.kpt_shape
end

---@param folder string
---@return string? path of the one descriptor in it
local function find_descriptor(folder)
  local found = layouts.entries(
    folder,
    function(name) return is_descriptor(folder .. "/" .. name) end
  )
  if found[2] then errors.raise("both %s and %s describe a set; name one", found[1], found[2]) end
  return found[1]
end

---@param places string[] folders
---@return string? path
local function find_names(places)
  for _, folder in ipairs(places) do
    local path = layouts.entries(
      folder,
      function(name) return name == "classes.txt" or name:find "%.names$" or name:find "%.labels$" end
    )[1]
    if path then return path end
  end
  return nil
end

---A folder's training and held-out images, as in images/train and images/val, or else the source.
---@param source string a folder or a list
---@return dnn.YoloPlan
function yolo.plain(source)
  for _, root in ipairs { source, source .. "/images" } do
    local chosen = is_folder(root) and splits.find(root, is_folder, is_folder)
    if chosen and chosen[2] then
      splits.tell_of_others(root, chosen, is_folder)
      return { parts = { { chosen[1] }, { chosen[2], split = splits.of_folder(chosen[2]) } } }
    end
  end
  return { parts = { { source } } }
end

---@param source string
---@return boolean is_folder of images, of which some have a label file
function yolo.has_labels(source)
  if not is_folder(source) then return false end
  for _, image in ipairs(folders.files(source, files.is_image)) do
    if box_files.find(image) then return true end
  end
  return false
end

---@param layout dnn.LayoutPart
---@return boolean has_boxes an image's file has five numbers in a row, and so is no caption
local function has_boxes(layout)
  for _, path in pairs(layouts.pair(layout, LAYOUT).annotations) do
    if files.head(path, 256):find(("[%d.]+[ \t]+"):rep(4) .. "[%d.]") then return true end
    if box_files.read(path, MOST_CLASSES, { faults = {}, empty = {} })[1] then return true end
  end
  return false
end

---@param path string
---@param split? dnn.Split
---@return dnn.YoloPlan?
function yolo.find(path, split)
  if not is_folder(path) then
    return (is_yaml(path) or is_descriptor(path)) and { descriptor = path } or nil
  end
  local descriptor = find_descriptor(path)
  if descriptor then return { descriptor = descriptor } end
  local found, lists, parts = layouts.find(path, LAYOUT, split), layouts.lists(path, split), {}
  if not (found[1] and has_boxes(found[1])) then return nil end
  local has_lists = #lists > #found or split and lists[1] and lists[1].split == split
  local chosen = has_lists and lists or found
  for i, part in ipairs(chosen) do
    parts[i] = { has_lists and part.list or part }
    parts[i].split = part.split
  end
  local annotations = found[1].annotations
  return { parts = parts, names_file = find_names { path, annotations, files.parent(annotations) } }
end

---@param source string|dnn.LayoutPart a folder, a list, or what a layout has found
---@param settings dnn.BoxSetOptions|dnn.Leniency
---@param findings dnn.BoxFindings
---@return string[] paths
---@return table<integer, string> label_files that a layout has found, by the place of their image
local function images_of(source, settings, findings)
  if type(source) == "string" then
    return list_images(source, settings.encoding, settings.is_lenient), {}
  end
  local pairing = layouts.pair(source, LAYOUT)
  layouts.tell_of_leftovers(source, {})
  table.move(pairing.faults, 1, #pairing.faults, #findings.faults + 1, findings.faults)
  return pairing.images, pairing.annotations
end

---@param plan dnn.YoloPlan
---@param settings dnn.BoxSetOptions whose classes are a list, if it has any
---@param findings dnn.BoxFindings
---@return dnn.BoxPart[]
---@return string[] classes
function yolo.read(plan, settings, findings)
  local parts, highest = {}, 1
  local given = settings.classes --[[@as string[]?]]
  local listed, names =
    plan.parts, plan.names_file and delimited.names(plan.names_file, settings.encoding)
  local may_have_outlines = false
  if plan.descriptor then
    listed, names, may_have_outlines = described(plan.descriptor, settings)
  end
  if given and (not names or matching.are_numbers(names)) then names = given end
  for i, sources in ipairs(assert(listed)) do
    local part = {
      name = type(sources[1]) == "table" and sources[1].images or sources[1],
      split = sources.split,
      images = {},
      boxes = {},
    }
    local paired = {}
    for _, source in ipairs(sources) do
      local paths, label_files = images_of(source, settings, findings)
      table.move(label_files, 1, #paths, #part.images + 1, paired)
      table.move(paths, 1, #paths, #part.images + 1, part.images)
    end
    for place, image in ipairs(part.images) do
      local path = box_files.find(image) or paired[place]
      part.boxes[place] = path
        and box_files.read(path, names and #names or MOST_CLASSES, findings, may_have_outlines)
      for _, box in ipairs(part.boxes[place] or {}) do
        highest = math.max(highest, box[1])
      end
    end
    if not part.images[1] then errors.raise("%s has no images", part.name) end
    if not next(part.boxes) then
      local message = "no image has a label file; that of %s would be %s.txt, or lie in a folder "
        .. '"labels" in place of "images"'
      errors.raise(message, part.images[1], (part.images[1]:gsub("%.[^./]*$", "")))
    end
    parts[i] = part
  end
  return parts, names or labels.names("classes", highest, 0)
end

return yolo
