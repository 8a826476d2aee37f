-- Absurd files: each is refused by name, in little memory and time. doc/limits.md has the figures.
local Sandbox = require "tests.runner.sandbox"
local core = require "dnnlua.core"
local fixtures = require "tests.data.fixtures"
local limited = require "tests.fuzz.limited"
local records = require "tests.data.records"
local samples = require "tests.fuzz.samples"
local verdict = require "tests.fuzz.verdict"
local wire = require "dnnlua.util.protobuf.wire"

local LONG = 1000000 -- a square of this is hours

local READERS = {
  png = "dnn.image.load(%q)",
  jpg = "dnn.image.load(%q)",
  npy = "dnn.load(%q)",
  safetensors = "dnn.load(%q)",
  prototxt = "dnn.models.load(%q)",
  caffemodel = "dnn.models.load('net.prototxt', %q)",
  solverstate = "require('dnnlua.interop.caffe.job.snapshot').read(%q)",
  cfg = "dnn.models.load(%q)",
  weights = "dnn.models.load('net.cfg', %q)",
  txt = "dnn.data.open(%q)",
  mdb = "dnn.data.open(%q)",
  idx = "dnn.data.open(%q)",
}

local function patch(bytes, at, text) return bytes:sub(1, at - 1) .. text .. bytes:sub(at + #text) end

local function png_of_size(width, height)
  local bytes = patch(fixtures.plain_png(1, 1, 0, 0, 0), 17, (">I4I4"):pack(width, height))
  return patch(bytes, 30, (">I4"):pack(fixtures.crc32(bytes:sub(13, 29))))
end

local function jpeg_of_size(width, height)
  local bytes = fixtures.jpeg { { { 1 }, { 200 } } }
  return patch(bytes, bytes:find "\xff\xc0" + 5, (">I2I2"):pack(height, width))
end

-- A progressive file that sends the same scan again and again.
local function jpeg_of_scans(count)
  local bytes = fixtures.jpeg({ { { 1 } } }):gsub("\xff\xc0", "\xff\xc2")
  local scan = fixtures.segment(0xda, "\1\1\0\0\0\0") .. ("\0"):rep(4)
  return bytes:sub(1, bytes:find "\xff\xda" - 1) .. scan:rep(count) .. "\xff\xd9"
end

local function npy(header) return "\x93NUMPY\2\0" .. ("<s4"):pack(header) end

local function overlapping_tensors()
  local entries = {}
  for i = 1, 2000 do
    entries[i] = ('"%d":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}'):format(i, LONG, LONG)
  end
  return ("<s8"):pack("{" .. table.concat(entries, ",") .. "}") .. ("x"):rep(LONG)
end

local function net(layer)
  return "input: 'x' input_shape { dim: [1, 3, 9, 9] }\nlayer { name: 'big' bottom: 'x' top: 'y' "
    .. layer
    .. " }"
end

local function model_of_blob(blob)
  return wire.field(100, wire.field(1, "conv") .. wire.field(7, blob .. wire.field(5, "four")))
end

local function blob_shape(...)
  local dims = {}
  for i, size in ipairs { ... } do
    dims[i] = wire.varint(size)
  end
  return wire.field(7, wire.field(1, table.concat(dims)))
end

-- A database of one record, with `text` written at that byte of both header pages.
local function database(at, text)
  return function(box)
    records.counting(box.folder .. "/db", 1)
    local bytes = box:read "db/data.mdb"
    return patch(patch(bytes, at, text), ("=I4"):unpack(bytes, 41) + at, text)
  end
end

local function database_of(datum)
  return function(box)
    records.lmdb(box.folder .. "/db", { datum })
    return box:read "db/data.mdb"
  end
end

local function cfg(from, to) return (samples.CFG:gsub(from, to, 1)) end

local function sparse(bytes) return { "truncate", "-s", bytes } end
local ENDLESS = { "ln", "-s", "/dev/zero" }

-- Each is an extension, what the file is, its contents, and a part of the refusal. The contents are
-- bytes, a function that makes them, or a command that makes the file.
-- stylua: ignore
local CASES = {
  { "png", "too many pixels", png_of_size(20000, 20000), "limit of 268 million pixels" },
  { "png", "pixels that it cannot hold", png_of_size(16000, 16000), "cut off" },
  { "jpg", "too many pixels", jpeg_of_size(60000, 60000), "limit of 268 million pixels" },
  { "jpg", "pixels that it cannot hold", jpeg_of_size(16000, 16000), "cut off" },
  { "jpg", "endless scans", jpeg_of_scans(600), "over 500 scans" },
  { "jpg", "gigabytes", sparse "5G", "limit of 1 GiB" },
  { "jpg", "no end", ENDLESS, "not a regular file" },
  { "npy", "a terabyte's shape", npy "{'descr':'<f4','fortran_order':False,'shape':(262144,1048576)}", "cut off" },
  { "npy", "a shape that overflows", npy "{'descr':'<f4','fortran_order':False,'shape':(4294967296,4294967296)}", "impossible" },
  { "npy", "a header of quotes", npy(("'descr':'"):rep(LONG // 9)), "header" },
  { "npy", "pickled objects", npy "{'descr':'|O','fortran_order':False,'shape':(1,)}", "not real numbers" },
  { "safetensors", "a header that is not there", ("<I8"):pack(99000000), "cut off" },
  { "safetensors", "deep nesting", ("<s8"):pack(('{"a":'):rep(LONG)), "header is damaged" },
  { "safetensors", "the same bytes for every tensor", overlapping_tensors, "overlap" },
  { "idx", "a terabyte's shape", fixtures.idx({ 1 << 20, 1 << 10, 1 << 10 }, "x"), "cut off" },
  { "idx", "255 dimensions", "\0\0\8\255" .. ("\0\0\0\1"):rep(255) .. "x", "at most 8" },
  { "prototxt", "deep nesting", ("a {"):rep(LONG), "nested over 64 deep" },
  { "prototxt", "a long name", ("a"):rep(LONG) .. ": 1", "has no field" },
  { "prototxt", "a long value", "input_dim: " .. ("1"):rep(LONG), "whole number" },
  { "prototxt", "a long type", net("type: '" .. ("a"):rep(LONG) .. "'"), "type" },
  { "prototxt", "a zero byte in a string", 'name: "notes.txt\\000"', "zero byte" },
  { "prototxt", "gigabytes", sparse "5G", "limit of 64 MiB" },
  { "prototxt", "no end", ENDLESS, "device" },
  { "prototxt", "a huge layer", net "type: 'InnerProduct' inner_product_param { num_output: 2000000000 }", '"big"' },
  { "prototxt", "a huge window", net "type: 'Pooling' pooling_param { kernel_size: 2000000000 pad: 1999999999 }", '"big"' },
  { "prototxt", "a huge LRN", net "type: 'LRN' lrn_param { local_size: 2147483647 }", "limit of 2^16" },
  { "prototxt", "a count that wraps", net "type: 'Tile' tile_param { tiles: 4294967299 }", "too large" },
  { "prototxt", "a huge top", net "type: 'Tile' tile_param { tiles: 2000000000 }", "limit of 2^36" },
  { "caffemodel", "a shape that overflows", model_of_blob(blob_shape((1 << 62) + 1, 1 + (3 << 62))), "damaged" },
  { "caffemodel", "negative sizes", model_of_blob(blob_shape(-1, -1)), "damaged" },
  { "caffemodel", "a million dimensions", model_of_blob(wire.field(7, wire.field(1, ("\1"):rep(LONG)))), "dimensions" },
  { "caffemodel", "a field longer than itself", "\x0a\xff\xff\xff\xff\x7f", "cut off" },
  { "caffemodel", "only zeros", sparse "100M", "damaged" },
  { "caffemodel", "gigabytes", sparse "5G", "limit of 2.0 GiB" },
  { "solverstate", "a field longer than itself", "\8\1\x1a\xff\xff\xff\xff\x7f", "cut off" },
  { "solverstate", "gigabytes", sparse "5G", "limit of 2.0 GiB" },
  { "cfg", "a huge layer", cfg("filters=4", "filters=2000000000"), "limit of 2^36" },
  { "cfg", "a count that wraps", cfg("filters=4", "filters=4294967300"), "filters" },
  { "cfg", "a huge input", cfg("width=%d+", "width=40000"), "limit of 32768" },
  { "cfg", "a zero in UTF-16", "\xff\xfe#\0\0\0", "not a text file" },
  { "cfg", "a long line", ("["):rep(LONG), "absurd.cfg:1" },
  { "cfg", "gigabytes", sparse "5G", "over the limit" },
  { "weights", "only a header", ("<i4i4i4i8"):pack(0, 2, 5, 0), "absurd" },
  { "weights", "gigabytes", sparse "5G", "absurd" },
  { "txt", "one long word", ("a"):rep(LONG), "line 1" },
  { "txt", "one long line of words", ("a "):rep(LONG), "line 1" },
  { "txt", "long lines of words", (("b "):rep(8000) .. "\n"):rep(100), "lists no images" },
  { "txt", "long lines of quotes", ((' "'):rep(30000) .. "\n"):rep(3), "lists no images" },
  { "txt", "only carriage returns", ("\r"):rep(LONG // 10), "lists no images" },
  { "txt", "a label of billions", "a.png 4000000000", "not a class" },
  { "mdb", "a Datum of a terabyte's shape", database_of(records.datum({ 1024, 32768, 32768 }, "x", 0)), "k0001" },
  { "mdb", "a Datum of too many pixels", database_of(records.encoded(png_of_size(20000, 20000), 0)), "limit of 268 million" },
  { "mdb", "pages of no size", database(41, ("=I4"):pack(0)), "damaged" },
  { "mdb", "billions of records", database(121, ("=I8"):pack(1 << 33)), "damaged" },
  { "mdb", "a root far outside", database(129, ("=I8"):pack(1 << 33)), "damaged" },
  { "mdb", "a terabyte of pages", database(137, ("=I8"):pack(1 << 28)), "cut off" },
}

describe("a file is refused", function()
  local box
  before_each(function()
    box = Sandbox.new()
    box:write("net.prototxt", samples.OLD_DEPLOY)
    box:write("net.cfg", samples.CFG)
    box:write("labels.idx1", fixtures.idx({ 1 }, "\0"))
    box:write("a.png", fixtures.plain_png(1, 1, 0))
  end)
  after_each(function() box:remove() end)

  local function refusal(extension, contents)
    local name = extension == "idx" and "images.idx3" or "absurd." .. extension
    if type(contents) == "table" then
      box:run { contents[1], contents[2], contents[3], name }
    else
      box:write(name, type(contents) == "function" and contents(box) or contents)
    end
    local result = limited(box, 5, "-e", READERS[extension]:format(name))
    assert.equal(1, result.status, result.err:sub(1, 300))
    assert.is_nil(verdict(result.err:gsub("^dnnlua: Loading weights from.-\n", ""), name))
    return result.err
  end

  for _, case in ipairs(CASES) do
    it(
      ("as .%s with %s"):format(case[1], case[2]),
      function() assert.matches(case[4], refusal(case[1], case[3]), 1, true) end
    )
  end

  for _, extension in ipairs(require("dnnlua.util.options").sorted_keys(READERS)) do
    it(("as an empty .%s, or as a web page of that name"):format(extension), function()
      local causes = { cfg = "must begin with", prototxt = "has no" }
      assert.matches(causes[extension] or "is empty", refusal(extension, ""))
      refusal(extension, "<!DOCTYPE html>\n<title>404 Not Found</title>\n")
    end)
  end
end)

describe("a tensor is refused", function()
  it("if Linux would promise its memory, but does not have it", function()
    local file <close> = assert(io.open "/proc/meminfo")
    local bytes = (file:read("a"):match "MemTotal:%s*(%d+)" - 1024) << 10
    local cpu = core.open_device "cpu"
    assert.error_matches(function() core.empty(cpu, "u8", { bytes }) end, "cpu is out of memory")
  end)
end)
