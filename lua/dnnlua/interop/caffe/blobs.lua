-- Caffe's binary files: blobs, caffemodels and mean images.
local create = require "dnnlua.ops.create"
local elements = require "dnnlua.io.elements"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local hdf5 = require "dnnlua.io.hdf5"
local log = require "dnnlua.interop.caffe.log"
local shapes = require "dnnlua.graph.shape"
local wire = require "dnnlua.util.protobuf.wire"

local blobs = {}

---@class dnn.caffe.StoredLayer
---@field name string
---@field type? string
---@field bottom? string[]
---@field top? string[]
---@field blobs dnn.Tensor[] f32, and on the CPU when read
---@field omits_shared? boolean there are gaps for the blobs that an earlier layer has too

local BLOB = { data = 5, shape = 7, double_data = 8, raw_type = 10, raw_data = 12 }
local NET = { name = 1, v1_layer = 2, layer = 100 }
local LAYER = { name = 1, type = 2, bottom = 3, top = 4, blobs = 7 }
local V1_LAYER = { v0_layer = 1, name = 4, blobs = 6 }
local V0_LAYER = { name = 1, blobs = 50 }
local RAW_TYPES = { [0] = "f64", "f32", "f16" }

---@param fields dnn.proto.Fields
---@param file string
---@return dnn.Shape
local function read_shape(fields, file)
  local shape = fields[BLOB.shape][1]
  if shape then return wire.integers(wire.decode(shape, file)[1], file) end
  return wire.integers({ fields[1][1], fields[2][1], fields[3][1], fields[4][1] }, file)
end

---@param fields dnn.proto.Fields
---@return string bytes, dnn.Dtype? dtype
local function read_data(fields)
  local doubles, floats = table.concat(fields[BLOB.double_data]), table.concat(fields[BLOB.data])
  if #doubles > 0 then return doubles, "f64" end
  if #floats > 0 then return floats, "f32" end
  return table.concat(fields[BLOB.raw_data]), RAW_TYPES[fields[BLOB.raw_type][1] or 0]
end

