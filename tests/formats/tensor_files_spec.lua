local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local gpu = require "tests.support.gpu"
local shell = require "tests.runner.shell"

local function described(tensor) return { tensor.dtype, tensor.shape, tensor:totable() } end

local fails = require("tests.support.expect").fails

describe("tensor files", function()
  local box

  before_each(function()
    dnn.use "cpu"
    box = Sandbox.new()
  end)
  after_each(function() box:remove() end)

  local function at(name) return box.folder .. "/" .. name end

  local function refuses_every_cut(name)
    local whole = box:read(name)
    for length = 0, #whole - 1 do
      local path = box:write(name, whole:sub(1, length))
      fails(length < 8 and path or "the file is cut off", dnn.load, path)
    end
  end

  describe(".npy", function()
    local function npy(code, shape, bytes, order, version)
      local header = "{'descr': %s, 'fortran_order': %s, 'shape': (%s), }\n"
      header = header:format(code, order or "False", shape)
      local format = (version or 1) == 1 and "<BBs2" or "<BBs4"
      return box:write("x.npy", "\x93NUMPY" .. format:pack(version or 1, 0, header) .. bytes)
    end

    it("is written as NumPy writes it, in row-major order", function()
      dnn.save(at "x.npy", dnn.range(1, 4, 1, { dtype = "u8" }):reshape(1, 2, 1, 2))
      local header = "{'descr': '|u1', 'fortran_order': False, 'shape': (1, 2, 1, 2), }"
      local padded = header .. (" "):rep(117 - #header) .. "\n"
      assert.equal("\x93NUMPY\1\0\118\0" .. padded .. "\1\2\3\4", box:read "x.npy")
    end)

    it("keeps each dtype and rank", function()
      for _, dtype in ipairs { "f64", "f32", "f16", "i32", "u8" } do
        local block = (dnn.rand(2, 3, 4, 5) * 200):to(dtype)
        for _, tensor in ipairs { block, block[{ 1, {}, 2, 3 }], block:max() } do
          dnn.save(at "x.NPY", tensor)
          assert.same(described(tensor), described(dnn.load(at "x.NPY")))
        end
      end
    end)

    it("reads each version, byte order and Fortran order", function()
      for version = 1, 3 do
        local path = npy("'>f4'", "2L, 3L", (">ffffff"):pack(1, 2, 3, 4, 5, 6), "True", version)
        assert.same({ { 1, 3, 5 }, { 2, 4, 6 } }, dnn.load(path):totable())
      end
    end)

    it("converts integers that fit", function()
      assert.same({ "u8", { 2 }, { 1, 0 } }, described(dnn.load(npy("'|b1'", "2,", "\1\0"))))
      for _, case in ipairs {
        { "'|i1'", "i1", -128 },
        { "'>i2'", ">i2", -300 },
        { "'<u2'", "<I2", 65535 },
        { "'<u4'", "<I4", 0x7fffffff },
        { "'<i8'", "<i8", -0x80000000 },
      } do
        local code, format, number = table.unpack(case)
        assert.same({ "i32", {}, number }, described(dnn.load(npy(code, "", format:pack(number)))))
      end
      fails("i64 element 2 does not fit", dnn.load, npy("'<i8'", "2,", ("<i8i8"):pack(1, 1 << 31)))
      fails("u64 element 1 does not fit", dnn.load, npy("'<u8'", "", ("\xff"):rep(8)))
    end)

    it("refuses what it cannot hold", function()
      fails('no type for bf16; convert with :to "f32"', dnn.save, at "x.npy", dnn.ones(1):to "bf16")
      fails("no type for bf16; save it as float32", dnn.load, npy("'<V2'", "", "\0\0"))
      fails('its elements are "|O"', dnn.load, npy("'|O'", "1,", ""))
      fails("its elements are records", dnn.load, npy("[('a', '<f4')]", "1,", ""))
      fails("a tensor cannot be empty", dnn.load, npy("'<f4'", "0, 3", ""))
      fails("it has 9 dimensions", dnn.load, npy("'|u1'", ("1, "):rep(9), "\0"))
    end)

    it("refuses damage", function()
      fails("is not a .npy file", dnn.load, box:write("x.npy", "<html></html>"))
      fails("version 4", dnn.load, npy("'<f4'", "", "", "False", 4))
      fails("its header is damaged", dnn.load, npy("'<f4'", "-1,", ""))
      fails("is impossible", dnn.load, npy("'<f4'", "99999999999999999999,", ""))
      fails("cut off", dnn.load, npy("'<f4'", "1000000, 1000000", ""))
      dnn.save(at "x.npy", dnn.ones(3))
      refuses_every_cut "x.npy"
    end)
  end)

  describe(".safetensors", function()
    local function file(header, bytes)
      return box:write("x.safetensors", ("<s8"):pack(header) .. (bytes or ""))
    end

    local function single(dtype, shape, offsets, bytes)
      local header = '{"w":{"dtype":"%s","shape":[%s],"data_offsets":[%s]}}'
      return file(header:format(dtype, shape, offsets), bytes)
    end

    it("is written in one order, with every tensor aligned", function()
      local byte = dnn.tensor(7, { dtype = "u8" })
      dnn.save(at "x.safetensors", { b = byte, a = byte, c = dnn.ones(1) }, {
        metadata = { z = "1", y = "2" },
      })
      local header = '{"__metadata__":{"y":"2","z":"1"},'
        .. '"c":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},'
        .. '"a":{"dtype":"U8","shape":[],"data_offsets":[4,5]},'
        .. '"b":{"dtype":"U8","shape":[],"data_offsets":[5,6]}}'
      header = header .. (" "):rep(-#header % 8)
      assert.equal(("<s8fBB"):pack(header, 1, 7, 7), box:read "x.safetensors")
    end)

    it("keeps dtypes, names and metadata", function()
      local saved, metadata = {}, { ["é\n"] = '{"a": "\\"}' }
      for _, dtype in ipairs { "f64", "f32", "f16", "bf16", "i32", "u8" } do
        saved['layer."é".' .. dtype] = (dnn.rand(2, 3, 4, 5) * 200):to(dtype)
      end
      dnn.save(at "x.safetensors", saved, { metadata = metadata })
      local loaded, found = dnn.load(at "x.safetensors")
      assert.same(metadata, found)
      for name, tensor in pairs(saved) do
        assert.same(described(tensor), described(loaded[name]))
      end
      dnn.save(at "x.safetensors", {})
      assert.same({ {}, {} }, { dnn.load(at "x.safetensors") })
    end)

    it("converts I64 that fits", function()
      local counter = dnn.load(single("I64", "", "0,8", ("<i8"):pack(374981))).w
      assert.same({ "i32", {}, 374981 }, described(counter))
      local large = single("I64", "", "0,8", ("<i8"):pack(1 << 40))
      fails('tensor "w": i64 element 1 does not fit', dnn.load, large)
    end)

    it("refuses damage", function()
      fails("is not a .safetensors file", dnn.load, box:write("x.safetensors", "<html></html>"))
      for _, header in ipairs { "[1]", '{"w":', '{"w":3}', '{"w":{"shape":[1]}}' } do
        fails("damaged", dnn.load, file(header))
      end
      fails("metadata is damaged", dnn.load, file '{"__metadata__":3}')
      fails('dtype "F8_E4M3" is not supported', dnn.load, single("F8_E4M3", "1", "0,1", "\0"))
      fails("do not span the 8 bytes", dnn.load, single("F32", "2", "0,4", "\0\0\0\0"))
      fails("is impossible", dnn.load, single("U8", "-1", "0,1", "\0"))
      fails("damaged", dnn.load, single("U8", "1", "-1,0", "\0"))
      fails("cut off", dnn.load, single("U8", "1", "9000000000,9000000001", "\0"))
      dnn.save(at "x.safetensors", { w = dnn.ones(3) })
      refuses_every_cut "x.safetensors"
    end)

    it("says what cannot be saved", function()
      local path, one = at "x.safetensors", dnn.ones(1)
      fails("must be a table, not a tensor", dnn.save, path, one)
      fails("a tensor's name must be a string, not 1", dnn.save, path, { one })
      fails("is not UTF-8", dnn.save, path, { ["\xff"] = one })
      fails("is reserved", dnn.save, path, { __metadata__ = one })
      fails('"w" must be a tensor, not 3', dnn.save, path, { w = 3 })
      fails('metadata "step" must be a string', dnn.save, path, {}, { metadata = { step = 3 } })
    end)
  end)

  it("name the path that cannot be used", function()
    fails("x.dat must end in .npy or .safetensors", dnn.load, at "x.dat")
    fails("x.npy: No such file", dnn.load, at "x.npy")
    fails("cannot write " .. at "no/x.npy: No such file", dnn.save, at "no/x.npy", dnn.ones(1))
    files.make_folder(at "d.npy")
    fails("d.npy is a folder", dnn.load, at "d.npy")
    fails("d.npy: it is a directory", dnn.save, at "d.npy", dnn.ones(1))
  end)

  it("leave the old file alone when a write fails", function()
    box:write("x.npy", "old")
    local limited = [[trap '' XFSZ; ulimit -f 1; exec "$0" --cpu -e "$1"]]
    for _, count in ipairs { 500, 50000 } do -- one fails in the flush, and one in the write
      local code = ("dnn.save('x.npy', dnn.ones(%d))"):format(count)
      local result = box:run { "sh", "-c", limited, shell.dnnlua, code }
      assert.matches("cannot write x.npy: File too large", result.err)
      assert.same({ "old", { "x.npy" } }, { box:read "x.npy", files.list(box.folder) })
    end
  end)

  it("are never written from a GPU's packed bits", function()
    local core, bytes = require "dnnlua.core", dnn.zeros(8, { dtype = "u8", device = "cpu" })
    local bits =
      core.view { buffer = bytes, dtype = "bit", shape = { 64 }, strides = { 1 }, offset = 0 }
    local file = { path = at "x", draft = at "y", header = (" "):rep(8), seal_at = 0 }
    file.tensors = { bits }
    fails("only a GPU reads and writes bits", core.write_later, { file })
  end)

  it(
    "load onto the default device, where f64 becomes f32 #gpu",
    gpu.test(function(device)
      local wide, images = dnn.ones(2, { dtype = "f64", device = "cpu" }), dnn.rand(2, 3, 4, 5)
      dnn.save(at "x.safetensors", { wide = wide, images = images })
      local loaded = dnn.load(at "x.safetensors")
      assert.same({ device, "f32" }, { loaded.images.device, loaded.wide.dtype })
      assert.same(described(images), described(loaded.images))
      assert.equal("f64", dnn.load(at "x.safetensors", { device = "cpu" }).wide.dtype)
    end)
  )
end)
