-- Exports nets into a folder for exported.py, each with an input and dnnlua's outputs.
local folder, root = arg[1], arg[0]:gsub("tests/peers/[^/]*$", "")
package.path = root .. "?.lua;" .. package.path

local cases = require "tests.formats.export_cases"
local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local nets = require "tests.formats.nets"

local function export(name, net, shape, has_caffe, opsets)
  local stem = ("%s/%s/"):format(folder, (name:gsub("%W", "_")))
  local x, settings =
    dnn.randn(2, table.unpack(shape)), { input_shapes = { shape }, batch_size = 2 }
  if has_caffe then dnn.models.export(net, stem .. "net.caffemodel", settings) end
  for _, opset in ipairs(opsets or { 11 }) do
    settings.opset = opset
    dnn.models.export(net, stem .. opset .. ".onnx", settings)
  end
  dnn.save(stem .. "input.npy", x)
  for i, y in ipairs { dnn.no_grad(net:eval(), x) } do
    dnn.save(("%soutput%d.npy"):format(stem, i), y)
  end
end

-- With true statistics in its batch norms, the input still shows in a deep net's output.
local function calibrated(net, shape)
  for _, gamma in ipairs(net:parameters "*.gamma") do
    gamma:fill_(0.5)
  end
  local norms = 0
  for _, layer in ipairs(nets.scrambled(net):modules()) do
    if layer.kind == "BatchNorm" and layer.options then
      layer.options.momentum, norms = 1, norms + 1
    end
  end
  -- Residual branches as strong as their shortcuts would blow up rounding, unlike trained ones.
  for _, weight in ipairs(net:parameters "layer*.bn3.weight") do
    weight:mul_(0.25)
  end
  if norms > 0 then dnn.no_grad(net:train(), dnn.randn(16, table.unpack(shape))) end
  return net
end

for _, case in ipairs(cases) do
  local net = case.build()
  export(case.name, net, net.input_shape, not case.not_caffe, { 11, 13, 17 })
end

-- One of each family, and the side of its images.
for _, entry in ipairs {
  { "cifar10_convnet", 32 },
  { "convnext_tiny", 64, lacks_caffe = true },
  { "densenet121", 64 },
  { "efficientnet_b0", 64 },
  { "mobilenetv2_100", 64 },
  { "mobilenetv3_small_100", 64 },
  { "resnet18", 64 },
  { "resnext50_32x4d", 64 },
  { "seresnext50_32x4d", 64 },
  { "vgg16", 224 },
} do
  local name, shape = entry[1], { 3, entry[2], entry[2] }
  export(
    name,
    calibrated(dnn.models.load(name, { classes = 10 }), shape),
    shape,
    not entry.lacks_caffe
  )
  collectgarbage()
end

-- Published nets, where they are at hand.
local shared = root .. "../shared/"
for _, entry in ipairs {
  { "darknet/cfg/yolov3-tiny.cfg", shape = { 3, 96, 128 } },
  { "darknet/cfg/yolov4-tiny.cfg", shape = { 3, 96, 128 } },
  { "caffe/zoo/mtcnn/det2.prototxt", "caffe/zoo/mtcnn/det2.caffemodel" },
} do
  if files.kind(shared .. entry[1]) then
    local net = dnn.models.load(shared .. entry[1], entry[2] and shared .. entry[2])
    local shape = entry.shape or net.input_shape
    export(entry[1]:match "([^/]*)%.", entry[2] and net or calibrated(net, shape), shape, true)
  else
    print("skipped " .. entry[1] .. ", which is not in ../shared")
  end
end
