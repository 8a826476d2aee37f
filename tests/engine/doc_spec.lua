-- Runs the examples in the reference pages. Each prints what its `-->` comment says.
local dnn = require "dnnlua"
local gpu = require "tests.support.gpu"

local on_cpu = gpu.declare(it)

local function output_of(code)
  local printed
  local function capture(...) printed = table.concat({ ... }, "  ") end
  assert(load(code, code, "t", setmetatable({ dnn = dnn, print = capture }, { __index = _G })))()
  return printed
end

describe("the examples are right in", function()
  for _, page in ipairs { "doc/tensors.md", "doc/layers.md" } do
    on_cpu(page, function()
      local file <close> = assert(io.open(page))
      local count = 0
      for code in file:read("a"):gmatch "```lua\n(.-)```" do
        assert.equal(code:match "%-%-> ([^\n]*)", output_of(code))
        count = count + 1
      end
      assert.is_true(count > 0)
    end)
  end
end)
