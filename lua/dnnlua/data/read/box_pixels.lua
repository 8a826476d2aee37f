-- Boxes that a file gives in pixels, as Pascal VOC and COCO do, become shares of their images.
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local survey = require "dnnlua.data.source.survey"

---@class dnn.PixelBox
---@field class integer from 1
---@field edges number[] left, top, right and bottom
---@field is_ignored boolean it is a crowd, or is marked as difficult
---@field place string for messages
---@field shape? any as a dnn.Outline has it

---@class dnn.Annotation What a file says of one image.
---@field place string for messages
---@field width? number of the image that was annotated
---@field height? number
---@field boxes dnn.PixelBox[]

---@param box dnn.PixelBox
---@param width number
---@param height number
---@return table? row the part of the box that lies in the image, if there is one
local function in_shares(box, width, height)
  local function share(i, side) return math.min(math.max(box.edges[i] / side, 0), 1) end
  local left, top, right, bottom =
    share(1, width), share(2, height), share(3, width), share(4, height)
  local w, h = math.abs(right - left), math.abs(bottom - top)
  if not (w > 0 and h > 0) then return nil end
  return { box.is_ignored and -box.class or box.class, (left + right) / 2, (top + bottom) / 2, w, h }
end

---Boxes count in the size that their file states, since the image may have been scaled since.
---@param annotation dnn.Annotation
---@param width integer of the image file
---@param height integer
---@param findings dnn.BoxFindings
---@return number[][]? rows nil if they cannot be told
local function rows_of(annotation, width, height, findings)
  local rows, stated_width, stated_height = {}, annotation.width or 0, annotation.height or 0
  if width ~= height and stated_width == height and stated_height == width then
    local message = "%s: it is for an image of %dx%d, but the file is %dx%d; "
      .. "one of them has been turned, perhaps by its EXIF orientation"
    table.insert(findings.faults, message:format(annotation.place, height, width, width, height))
    return nil
  elseif stated_width > 0 and stated_height > 0 then
    width, height = stated_width, stated_height
  end
  for _, box in ipairs(annotation.boxes) do
    local row = in_shares(box, width, height)
    if row and box.shape then
      row.outline = { shape = box.shape, width = width, height = height }
    end
    table.insert(row and rows or findings.empty, row or box.place)
  end
  return rows
end

---Boxes in shares of their images would pass for specks in a corner.
---@param name string
---@param annotations table<integer, dnn.Annotation>
local function refuse_shares(name, annotations)
  local farthest = 0
  for _, annotation in pairs(annotations) do
    for _, box in ipairs(annotation.boxes) do
      farthest = math.max(farthest, table.unpack(box.edges))
    end
  end
  if farthest == 0 or farthest >= 2 then return end
  errors.raise("the boxes of %s seem to be in shares of their images, but must be in pixels", name)
end

---An image that cannot be read gets no boxes here, and is reported when its set is opened.
---@param name string
---@param images string[]
---@param annotations table<integer, dnn.Annotation> by the place of their image
---@param settings dnn.BoxSetOptions
---@param findings dnn.BoxFindings
---@return dnn.BoxPart
return function(name, images, annotations, settings, findings)
  refuse_shares(name, annotations)
  local how, kept, boxes = decoding.new({ exif = settings.exif }, 0), {}, {}
  local facts = survey.facts(files.records(images), how, core.permutation(#images), { faults = {} })
  for i, row in ipairs(facts:totable()) do
    local height, width = row[survey.COLUMNS.height], row[survey.COLUMNS.width]
    local rows = annotations[i] and {} ---@type number[][]?
    if rows and height > 0 then rows = rows_of(annotations[i], width, height, findings) end
    if rows or not annotations[i] then -- One whose boxes are at fault would pass for background.
      table.insert(kept, images[i])
      boxes[#kept] = rows
    end
  end
  if not kept[1] then errors.raise("%s", findings.faults[1]) end
  return { name = name, images = kept, boxes = boxes }
end
