-- dnn.image: single image files.
local decode = require "dnnlua.data.decode"
local options = require "dnnlua.util.options"

local image = {}

---Reads a PNG or JPEG file as u8 [3, H, W]: RGB, upright, on the CPU.
---@param path string
---@param settings? dnn.ImageOptions
---@return dnn.Tensor
function image.load(path, settings)
  options.check("dnn.image.load", "the path", path, "string")
  settings = options.read("dnn.image.load", settings, decode.OPTIONS)
  settings.channels = settings.channels or 3
  return decode.stacks({ { path } }, settings)[1]:squeeze(1)
end

return image
