-- Sets with COCO's JSON files: one for each part, with its images, categories and annotations.
local box_pixels = require "dnnlua.data.read.box_pixels"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"
local layouts = require "dnnlua.data.read.layouts"
local locator = require "dnnlua.data.read.locator"
local splits = require "dnnlua.data.read.splits"
local text = require "dnnlua.util.text"

local coco = {}

local MOST_BYTES = 1 << 30

---@param name string
---@return boolean
local function is_json(name) return name:lower():find "%.json$" ~= nil end

---COCO's own folder also has files of captions and of keypoints.
---@param path string
---@return boolean
local function holds_boxes(path)
  if files.kind(path) ~= "file" or path:find "keypoints[^/]*$" then return false end
  files.check_size(path, MOST_BYTES)
  local content = files.head(path)
  if text.is_marked(content) then content = text.decode(content, path) end
  return (content:find('"bbox"', 1, true) and content:find('"categories"', 1, true)) ~= nil
end

---@param path string
---@param wanted? dnn.Split
---@return { path: string, split: dnn.Split? }[]?
function coco.find(path, wanted)
  if files.kind(path) ~= "directory" then return is_json(path) and { { path = path } } or nil end
  local found = {}
  local folders = layouts.entries(
    path,
    function(name) return name:lower() == "annotations" or layouts.is_part(name) end
  )
  for _, folder in ipairs { path, table.unpack(folders) } do
    for _, file in ipairs(layouts.entries(folder, is_json)) do
      local split = splits.of(file:sub(#path + 2))
      if holds_boxes(file) then table.insert(found, { path = file, split = split }) end
    end
  end
  return found[1] and layouts.choose(found, wanted)
end

---@param path string
---@param encoding? string
---@return table
local function parse(path, encoding)
  files.check_size(path, MOST_BYTES)
  local content = json.decode(text.decode(files.head(path), path, encoding))
  if not content then errors.raise("%s is not JSON, or is cut off", path) end
  ---@cast content -nil
  for _, key in ipairs { "images", "annotations", "categories" } do
    local is_list = type(content[key]) == "table"
    if is_list then
      for _, entry in pairs(content[key]) do
        is_list = is_list and type(entry) == "table"
      end
    end
    if not is_list then
      errors.raise('%s is not COCO\'s JSON: it has no list of "%s"', path, key)
    end
  end
  return content
end

---@param id any
---@return string key that 7, 7.0 and "7" share
local function key_of(id) return tostring(math.tointeger(tonumber(id)) or id) end

---Where the images of annotations/instances_train.json may be: in train/, images/train/ and so on.
---@param path string
---@return string[] roots
local function image_roots(path)
  local folder, roots = files.parent(path), {}
  local part = path:match "([^/]*)%.%a+$":gsub("^instances_", "")
  for _, base in ipairs { folder, folder .. "/.." } do
    for _, below in ipairs { "/" .. part, "/images/" .. part, "", "/images", "/data" } do
      table.insert(roots, base .. below)
    end
  end
  return roots
end

---@param path string
---@param content table
---@param settings dnn.BoxSetOptions
---@param findings dnn.BoxFindings
---@return string[] images
---@return dnn.Annotation[]
---@return table<string, dnn.Annotation> by_id with those of the images that are missing
local function read_images(path, content, settings, findings)
  local names, images, annotations, by_id = {}, {}, {}, {}
  for i, image in ipairs(content.images) do
    names[i] = tostring(image.file_name)
  end
  local roots = settings.root and { settings.root } or image_roots(path)
  local locate = locator.choose(roots, names)
  for i, image in ipairs(content.images) do
    local place, id = ("%s, image %s"):format(path, names[i]), key_of(image.id)
    if by_id[id] then errors.raise("%s: another image has its id, %s", place, id) end
    by_id[id] =
      { place = place, width = tonumber(image.width), height = tonumber(image.height), boxes = {} }
    local found = locate(names[i])
    if found then
      images[#images + 1], annotations[#images + 1] = found, by_id[id]
    else
      table.insert(findings.faults, place .. ": there is no such file")
    end
  end
  if not images[1] then
    errors.raise(
      "none of the images of %s is found; name their folder with %s",
      path,
      errors.option "root"
    )
  end
  return images, annotations, by_id
end

---Roboflow adds a category that is only the others' parent.
---@param content table
---@return table[] categories without such ones
local function real_categories(content)
  local is_parent, is_used, real = {}, {}, {}
  for _, category in ipairs(content.categories) do
    if category.supercategory ~= category.name then
      is_parent[tostring(category.supercategory)] = true
    end
  end
  for _, entry in ipairs(content.annotations) do
    is_used[key_of(entry.category_id)] = true
  end
  for _, category in ipairs(content.categories) do
    local is_root = is_parent[category.name]
      or category.id == 0 and category.supercategory == "none"
    if is_used[key_of(category.id)] or not is_root then table.insert(real, category) end
  end
  return real
end

---Adds the file's categories to the classes, in the order of their ids.
---@param content table
---@param classes string[]
---@return table<string, integer> labels by id
local function read_categories(content, classes)
  local categories, by_name, by_id = {}, {}, {}
  for i, category in ipairs(real_categories(content)) do
    local name = delimited.trim(tostring(category.name or ""))
    categories[i] = {
      id = category.id,
      name = name ~= "" and name or key_of(category.id),
      order = tonumber(category.id) or i,
    }
  end
  table.sort(
    categories,
    function(a, b) return a.order < b.order or a.order == b.order and a.name < b.name end
  )
  for label, name in ipairs(classes) do
    by_name[name] = label
  end
  for _, category in ipairs(categories) do
    if not by_name[category.name] then
      table.insert(classes, category.name)
      by_name[category.name] = #classes
    end
    by_id[key_of(category.id)] = by_name[category.name]
  end
  return by_id
end

---@param bbox any
---@return number[]? edges
local function edges_of(bbox)
  if type(bbox) ~= "table" or #bbox ~= 4 then return nil end
  local x, y, w, h = tonumber(bbox[1]), tonumber(bbox[2]), tonumber(bbox[3]), tonumber(bbox[4])
  return x and y and w and h and { x, y, x + w, y + h } or nil
end

---@param path string
---@param classes string[]
---@param settings dnn.BoxSetOptions
---@param findings dnn.BoxFindings
---@return dnn.BoxPart
local function read_file(path, classes, settings, findings)
  local content = parse(path, settings.encoding)
  local label_of = read_categories(content, classes)
  local images, annotations, by_id = read_images(path, content, settings, findings)
  for i, entry in ipairs(content.annotations) do
    local place, image = ("%s, annotation %d"):format(path, i), by_id[key_of(entry.image_id)]
    local box =
      { class = label_of[key_of(entry.category_id)], edges = edges_of(entry.bbox), place = place }
    box.is_ignored = tonumber(entry.iscrowd) == 1 or entry.iscrowd == true
    box.shape = entry.segmentation
    if not image then
      table.insert(findings.faults, ("%s: no image has the id %s"):format(place, entry.image_id))
    elseif not box.class then
      table.insert(
        findings.faults,
        ("%s: no category has the id %s"):format(place, entry.category_id)
      )
    elseif not box.edges then
      table.insert(findings.faults, place .. ': its "bbox" must be [left, top, width, height]')
    else
      table.insert(image.boxes, box)
    end
  end
  return box_pixels(path, images, annotations, settings, findings)
end

---An image that two files annotate would be learnt twice, each time without the other's boxes.
---@param part dnn.BoxPart
---@param more dnn.BoxPart
local function expect_other_images(part, more)
  local is_listed = {}
  for _, image in ipairs(part.images) do
    is_listed[files.identity(image)] = true
  end
  for _, image in ipairs(more.images) do
    if is_listed[files.identity(image)] then
      errors.raise("%s annotates %s, as another file beside it does; name one", more.name, image)
    end
  end
end

---@param plan { path: string, split: dnn.Split?, siblings: table[]? }[]
---@param settings dnn.BoxSetOptions
---@param findings dnn.BoxFindings
---@return dnn.BoxPart[]
---@return string[] classes
function coco.read(plan, settings, findings)
  local parts, classes = {}, {}
  for i, file in ipairs(plan) do
    local part = read_file(file.path, classes, settings, findings)
    for _, sibling in ipairs(file.siblings or {}) do
      local more = read_file(sibling.path, classes, settings, findings)
      expect_other_images(part, more)
      table.move(more.boxes, 1, #more.images, #part.images + 1, part.boxes)
      table.move(more.images, 1, #more.images, #part.images + 1, part.images)
    end
    parts[i], part.split = part, file.split
  end
  return parts, classes
end

return coco
