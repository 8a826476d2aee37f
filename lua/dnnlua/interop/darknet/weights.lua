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

---@param net dnn.darknet.Net
---@param index integer
---@return integer
local function bytes_of(net, index)
  local bytes = 0
  for _, tensor in ipairs(tensors_of(net, index)) do
    bytes = bytes + tensor:numel() * NUMBER_BYTES
  end
  return bytes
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
    left = left - bytes_of(net, layer.index)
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

---Tells by a file's size whether it is of this very net with another number of classes.
---@param net dnn.darknet.Net
---@param bytes integer after the header
---@return integer? classes
---@return table<integer, integer>? misfits the file's bytes for each layer that depends on them
local function find_other_classes(net, bytes)
  local definition, growths, growth = net.definition, {}, 0
  local is_possible, wider, resized =
    pcall(definition.with_classes, definition, net.class_count + 1)
  if not is_possible then return nil end
  for _, layer in ipairs(resized) do
    local key, index = layer.kind.size_key, layer.index
    local more = wider.layers[index + 1].keys[key] - layer.keys[key]
    growths[index] = bytes_of(net, index) // layer.keys[key] * more
    growth = growth + growths[index]
  end
  for _, layer in ipairs(definition.layers) do
    bytes = bytes - bytes_of(net, layer.index)
  end
  if growth <= 0 or bytes % growth ~= 0 or net.class_count + bytes // growth < 1 then return nil end
  local misfits = {}
  for index, each in pairs(growths) do
    misfits[index] = bytes_of(net, index) + bytes // growth * each
  end
  return net.class_count + bytes // growth, misfits
end

---Fills the net's first layers, or all, and sets its `seen`. A misfit changes nothing.
---@param net dnn.darknet.Net
---@param path string
---@param any_classes? boolean a file for other classes fills all layers that do not depend on them
---@return integer layers how many the file covers
---@return integer? classes the file's, if they are others
function weights.load(net, path, any_classes)
  local file <close> = files.open(path)
  local seen, is_transposed = read_header(path, file)
  local size = lfs.attributes(path, "size") - file:seek()
  local fits, count = pcall(count_layers, net, path, size)
  local classes, misfits
  if not fits then
    if any_classes then
      classes, misfits = find_other_classes(net, size)
    end
    if not classes then error(count, 0) end
    count = #net.definition.layers
  end
  for index = 0, count - 1 do
    local skipped = misfits and misfits[index]
    if skipped then file:seek("cur", skipped) end
    for _, tensor in ipairs(skipped and {} or tensors_of(net, index)) do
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
  return count, classes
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
