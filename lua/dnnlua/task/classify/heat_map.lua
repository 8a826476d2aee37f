-- Slides a patch classifier over a large image, and paints where it sees a class.
local create = require "dnnlua.ops.create"
local custom = require "dnnlua.data.source.custom"
local errors = require "dnnlua.util.errors"
local image_file = require "dnnlua.data.image_file"
local options = require "dnnlua.util.options"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local rearrange = require "dnnlua.ops.rearrange"

local heat_map = {}

---@class dnn.HeatMap
---@field path string of the image
---@field reading dnn.ImageOptions internal
---@field window integer[] { height, width }
---@field tops integer[] where each row of windows starts, from 0
---@field lefts integer[]
---@field probabilities dnn.Tensor [rows, columns, classes], on the CPU
local HeatMap = {}
HeatMap.__index = HeatMap

local CPU = { device = "cpu" }
local IMAGE_SHARE = 0.4 -- of the picture's brightness
local LUMA = { 0.299, 0.587, 0.114 }

-- So many pixels are classified, and so many painted, at a time. The image is held only once.
local BATCH_PIXELS, STRIP_PIXELS = 1 << 21, 1 << 18

---The last window ends at the edge, so that every pixel is seen.
---@param length integer
---@param window integer
---@param stride integer
---@return integer[]
local function starts(length, window, stride)
  local list = {}
  for start = 0, length - window - 1, stride do
    list[#list + 1] = start
  end
  list[#list + 1] = length - window
  return list
end

---@param classifier dnn.Classifier
---@param path string
---@param window? integer[] by default the size of the images that the model was trained on
---@param stride? integer[] by default half the window
---@return dnn.HeatMap
function heat_map.scan(classifier, path, window, stride)
  local how = classifier.runner.preprocessing
  local reading = preprocessing.reading(how)
  reading.size, reading.short_side = nil, nil
  local pixels = image_file.read(path, reading)
  local height, width =
    table.unpack(window or how.patch or how.size or { table.unpack(classifier.input_shape, 2) })
  stride = stride or { (height + 1) // 2, (width + 1) // 2 }
  if pixels:size(3) < height or pixels:size(4) < width then
    local message = "%s is %dx%d, smaller than a window of %dx%d; pass %s"
    errors.raise(
      message,
      path,
      pixels:size(4),
      pixels:size(3),
      width,
      height,
      errors.option "window"
    )
  elseif stride[1] > height or stride[2] > width then
    errors.raise("the stride must not be longer than the window, which is %dx%d", width, height)
  end
  local tops, lefts =
    starts(pixels:size(3), height, stride[1]), starts(pixels:size(4), width, stride[2])
  local windows = custom {
    count = #tops * #lefts,
    get = function(index)
      local top, left = tops[(index - 1) // #lefts + 1], lefts[(index - 1) % #lefts + 1]
      return pixels[{ 1, {}, { top + 1, top + height }, { left + 1, left + width } }], 0
    end,
  }
  local parts = {}
  local function keep(rows) parts[#parts + 1] = rows end
  classifier.runner:run(
    preprocessing.apply(how, windows),
    keep,
    math.max(BATCH_PIXELS // (height * width), 1)
  )
  local probabilities = rearrange.cat(parts, 1):reshape(#tops, #lefts, -1)
  return setmetatable({
    path = path,
    reading = reading,
    window = { height, width },
    tops = tops,
    lefts = lefts,
    probabilities = probabilities,
  }, HeatMap)
end

---Along one axis, the matrix that gives each pixel the mean of the windows that cover it.
---@param firsts integer[]
---@param window integer
---@return dnn.Tensor [pixels, windows]
local function coverage(firsts, window)
  local pixel = create.range(0, firsts[#firsts] + window - 1, 1, CPU):unsqueeze(2)
  local offset = pixel - create.tensor(firsts, CPU)
  local covers = offset:ge(0):to "f32" * offset:lt(window)
  return covers / covers:sum(2, { keep_dims = true })
end

---Writes the image in dim grey, under a glow that goes from none through red and yellow to white.
---@param label integer the class to paint
---@param path string of a PNG
function HeatMap:save(label, path)
  local down, across = coverage(self.tops, self.window[1]), coverage(self.lefts, self.window[2])
  local by_window_row = self.probabilities:select(3, label):matmul(across:transpose(1, 2))
  collectgarbage() -- so that the scan's pixels make room for these
  local picture =
    image_file.read(self.path, options.merge(self.reading, { channels = 3, bgr = false }))
  if picture.dtype ~= "u8" then picture = picture:clamp(0, 255):to "u8" end
  local luma = create.tensor(LUMA, CPU):reshape(3, 1, 1) * IMAGE_SHARE
  local thresholds = create.range(0, 2, 1, CPU):reshape(3, 1, 1)
  local height, rows = picture:size(3), math.max(STRIP_PIXELS // picture:size(4), 1)
  for top = 1, height, rows do
    local bottom = math.min(top + rows - 1, height)
    local strip, heat =
      picture:slice(3, top, bottom), down:slice(1, top, bottom):matmul(by_window_row)
    local glow = (3 * heat - thresholds):clamp(0, 1) * (255 * (1 - IMAGE_SHARE))
    strip:copy_(((strip * luma):sum(2, { keep_dims = true }) + glow + 0.5):to "u8")
    collectgarbage()
  end
  image_file.write(path, picture, 100)
end

return heat_map
