-- .weights files: a header, then each layer's f32 numbers, without sizes or names.
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local lfs = require "lfs"
local numbers = require "dnnlua.util.numbers"

local weights = {}

local VERSION, WRITTEN = "<i4i4i4", { 0, 2, 5 }
local NUMBER_BYTES = 4

local ADVICE = "For other classes, start from a partial file such as yolov3-tiny.conv.15, or load "
  .. "this one with its own cfg and call replace_head"

---What a file holds of a layer.
---@param net dnn.darknet.Net
---@param index integer
---@return dnn.Tensor[]
local function tensors_of(net, index)
  local layer = net.definition.layers[index + 1]
  if not layer.kind.tensors or layer.shares then return {} end
  return layer.kind.tensors(net[index])
end

---@param path string
---@param file file*
---@return integer seen the images that it has been trained on
---@return boolean is_transposed whether [connected] layers have their weights as [inputs][outputs]
local function read_header(path, file)
  local major, minor = VERSION:unpack(files.read(path, file, VERSION:packsize()))
  if (major | minor) >> 16 ~= 0 then errors.raise("%s is not a .weights file", path) end
  local count = major * 10 + minor >= 2 and "<i8" or "<I4"
  return count:unpack(files.read(path, file, count:packsize())), major > 1000 or minor > 1000
end

---A file may stop after any layer. Ending elsewhere is the only sign that it is for another net.
---@param net dnn.darknet.Net
---@param path string
---@param bytes integer after the header
---@return integer layers how many of the net's it covers
local function count_layers(net, path, bytes)
  local layers, left = net.definition.layers, bytes
  for i, layer in ipairs(layers) do
    local before = left
    for _, tensor in ipairs(tensors_of(net, layer.index)) do
      left = left - tensor:numel() * NUMBER_BYTES
    end
    if left < 0 and before == 0 and bytes > 0 then return i - 1 end
    if left < 0 then
      local message = "%s ends within layer %d (%s), so it is cut off or for another net. %s"
      errors.raise(message, path, layer.index, layer.section:place(), ADVICE)
    end
  end
  if left > 0 then
    local message = "%s has %s bytes more than %s needs, so it is for another net. %s"
    errors.raise(message, path, numbers.commas(left), net.definition.path, ADVICE)
  end
  return #layers
end

---Fills the net's first layers, or all, and sets its `seen`. A misfit changes nothing.
---@param net dnn.darknet.Net
---@param path string
---@return integer layers how many the file covers
function weights.load(net, path)
  local file <close> = files.open(path)
  local seen, is_transposed = read_header(path, file)
  local count = count_layers(net, path, lfs.attributes(path, "size") - file:seek())
  for index = 0, count - 1 do
    for _, tensor in ipairs(tensors_of(net, index)) do
      local shape, turns = tensor.shape, is_transposed and tensor:dim() == 2
      local bytes = files.read(path, file, tensor:numel() * NUMBER_BYTES)
      local stored = create.from_bytes(
        bytes,
        turns and { shape[2], shape[1] } or shape,
        { device = tensor.device }
      )
      tensor:copy_(turns and stored:transpose() or stored)
    end
  end
  net.seen = math.max(seen, 0)
  return count
end

---@param net dnn.darknet.Net
---@param path string
---@param seen integer
---@param layers? integer write only so many
function weights.save(net, path, seen, layers)
  files.write(path, function(write)
    write(VERSION:pack(table.unpack(WRITTEN)) .. ("<i8"):pack(seen))
    for index = 0, math.min(layers or math.huge, #net.definition.layers) - 1 do
      for _, tensor in ipairs(tensors_of(net, index)) do
        write(tensor:detach():flatten():tobytes()) -- the device reorders it faster than the host
      end
    end
  end)
end

return weights
