-- The calls that `--gpu 0,1` makes, against mocks of NVIDIA's driver and of NCCL.
local Sandbox = require "tests.runner.sandbox"
local core = require "dnnlua.core"
local lfs = require "lfs"
local mpi = require "tests.support.mpi"
local shell = require "tests.runner.shell"

local SCRIPT = [[
  local a, b = dnn.parameter(dnn.ones(3)), dnn.parameter(dnn.ones(5))
  local optimizer = dnn.optim.SGD({ a, b }, { lr = 1, exchange_dtype = "bf16" })
  local step = dnn.compile(function()
    optimizer:backward((a * a):sum() * (b * b):sum())
    optimizer:step()
  end)
  print(dnn.device())
  for _ = 1, 3 do step() end]]

-- A sum shows its length, NCCL's number for bf16, and its stream.
local CALLS = "cuda:%d hello %d/2 registers=0 synchronize ( sum:3:9@1 sum:5:9@1 ) "
  .. "capture wait@2 ( sum:3:9@2 sum:5:9@2 ) wait@1 end replay replay synchronize "

describe("several GPUs", function()
  it("each get a rank, which captures its sums on a second stream", function()
    local box = Sandbox.new()
    finally(function() box:remove() end)
    if not mpi.is_there(box) then return pending "no Open MPI" end
    if not core.cuda_versions() then return pending "no CUDA Toolkit" end
    local source = lfs.currentdir() .. "/tests/ranks/cards.c"
    local name = "-Wl,-soname,libnccl.so.2" -- so that a real NCCL is not even looked for
    local built = box:run { "cc", "-shared", "-fPIC", name, "-o", "libcuda.so.1", source }
    if built.status == 127 then return pending "no C compiler" end
    assert.equal(0, built.status, built.err)
    -- stylua: ignore
    local result = box:run {
      "env", "LD_LIBRARY_PATH=" .. box.folder, "MOCK_CARDS=090090090", "MOCK_FREE=8000000000",
      "ASAN_OPTIONS=detect_leaks=0", "DNNLUA_CACHE=cache",
      "timeout", 300, shell.dnnlua, "--gpu", "2,0", "-e", SCRIPT,
    }
    assert.equal(0, result.status, result.err)
    for rank, card in pairs { [0] = 2, [1] = 0 } do
      assert.equal(CALLS:format(card, rank), (box:read(tostring(rank)):gsub("\n", " ")))
    end
  end)
end)
