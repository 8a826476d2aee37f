-- Layers and heads against what Darknet computes from the same numbers. recorded.tsv holds a digest
-- of each of its results: the products with three waves.
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local loss = require "dnnlua.task.detect.loss"
local support = require "tests.darknet.support"

-- Three share a cell, two of them with one class.
local TRUTHS = {
  { 1, 0.3, 0.4, 0.5, 0.45 },
  { 3, 0.31, 0.42, 0.45, 0.5 },
  { 1, 0.28, 0.45, 0.55, 0.4 },
  { 2, 0.9, 0.1, 0.15, 0.2 },
}

local function wave(count, step) return (dnn.range(1, count) * step):cos():to "f32" end

local function digest(x)
  local products = {}
  for i = 1, 3 do
    products[i] = (x:flatten() * wave(x:numel(), 0.37 * i)):sum()
  end
  return dnn.stack(products)
end

local function numbers(text)
  local list = {}
  for word in text:gmatch "%S+" do
    list[#list + 1] = tonumber(word)
  end
  return list
end

-- A net whose .weights file is made of one wave, and its input.
local function prepare(sections)
  local net, first = support.net("[net] width=4 height=4 " .. sections), 0
  for _, layer in ipairs(net.definition.layers) do
    if layer.kind.tensors and not layer.shares then
      for _, tensor in ipairs(layer.kind.tensors(net[layer.index])) do
        local last = first + tensor:numel()
        local part = wave(last, 1.3):slice(1, first + 1, last):reshape(tensor.shape)
        tensor:copy_(layer.name == "convolutional" and part / 4 or part + 1.1)
        first = last
      end
    end
  end
  local channels = net.input_shape[1]
  return net, dnn.parameter(wave(channels * 16, 1.7):reshape(1, channels, 4, 4))
end

describe("Darknet's own results come from", function()
  local _, everywhere = gpu.declare(it)

  for line in io.lines "tests/darknet/recorded.tsv" do
    local sections, output, gradient = line:match "^([^#].*)\t(.*)\t(.*)$"
    if sections then
      everywhere(sections, function()
        local net, x = prepare(sections)
        local found
        if net.definition.heads[1] then
          local cost = loss.with_warm_up(net, function() return dnn.tensor(0) end)
          local total = cost(net(x), dnn.tensor { TRUTHS })
          total:backward()
          local box = net:detect(x:detach(), { threshold = 0.1 })[1][1]
          found = dnn.tensor { total:item(), box.score, box.class, box.x, box.y, box.w, box.h }
        else
          found = digest(net:eval()(x:detach()))
          local y = net:train()(x)
          local product = (y:flatten() * wave(y:numel(), 0.9)):sum()
          product:backward()
        end
        expect.close(numbers(output), found, 1e-4)
        if gradient ~= "-" then expect.close(numbers(gradient), digest(x.grad), 1e-4) end
      end)
    end
  end
end)
