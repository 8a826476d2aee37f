-- Work grows in step with the input. It is counted in Lua's instructions, which a busy machine
-- does not change.
local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local fixtures = require "tests.data.fixtures"
local gpu = require "tests.support.gpu"

local function work(action, ...)
  local count = 0
  debug.sethook(function() count = count + 1 end, "", 1000)
  action(...)
  debug.sethook()
  return count
end

local function repeated(format, count)
  local parts = {}
  for i = 1, count do
    parts[i] = format:gsub("LAST", i - 1):gsub("THIS", i)
  end
  return table.concat(parts)
end

describe("ten times the input takes about ten times the work", function()
  local box
  before_each(function() box = Sandbox.new() end)
  after_each(function() box:remove() end)

  local function check(name, count, make, read)
    gpu.on("cpu", function()
      local small = work(read, box:write(name, make(count)))
      local large = work(read, box:write(name, make(10 * count)))
      assert.is_true(large < 13 * small, ("%d against %d"):format(large, small))
    end)
  end

  it("for a net's layers", function()
    local layers = "layer { name: 'fcTHIS' type: 'InnerProduct' bottom: 'xLAST' top: 'xTHIS' "
      .. "inner_product_param { num_output: 2 } } layer { type: 'ReLU' bottom: 'xTHIS' top: 'xTHIS' }\n"
    local function net(count)
      return "input: 'x0' input_shape { dim: [1, 2] }" .. repeated(layers, count)
    end
    check("net.prototxt", 50, net, dnn.models.load)
  end)

  it("for a list's lines and classes", function()
    box:write("a.png", fixtures.plain_png(1, 1, 0))
    check(
      "list.txt",
      500,
      function(count) return repeated("a.png classTHIS\n", count) end,
      dnn.data.open
    )
  end)

  it("for a file's tensors", function()
    local entry = '"THIS":{"dtype":"U8","shape":[1],"data_offsets":[LAST,THIS]},'
    local function file(count)
      return ("<s8"):pack("{" .. repeated(entry, count):sub(1, -2) .. "}") .. ("x"):rep(count)
    end
    check("many.safetensors", 200, file, dnn.load)
  end)
end)
