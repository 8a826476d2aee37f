-- An image file as a picture to draw on. It is turned as the model turns it, and has the model's
-- range of levels. Of more than three channels, it shows the first three.
local image = require "dnnlua.data.image"
local preprocessing = require "dnnlua.data.transform.preprocessing"

---@param net dnn.Model
---@param path string
---@return dnn.Tensor pixels u8 [1 or 3, H, W]
return function(net, path)
  local reading = preprocessing.reading(net.preprocessing or preprocessing.for_model(net, {}))
  local pixels = image.load(path, {
    channels = reading.channels == 1 and 3 or reading.channels,
    exif = reading.exif,
    range = reading.range,
  })
  return pixels:slice(1, 1, #pixels < 3 and 1 or 3):clamp(0, 255):to "u8"
end
