-- Small scenes of a red and a green rectangle, with their masks and their boxes in each format.
local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"

local scenes = { CLASSES = { "red", "green" }, WIDTH = 32, HEIGHT = 24 }

function scenes.write(path, content)
  files.make_folder(files.parent(path))
  files.write(path, content, true)
end

-- Each is { class, left, top, width, height } in pixels. They never overlap.
function scenes.boxes(i)
  return { { 1, i % 5, i * 3 % 11, 8 + i % 3, 12 }, { 2, 17 + i % 4, i * 5 % 13, 10, 8 + i % 4 } }
end

-- Returns u8 [3, H, W], and the mask as u8 [1, H, W] of 0 for the background.
function scenes.draw(i)
  local on_cpu = { dtype = "u8", device = "cpu" }
  local pixels = dnn.full({ 3, scenes.HEIGHT, scenes.WIDTH }, 20 + i, on_cpu)
  local mask = dnn.zeros({ 1, scenes.HEIGHT, scenes.WIDTH }, on_cpu)
  for _, box in ipairs(scenes.boxes(i)) do
    local rows, columns = { box[3] + 1, box[3] + box[5] }, { box[2] + 1, box[2] + box[4] }
    pixels[{ box[1], rows, columns }]:fill_(230)
    mask[{ 1, rows, columns }]:fill_(box[1])
  end
  return pixels, mask
end

local function save(path, pixels)
  files.make_folder(files.parent(path))
  dnn.image.save(path, pixels)
end

function scenes.images(folder, first, last)
  for i = first, last do
    save(("%s/%d.png"):format(folder, i), (scenes.draw(i)))
  end
end

function scenes.masks(folder, first, last)
  for i = first, last do
    save(("%s/%d.png"):format(folder, i), select(2, scenes.draw(i)))
  end
end

function scenes.yolo(folder, first, last)
  for i = first, last do
    local lines = {}
    for _, box in ipairs(scenes.boxes(i)) do
      local class, left, top, w, h = table.unpack(box)
      local x, y = (left + w / 2) / scenes.WIDTH, (top + h / 2) / scenes.HEIGHT
      table.insert(
        lines,
        table.concat({ class - 1, x, y, w / scenes.WIDTH, h / scenes.HEIGHT }, " ")
      )
    end
    scenes.write(("%s/%d.txt"):format(folder, i), table.concat(lines, "\n"))
  end
end

function scenes.xml(i)
  local text = ("<annotation><size><width>%d</width><height>%d</height></size>\n"):format(
    scenes.WIDTH,
    scenes.HEIGHT
  )
  local object = "<object><name>%s</name><difficult>0</difficult>\n<bndbox><xmin>%d</xmin>"
    .. "<ymin>%d</ymin><xmax>%d</xmax><ymax>%d</ymax></bndbox></object>\n"
  for _, box in ipairs(scenes.boxes(i)) do
    local class, left, top, w, h = table.unpack(box)
    text = text .. object:format(scenes.CLASSES[class], left, top, left + w, top + h)
  end
  return text .. "</annotation>"
end

function scenes.voc(folder, first, last)
  for i = first, last do
    scenes.write(("%s/%d.xml"):format(folder, i), scenes.xml(i))
  end
end

-- The categories have the ids 7 and 14.
function scenes.coco(first, last)
  local content = {
    images = {},
    annotations = {},
    categories = { { id = 14, name = "green" }, { id = 7, name = "red" } },
  }
  for i = first, last do
    table.insert(
      content.images,
      { id = 100 + i, file_name = i .. ".png", width = scenes.WIDTH, height = scenes.HEIGHT }
    )
    for _, box in ipairs(scenes.boxes(i)) do
      table.insert(
        content.annotations,
        { image_id = 100 + i, category_id = 7 * box[1], bbox = { table.unpack(box, 2) } }
      )
    end
  end
  return content
end

-- The first scene's green rectangle, as pycocotools encodes it.
scenes.GREEN_RUNS = { size = { 24, 32 }, counts = "e=9?00000000000000000k2" }

function scenes.write_json(path, content) scenes.write(path, json.encode(content)) end

return scenes
