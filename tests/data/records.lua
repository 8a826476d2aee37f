-- Makes databases and pictures for the specs of the loader, and reads sets back.
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local lfs = require "lfs"
local wire = require "dnnlua.util.protobuf.wire"

local records = {}

local function varint(number)
  if number >> 7 == 0 then return string.char(number) end
  return string.char(number & 0x7f | 0x80) .. varint(number >> 7)
end

local function number_field(id, number) return varint(id << 3) .. varint(number) end
function records.bytes_field(id, bytes) return varint(id << 3 | 2) .. varint(#bytes) .. bytes end

-- `contents` is the planes as bytes, or a list of floats.
function records.datum(shape, contents, label)
  local parts = { number_field(1, shape[1]), number_field(2, shape[2]), number_field(3, shape[3]) }
  if type(contents) == "string" then parts[4] = records.bytes_field(4, contents) end
  parts[#parts + 1] = number_field(5, label)
  for _, float in ipairs(type(contents) == "table" and contents or {}) do
    parts[#parts + 1] = ("<Bf"):pack(6 << 3 | 5, float)
  end
  return table.concat(parts)
end

function records.encoded(file, label)
  return records.bytes_field(4, file) .. number_field(5, label) .. number_field(7, 1)
end

-- The keys are k0001, k0002 and so on.
function records.lmdb(folder, datums)
  assert(lfs.mkdir(folder))
  local writer <close> = assert(core.create_lmdb(folder))
  local parts = {}
  for i, datum in ipairs(datums) do
    parts[2 * i - 1], parts[2 * i] = ("k%04d"):format(i), datum
  end
  assert(writer:append(parts))
  return folder
end

-- Record i is one grey pixel of level i % 256.
function records.counting(folder, count, label_of)
  local datums = {}
  for i = 1, count do
    datums[i] = records.datum({ 1, 1, 1 }, string.char(i % 256), label_of and label_of(i) or i - 1)
  end
  return records.lmdb(folder, datums)
end

-- Smooth waves, different in each channel and for each `phase`: u8 [3, height, width].
function records.picture(height, width, phase)
  local function ramp(size) return dnn.range(1, size, 1, { device = "cpu" }) end
  local c, y, x = ramp(3):reshape(3, 1, 1), ramp(height):reshape(height, 1), ramp(width)
  return (128 + 60 * (x * c / 23 + (phase or 0)):sin() + 60 * (y / 17 + c):cos()):to "u8"
end

-- A pass's inputs and labels, each as one tensor on the CPU.
function records.drain(set, settings)
  local inputs, labels = {}, {}
  for x, y in set:batches(settings or { size = #set }) do
    inputs[#inputs + 1], labels[#labels + 1] = x:to "cpu", y:to "cpu"
  end
  return dnn.cat(inputs, 1), dnn.cat(labels, 1)
end

function records.difference(a, b) return (a:to "f32" - b:to "f32"):abs():max():item() end

-- SSD's AnnotatedDatum, with one box.
function records.annotated(datum, label, corners)
  local field, box = wire.field, {}
  for i, corner in ipairs(corners) do
    box[i] = ("<Bf"):pack(i << 3 | 5, corner)
  end
  return field(1, datum) .. field(3, field(1, label) .. field(2, field(2, table.concat(box))))
end

return records