---@param bytes string a BlobProto
---@param file string
---@return dnn.Tensor
function blobs.decode(bytes, file)
  local fields = wire.decode(bytes, file)
  local shape, data, dtype = read_shape(fields, file), read_data(fields)
  local size = elements.size(file, { type = dtype or "f32", shape = shape })
  if not dtype or #data ~= size then
    errors.raise("%s is damaged: a blob of %s has %d bytes", file, log.shape(shape), #data)
  end
  local tensor = create.from_bytes(data, shape, { dtype = dtype, device = "cpu" })
  return dtype == "f32" and tensor or tensor:to "f32"
end

---Packed floats, which every version of Caffe and every other reader takes.
---@param tensor dnn.Tensor
---@return string
function blobs.encode(tensor)
  local dims = {}
  for i, size in ipairs(tensor.shape) do
    dims[i] = wire.varint(size)
  end
  local shape = #dims > 0 and wire.field(1, table.concat(dims)) or ""
  return wire.field(BLOB.data, tensor:tobytes()) .. wire.field(BLOB.shape, shape)
end

---Old files pad every shape to four dimensions, from the left.
---@param a dnn.Shape
---@param b dnn.Shape
---@return boolean
function blobs.same_shape(a, b)
  for i = 0, math.max(#a, #b) - 1 do
    if (a[#a - i] or 1) ~= (b[#b - i] or 1) then return false end
  end
  return true
end

---A whole file, with a word on what it is if that is not protobuf.
---@param path string
---@return string
function blobs.read_file(path)
  files.refuse_empty(path)
  local bytes = files.head(path)
  if bytes:find "^version https://git%-lfs" then
    errors.raise("%s is only a Git LFS pointer; fetch the file with `git lfs pull`", path)
  end
  return bytes
end

---Whether a file's fields are a solverstate's, which start with a number where a net has its name.
---@param fields dnn.proto.Fields
---@return boolean
function blobs.is_solverstate(fields) return type(fields[NET.name][1]) == "number" end

---@param fields dnn.proto.Fields
---@param numbers table<string, integer>
---@param path string
---@return dnn.caffe.StoredLayer
local function read_layer(fields, numbers, path)
  local v0 = fields[numbers.v0_layer][1]
  if v0 then return read_layer(wire.decode(v0, path), V0_LAYER, path) end
  local layer = { name = fields[numbers.name][1] or "", type = fields[numbers.type][1], blobs = {} }
  for i, bytes in ipairs(fields[numbers.blobs]) do
    layer.blobs[i] = blobs.decode(bytes, path)
  end
  return layer
end

local IS_STATE = "%s is a solverstate; give it as --snapshot, or name its .caffemodel"

---Blob N of a layer is the array "data/LAYER/N".
---@param path string
---@return dnn.caffe.StoredLayer[]
local function read_hdf5_model(path)
  local file <close>, layers, by_name = hdf5.open(path), {}, {}
  if file:has "history" then errors.raise(IS_STATE, path) end
  for _, array in ipairs(file:names()) do
    local name, number = array:match "^data/(.+)/(%d%d?)$"
    if name and file:is_array(array) then
      if not by_name[name] then
        by_name[name] = { name = name, blobs = {}, omits_shared = true }
        layers[#layers + 1] = by_name[name]
      end
      by_name[name].blobs[tonumber(number) + 1] = file:read(array, "f32")
    end
  end
  return layers
end

---@param path string
---@return dnn.caffe.StoredLayer[] layers those with blobs, in order
function blobs.read_model(path)
  if hdf5.recognises(path) then return read_hdf5_model(path) end
  local net, layers = wire.decode(blobs.read_file(path), path), {}
  if blobs.is_solverstate(net) then errors.raise(IS_STATE, path) end
  for _, kind in ipairs { { NET.v1_layer, V1_LAYER }, { NET.layer, LAYER } } do
    for _, bytes in ipairs(net[kind[1]]) do
      local layer = read_layer(wire.decode(bytes, path), kind[2], path)
      if #layer.blobs > 0 then layers[#layers + 1] = layer end
    end
  end
  return layers
end

---@param layer dnn.caffe.StoredLayer
---@return string
local function encode_layer(layer)
  local parts = { wire.field(LAYER.name, layer.name), wire.field(LAYER.type, layer.type or "") }
  for _, side in ipairs { "bottom", "top" } do
    for _, name in ipairs(layer[side] or {}) do
      parts[#parts + 1] = wire.field(LAYER[side], name)
    end
  end
  for _, tensor in ipairs(layer.blobs) do
    parts[#parts + 1] = wire.field(LAYER.blobs, blobs.encode(tensor))
  end
  return table.concat(parts)
end

---@param path string
---@param name string the net's
---@param layers dnn.caffe.StoredLayer[]
function blobs.write_model(path, name, layers)
  files.write(path, function(write)
    write(wire.field(NET.name, name))
    for _, layer in ipairs(layers) do
      write(wire.field(NET.layer, encode_layer(layer)))
    end
  end)
end

---@param path string
---@param layers dnn.caffe.StoredLayer[]
function blobs.write_hdf5_model(path, layers)
  hdf5.write(path, function(put)
    for _, layer in ipairs(layers) do
      for i, tensor in ipairs(layer.blobs) do
        put(("data/%s/%d"):format(layer.name, i - 1), tensor)
      end
    end
  end)
end

---@param path string a mean.binaryproto
---@return dnn.Tensor mean [C, H, W], on the CPU
function blobs.read_mean(path)
  local mean = blobs.decode(blobs.read_file(path), path)
  local shape = mean.shape
  if #shape < 3 or shapes.count(shape, 1, #shape - 3) ~= 1 then
    errors.raise("%s is not a mean image: its shape is %s", path, log.shape(shape))
  end
  return mean:reshape { table.unpack(shape, #shape - 2) }
end

return blobs
