-- Runs each example for a few steps on generated data.
local Sandbox = require "tests.runner.sandbox"
local fixtures = require "tests.data.fixtures"
local lfs = require "lfs"
local shell = require "tests.runner.shell"

local EXAMPLES = lfs.currentdir() .. "/examples/"

describe("the example", function()
  local box

  before_each(function() box = Sandbox.new() end)
  after_each(function() box:remove() end)

  local function run(...)
    local outcome = box:run { shell.dnnlua, "--cpu", ... }
    assert.equal(0, outcome.status, outcome.err)
    return outcome
  end

  it("train.lua runs", function()
    local stand_in = [[
      function dnn.data.fashion_mnist()
        local function set(count)
          local images = (dnn.rand(count, 1, 28, 28) * 255):to "u8"
          return dnn.data.tensors(images, dnn.ones(count), { classes = 10 })
        end
        return set(128), set(5)
      end]]
    local outcome = run("-e", stand_in, EXAMPLES .. "train.lua")
    assert.matches("3 steps of 128 images", outcome.err)
    assert.matches("^accuracy [%d.]+ on 5 test images\n$", outcome.out)
  end)

  local function write_images(train_count)
    for _, part in ipairs { { "train", train_count }, { "test", 3 } } do
      for _, class in ipairs { "bird", "cat" } do
        for i = 1, part[2] do
          local name = ("data/%s/%s/%d.png"):format(part[1], class, i)
          box:write(name, fixtures.plain_png(32, 32, i, 2 * i, 9 + i))
        end
      end
    end
  end

  it("cifar10.lua runs", function()
    write_images(50)
    local outcome = run(EXAMPLES .. "cifar10.lua", "data", "--steps", "2")
    assert.matches("2 steps of 100 images", outcome.err)
    assert.matches("^accuracy [%d.]+ on 6 test images\n$", outcome.out)
  end)

  it("cifar10_fast.lua runs", function()
    write_images(2)
    local outcome = run(EXAMPLES .. "cifar10_fast.lua", "data", "--epochs", "1", "--batch", "2")
    assert.matches("2 steps of 2 images", outcome.err)
    assert.matches("^accuracy [%d.]+ on 6 test images, [%d.]+ s after the process", outcome.out)
  end)

  it("folder holds nothing that is not run here", function()
    local names = box:run({ "env", "LC_ALL=C", "ls", EXAMPLES }).out
    assert.equal("cifar10.lua\ncifar10_fast.lua\ntrain.lua\n", names)
  end)
end)
