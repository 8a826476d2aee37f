-- YOLO's label files: one for each image, with "class x y w h" on each line.
local delimited = require "dnnlua.util.delimited"
local files = require "dnnlua.util.files"
local text = require "dnnlua.util.text"

local box_files = {}

-- Folders of images, and those that hold their labels in Pascal VOC and COCO.
local FOLDERS = { "JPEGImages", "images" }

-- Labelling tools let a box reach past its image. One that is larger than this is in other units.
local LARGEST_SIDE = 2

-- They also round, so an empty box may have a size a hair below 0.
local SLACK = 1e-3

local FIELDS = { "class", "x", "y", "w", "h" }

---Where an image's labels are: beside it, or in a folder `labels` in place of the images' own.
---@param image string
---@return string? path nil for a background image
function box_files.find(image)
  local beside = image:gsub("%.[^./]*$", "") .. ".txt"
  local candidates = { beside }
  for _, folder in ipairs(FOLDERS) do
    local before, after = ("/" .. beside):match("^(.*/)" .. folder .. "(/.*)$")
    if before then
      table.insert(
        candidates,
        folder == "images" and #candidates + 1 or 1,
        before:sub(2) .. "labels" .. after
      )
    end
  end
  for _, path in ipairs(candidates) do
    if files.kind(path) == "file" then return path end
  end
  return nil
end

---Blanks or semicolons part the numbers, and then commas are decimal ones. Otherwise commas do.
---@param line string
---@return string[]
local function split(line)
  local words = {}
  for _, pattern in ipairs { "[^%s;]+", "[^%s;,]+" } do
    words = {}
    for word in line:gmatch(pattern) do
      words[#words + 1] = delimited.unquote(word:gsub(",$", ""):gsub(",", "."))
    end
    if #words == #FIELDS then break end
  end
  return words
end

---Cuts a box to its image along one axis, if its centre or its size is not from 0 to 1.
---@param box number[]
---@param centre integer the field
---@return integer? field that puts it outside the image, or shows that it is not in shares
local function clip(box, centre)
  local size = centre + 2
  if math.abs(box[centre]) > LARGEST_SIDE then return centre end
  if box[size] < -SLACK or box[size] > LARGEST_SIDE then return size end
  if box[centre] >= 0 and box[centre] <= 1 and box[size] <= 1 then return nil end
  local low, high = box[centre] - box[size] / 2, box[centre] + box[size] / 2
  if high < -SLACK or low > 1 + SLACK then return centre end
  low, high = math.max(low, 0), math.min(high, 1)
  box[centre], box[size] = (low + high) / 2, high - low
  return nil
end

---@param words string[]
---@param classes integer
---@return table? box with its class from 1
---@return string? fault
local function read_box(words, classes)
  if #words ~= #FIELDS then
    return nil, ('expected "class x y w h", not %d fields'):format(#words)
  end
  local box = {}
  for i, word in ipairs(words) do
    box[i] = tonumber(word)
    if not box[i] then return nil, ('%s is "%s", which is not a number'):format(FIELDS[i], word) end
  end
  local wrong = math.min(clip(box, 2) or math.huge, clip(box, 3) or math.huge)
  if FIELDS[wrong] then
    local message = "%s is %s, but a box is given in shares of the image, from 0 to 1"
    return nil, message:format(FIELDS[wrong], words[wrong])
  end
  if box[1] < 0 or not math.tointeger(box[1]) then
    return nil, ("class %s, but classes are whole numbers from 0"):format(words[1])
  elseif box[1] >= classes then
    return nil,
      ("class %s, but there are %d classes (0 to %d)"):format(words[1], classes, classes - 1)
  end
  box[1] = math.tointeger(box[1]) + 1
  return box
end

---Ultralytics' files may give a thing's outline, as its class and three or more points.
---@param line string
---@return string[]? words of the box around it
---@return number[]? points
local function outline_box(line)
  local words, points, low, high = {}, {}, { math.huge, math.huge }, { 0, 0 }
  for word in line:gmatch "%S+" do
    table.insert(words, word)
  end
  if #words < 7 or #words % 2 == 0 then return nil end
  for i = 2, #words do
    local axis, place = i % 2 + 1, tonumber(words[i])
    if not place then return nil end
    points[i - 1] = place
    low[axis], high[axis] = math.min(low[axis], place), math.max(high[axis], place)
  end
  local x, y = (low[1] + high[1]) / 2, (low[2] + high[2]) / 2
  return {
    words[1],
    tostring(x),
    tostring(y),
    tostring(high[1] - low[1]),
    tostring(high[2] - low[2]),
  },
    points
end

---What was wrong in the files so far, each with its file and line.
---@class dnn.BoxFindings
---@field faults string[]
---@field empty string[] boxes without an area, which are left out

---@param path string
---@param classes integer
---@param findings dnn.BoxFindings
---@param may_have_outlines? boolean
---@return number[][] boxes
function box_files.read(path, classes, findings, may_have_outlines)
  local boxes = {}
  for number, line in ipairs(text.read_lines(path, text.BYTES)) do
    local words, points
    if may_have_outlines then
      words, points = outline_box(line)
    end
    words = words or split(line:gsub("#.*", ""):gsub("\xc2?\xa0", " "))
    if #words > 0 then
      local box, fault = read_box(words, classes)
      if not box then
        table.insert(findings.faults, ("%s:%d: %s"):format(path, number, fault))
      elseif box[4] <= 0 or box[5] <= 0 then
        table.insert(findings.empty, ("%s:%d"):format(path, number))
      else
        box.outline = points and { shape = { points }, width = 1, height = 1 }
        boxes[#boxes + 1] = box
      end
    end
  end
  return boxes
end

return box_files
