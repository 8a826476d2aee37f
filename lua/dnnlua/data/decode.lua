-- Decodes image files into u8 tensors [N, C, H, W] on the CPU.
local core = require "dnnlua.core"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.compile.shape"

local decode = {}

---@class dnn.ImageOptions
---@field size? integer|integer[] one number or { height, width }, to which images are stretched
---@field channels? 1|3 grey or RGB

decode.OPTIONS = { size = { "counts" }, channels = { { 1, 3 } } }

---@param path string
---@return dnn.Shape
local function shape_of(path)
  local shape, why = core.image_shape(path)
  if not shape then errors.raise("%s", why) end
  return shape --[[@as dnn.Shape]]
end

---@param lists string[][]
---@return 1|3
local function channels_needed(lists)
  for _, paths in ipairs(lists) do
    for _, path in ipairs(paths) do
      if shape_of(path)[1] == 3 then return 3 end
    end
  end
  return 1
end

---@param shape dnn.Shape
---@param path string of the first image
---@return dnn.Tensor
local function allocate(shape, path)
  local fits, stack = pcall(core.empty, devices.get "cpu", "u8", shape)
  if fits then return stack end
  local message = "images %s, from %s on, do not fit in memory; pass a smaller { size = ... }"
  errors.raise(message, shapes.format(shape), path)
  return stack
end

---One tensor for each list of files. All have the same channels and size: unless the settings say
---otherwise, grey if every image is, and the size that the images share.
---@param lists string[][] none of them empty
---@param settings dnn.ImageOptions
---@return dnn.Tensor[]
function decode.stacks(lists, settings)
  local sized_like = not settings.size and lists[1][1] or nil
  local size = sized_like and { table.unpack(shape_of(sized_like), 2) }
    or options.pair(settings.size)
  local channels, stacks = settings.channels or channels_needed(lists), {}
  for i, paths in ipairs(lists) do
    stacks[i] = allocate({ #paths, channels, size[1], size[2] }, paths[1])
    local done, why = core.stack_images(stacks[i], paths, sized_like)
    if not done then errors.raise("%s", why) end
  end
  return stacks
end

return decode
