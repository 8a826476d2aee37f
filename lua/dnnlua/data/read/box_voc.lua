-- Sets with Pascal VOC's XML files, which LabelImg, CVAT and Roboflow write too.
local box_pixels = require "dnnlua.data.read.box_pixels"
local console = require "dnnlua.util.console"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local layouts = require "dnnlua.data.read.layouts"
local matching = require "dnnlua.data.classes"
local text = require "dnnlua.util.text"

local voc = {}

---@type dnn.LayoutKind
local LAYOUT = {
  words = "annotations annotation annots labels xmls xml",
  is_annotation = function(name) return name:lower():find "%.xml$" ~= nil end,
  lists = { "ImageSets/Main", "ImageSets", "splits", "annotations", "" },
  may_lie_beside = true,
}

local MOST_BYTES = 16 << 20
local EDGES = { "xmin", "ymin", "xmax", "ymax" }

---@param element? table as lxp.lom gives it
---@param tag string
---@return table? child the first of its own
local function child(element, tag)
  for _, item in ipairs(element or {}) do
    if type(item) == "table" and item.tag == tag then return item end
  end
  return nil
end

---@param element? table
---@param tag string
---@return string text of that child, or ""
local function text_of(element, tag)
  local content = (child(element, tag) or {})[1]
  return type(content) == "string" and delimited.trim(content) or ""
end

---@param element? table
---@param tag string
---@return number?
local function number_of(element, tag) return tonumber((text_of(element, tag):gsub(",", "."))) end

---The bytes are decoded here, since Expat knows few encodings.
---@param path string
---@param encoding? string
---@return table root
local function parse(path, encoding)
  files.check_size(path, MOST_BYTES)
  local bytes = files.head(path)
  local declared = bytes:match "^%s*<%?xml[^>]-encoding%s*=%s*[\"']([%w_-]+)"
  local content = text.decode(bytes, path, encoding or declared):gsub("^(%s*)<%?xml.-%?>", "%1")
  local root, why, line = require("lxp.lom").parse(content)
  if not root then -- LuaExpat 1.3, which Ubuntu 22.04 has, does not give the line.
    errors.raise("%s: this is not XML: %s", line and path .. ":" .. line or path, why)
  end
  if root.tag ~= "annotation" then
    errors.raise("%s: it holds <%s>, and not Pascal VOC's <annotation>", path, root.tag)
  end
  return root
end

---@param object table
---@param place string
---@return dnn.PixelBox box with a `name` in place of its class
local function read_object(object, place)
  local box = { name = text_of(object, "name"), edges = {}, place = place }
  box.is_ignored = text_of(object, "difficult") == "1"
  if box.name == "" then errors.raise("%s: it has no <name>", place) end
  for i, edge in ipairs(EDGES) do
    box.edges[i] = number_of(child(object, "bndbox"), edge)
      or errors.raise("%s: its <bndbox> has no number for <%s>", place, edge)
  end
  return box
end

---@param path string
---@param encoding? string
---@return dnn.Annotation
local function read_file(path, encoding)
  local root, boxes = parse(path, encoding), {}
  for _, item in ipairs(root) do
    if type(item) == "table" and item.tag == "object" then
      table.insert(boxes, read_object(item, ("%s, object %d"):format(path, #boxes + 1)))
    end
  end
  local size = child(root, "size")
  return {
    place = path,
    width = number_of(size, "width"),
    height = number_of(size, "height"),
    boxes = boxes,
  }
end

---@param path string
---@param split? dnn.Split
---@return dnn.LayoutPart[]?
function voc.find(path, split)
  local parts = layouts.find(path, LAYOUT, split)
  return layouts.have_pairs(parts, LAYOUT) and parts or nil
end

---Numbers the boxes' classes, in the order of their names.
---@param boxes table[]
---@param where string
---@return string[] classes
local function number_classes(boxes, where)
  local names, is_seen = {}, {}
  for _, box in ipairs(boxes) do
    if not is_seen[box.name] then table.insert(names, box.name) end
    is_seen[box.name] = true
  end
  names = matching.distinct(files.sort(names), where)
  local label_of = matching.index(names)
  for _, box in ipairs(boxes) do
    box.class = label_of(box.name)
  end
  return names
end

---An image whose file is at fault is left out, since it would pass for background.
---@param plan dnn.LayoutPart[]
---@param settings dnn.BoxSetOptions
---@param findings dnn.BoxFindings
---@return dnn.BoxPart[]
---@return string[] classes
function voc.read(plan, settings, findings)
  local read, boxes, parts = {}, {}, {}
  -- A set may list test images whose boxes it withholds. They would all pass for background.
  if plan[2] and plan[2].list and not layouts.have_pairs({ plan[2] }, LAYOUT) then
    console.tell("passed over %s, since none of its images has an XML file", plan[2].list)
    plan = { plan[1] }
  end
  for i, layout in ipairs(plan) do
    local pairing, images, annotations = layouts.pair(layout, LAYOUT), {}, {}
    layouts.tell_of_leftovers(layout, pairing.strays)
    table.move(pairing.faults, 1, #pairing.faults, #findings.faults + 1, findings.faults)
    for place, image in ipairs(pairing.images) do
      local path, is_read, result = pairing.annotations[place], true, nil
      if path then
        is_read, result = errors.try(read_file, path, settings.encoding)
      end
      if is_read then
        images[#images + 1], annotations[#images + 1] = image, result
        if result then table.move(result.boxes, 1, #result.boxes, #boxes + 1, boxes) end
      else
        table.insert(findings.faults, errors.without_place(result))
      end
    end
    if not images[1] then
      errors.raise("%s", findings.faults[1] or layout.images .. " has no images")
    end
    read[i] = { name = layout.list or layout.images, images = images, annotations = annotations }
  end
  local classes = number_classes(boxes, plan[1].annotations)
  for i, part in ipairs(read) do
    parts[i] = box_pixels(part.name, part.images, part.annotations, settings, findings)
    parts[i].split = plan[i].split
  end
  return parts, classes
end

return voc
