-- Each layer against numbers worked out from Caffe's definitions.
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local support = require "tests.caffe.support"

-- A net of one layer "l", with a bottom for each tensor.
local function one_layer(kind, fields, bottoms)
  local inputs, names = {}, ""
  for i, bottom in ipairs(bottoms) do
    inputs[i], names = { "b" .. i, bottom.shape }, names .. (" bottom: 'b%d'"):format(i)
  end
  local layer = ("layer { name: 'l' type: '%s' %s top: 't' %s }"):format(kind, names, fields)
  return support.net(support.inputs(table.unpack(inputs)) .. layer)
end

local function run(kind, fields, ...)
  local bottoms = {}
  for i, bottom in ipairs { ... } do
    bottoms[i] = dnn.is_tensor(bottom) and bottom or dnn.tensor(bottom)
  end
  return dnn.compile(one_layer(kind, fields, bottoms), { precision = "fp32" })(
    table.unpack(bottoms)
  )
end

local function gradient(kind, fields, x, ...)
  local parameter, others = dnn.parameter(dnn.tensor(x)), { ... }
  for i, other in ipairs(others) do
    others[i] = dnn.tensor(other)
  end
  one_layer(kind, fields, { parameter, table.unpack(others) })(parameter, table.unpack(others)):backward()
  return parameter.grad
end

local LN2, ROWS = math.log(2), { { 1, 5, 5 }, { 4, -2, 0 } }
local SQUARE = { { { { 1, 2, 3 }, { 4, 5, 6 }, { 7, 8, 9 } } } }
local ONES = { { { { 1, 1, 1, 1 }, { 1, 1, 1, 1 }, { 1, 1, 1, 1 }, { 1, 1, 1, 1 } } } }

-- The type, its fields, its bottoms, and its top.
-- stylua: ignore
local CASES = {
  { "Power", "power_param { power: 2 scale: 2 shift: 1 }", { { 1, -2 } }, { 9, 9 } },
  { "Exp", "exp_param { base: 2 shift: 1 }", { { 2 } }, { 8 } },
  { "Log", "log_param { base: 2 scale: 4 }", { { 2 } }, { 3 } },
  { "Reverse", "reverse_param { axis: 1 }", { ROWS }, { { 5, 5, 1 }, { 0, -2, 4 } } },
  { "Threshold", "threshold_param { threshold: 1 }", { { 1, 2 } }, { 0, 1 } },
  { "Clip", "clip_param { min: 0 max: 6 }", { { -1, 2, 7 } }, { 0, 2, 6 } },
  { "ELU", "elu_param { alpha: 2 lambda: 3 }", { { 1, -LN2 } }, { 3, -3 } },
  { "PReLU", "prelu_param { channel_shared: true }", { ROWS }, { { 1, 5, 5 }, { 4, -0.5, 0 } } },
  { "Eltwise", "eltwise_param { coeff: [1, -2] }", { { 5 }, { 2 } }, { 1 } },
  { "Eltwise", "eltwise_param { operation: MAX }", { { 1, 5 }, { 2, 2 }, { 3, 0 } }, { 3, 5 } },
  { "Scale", "scale_param { axis: 0 }", { ROWS, { 2, -1 } }, { { 2, 10, 10 }, { -4, 2, 0 } } },
  { "Scale", "", { { 1, 5 }, 2 }, { 2, 10 } }, -- a number needs no axis 1
  { "Bias", "", { { 1, 5 }, 2 }, { 3, 7 } },
  { "Bias", "bias_param { filler { value: 1 } }", { ROWS }, { { 2, 6, 6 }, { 5, -1, 1 } } },
  { "Axpy", "", { { { 2 } }, { { { { 1, 2 } } } }, { { { { 5, 5 } } } } }, { { { { 7, 9 } } } } },
  { "Crop", "crop_param { offset: [1, 0] }", { SQUARE, { { { { 0, 0 } } } } }, { { { { 4, 5 } } } } },
  { "Tile", "tile_param { tiles: 2 }", { { { 1, 2 }, { 3, 4 } } }, { { 1, 2, 1, 2 }, { 3, 4, 3, 4 } } },
  { "Reshape", "reshape_param { shape { dim: [0, 1, -1] } }", { ROWS }, { { ROWS[1] }, { ROWS[2] } } },
  { "Permute", "permute_param { order: 1 }", { ROWS }, { { 1, 4 }, { 5, -2 }, { 5, 0 } } },
  { "ShuffleChannel", "shuffle_channel_param { group: 2 }", { { { 1, 2, 3, 4, 5, 6 } } },
    { { 1, 4, 2, 5, 3, 6 } } },
  { "Reduction", "reduction_param { operation: ASUM axis: 1 coeff: 2 }", { ROWS }, { 22, 12 } },
  { "Reduction", "reduction_param { operation: SUMSQ }", { ROWS }, 71 },
  { "ArgMax", "argmax_param { axis: 1 top_k: 2 }", { ROWS }, { { 2, 1 }, { 0, 2 } } },
  { "ArgMax", "argmax_param { out_max_val: true }", { ROWS }, { { { 2 }, { 5 } }, { { 0 }, { 4 } } } },
  { "MVN", "", { { { { { 1, 5 } }, { { 7, 7 } } } } }, { { { { -1, 1 } }, { { 0, 0 } } } } },
  { "MVN", "mvn_param { across_channels: true normalize_variance: false }",
    { { { { { 1, 5 } }, { { 7, 7 } } } } }, { { { { -4, 0 } }, { { 2, 2 } } } } },
  { "Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", { ONES },
    { { { { 4 / 9, 2 / 3, 1 / 3 }, { 2 / 3, 1, 1 / 2 }, { 1 / 3, 1 / 2, 1 / 4 } } } } },
  { "LRN", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 beta: 1 k: 7 }",
    { { { { { 3 } } } } }, { { { { 1.5 } } } } },
  { "ConvolutionDepthwise", "convolution_param { num_output: 2 kernel_size: 1 weight_filler { value: 2 } }",
    { { { { { 1 } }, { { 3 } } } } }, { { { { 2 } }, { { 6 } } } } },
  { "Deconvolution", "convolution_param { num_output: 1 kernel_size: 3 weight_filler { type: 'bilinear' } }",
    { { { { { 4 } } } } }, { { { { 1, 2, 1 }, { 2, 4, 2 }, { 1, 2, 1 } } } } },
  { "InnerProduct", "inner_product_param { num_output: 1 transpose: true weight_filler { value: 1 } }",
    { ROWS }, { { 11 }, { 2 } } },
  { "Embed", "embed_param { num_output: 1 input_dim: 3 weight_filler { value: 2 } }", { { 0, 2 } },
    { { 2 }, { 2 } } },
  { "SoftmaxWithLoss", "loss_param { ignore_label: 9 }", { { { 0, 0 }, { 3, 1 } }, { 1, 9 } }, LN2 },
  { "SoftmaxWithLoss", "loss_param { ignore_label: 9 normalization: FULL }",
    { { { 0, 0 }, { 3, 1 } }, { 1, 9 } }, LN2 / 2 },
  { "SoftmaxWithLoss", "", { { { 0, 500 } }, { 0 } }, 87.3365 },
  { "SigmoidCrossEntropyLoss", "loss_param { ignore_label: -1 }", { { { 0, 0, 4 } }, { { 1, 0, -1 } } },
    2 * LN2 },
  { "MultinomialLogisticLoss", "", { { { 0.5, 0.25 } }, { 1 } }, 2 * LN2 },
  { "EuclideanLoss", "", { ROWS, { { 1, 5, 3 }, { 4, 0, 0 } } }, 2 },
  { "HingeLoss", "hinge_loss_param { norm: L2 }", { { { 2, 0.5, -3 } }, { 1 } }, 9.25 },
  { "ContrastiveLoss", "contrastive_loss_param { margin: 7 }",
    { { { 3, 4 }, { 3, 4 } }, { { 0, 0 }, { 0, 0 } }, { 1, 0 } }, (25 + 4) / 4 },
  { "Accuracy", "", { ROWS, { 1, 0 } }, 0.5 }, -- the first row's tie goes to class 2
  { "Accuracy", "accuracy_param { top_k: 2 }", { ROWS, { 1, 2 } }, 1 },
  { "Accuracy", "", { ROWS, { 2.9, 0.5 } }, 1 }, -- labels lose their fractions
  { "SegAccuracy", "seg_accuracy_param { ignore_label: 9 }",
    { { { { { 1, 1, 0, 0 } }, { { 0, 0, 1, 1 } }, { { 0, 0, 0, 0 } } } }, { { { { 0, 1, 1, 9 } } } } },
    { { { { 2 / 3, 3 / 4, 2 / 3 } } } } },
  { "InfogainLoss", "", { { { 0, 0 } }, { 1 }, { { 9, 9 }, { 1, 2 } } }, 3 * LN2 },
  { "SmoothL1Loss", "", { { { 0.5, 3 } }, { { 0, 0 } } }, 0.125 + 2.5 },
  { "FocalLoss", "", { { { 0, 0 } }, { 1 } }, LN2 / 16 },
  { "CenterLoss", "center_loss_param { num_output: 2 center_filler { value: 1 } }", { { { 4, 5 } }, { 1 } }, 12.5 },
  { "TripletLoss", "", { { { 0 }, { 0 } }, { { 2 }, { 1 } }, { { 1 }, { 3 } } }, 1 },
  { "ReLU6", "", { { -1, 2, 7 } }, { 0, 2, 6 } },
  { "Normalize", "norm_param { scale_filler { value: 10 } }", { { { 3, 4 } } }, { { 6, 8 } } },
  { "BN", "bn_param { scale_filler { value: 3 } shift_filler { value: 1 } }", { { { { { 1, 5 } } } } },
    { { { { -2, 4 } } } } },
  { "Convolution", "convolution_param { num_output: 1 kernel_size: 4 stride: 2 weight_filler { value: 1 } }",
    { SQUARE }, { { { { 45 } } } } }, -- its kernel overhangs
  { "Pooling", "pooling_param { kernel_size: [1, 3, 2] }", { { SQUARE } }, { { { { { 8, 9 } } } } } },
  { "PoolingND", "pooling_nd_param { pool: AVE kernel_size: [1, 3, 2] }", { { SQUARE } },
    { { { { { 4.5, 5.5 } } } } } },
  { "SPP", "spp_param { pyramid_height: 2 }", { SQUARE }, { { 9, 1, 3, 7, 9 } } },
  { "Interp", "interp_param { zoom_factor: 2 }", { { { { { 1, 5 } } } } }, { { { { 1, 3, 5 } } } } },
  { "Upsample", "", { { { { { 7 } } } }, { { { { 2 } } } } }, { { { { 0, 0 }, { 7, 0 } } } } },
  { "BatchReindex", "", { ROWS, { 1, 1, 0 } }, { ROWS[2], ROWS[2], ROWS[1] } },
  { "Im2col", "convolution_param { kernel_size: [3, 2] }", { SQUARE },
    { { { { 1, 2 } }, { { 2, 3 } }, { { 4, 5 } }, { { 5, 6 } }, { { 7, 8 } }, { { 8, 9 } } } } },
  { "Convolution", "convolution_param { num_output: 1 kernel_size: [2, 1, 1] weight_filler { value: 1 } }",
    { { { { { { 1 } }, { { 2 } }, { { 4 } } } } } }, { { { { { 3 } }, { { 6 } } } } } },
  { "Deconvolution", "convolution_param { num_output: 1 kernel_size: 3 stride: 2 weight_filler { value: 1 } }",
    { { { { 1, 2 } } } }, { { { 1, 1, 3, 2, 2 } } } },
  { "LSTM", "recurrent_param { num_output: 1 bias_filler { value: 50 } }",
    { { { { 0 } }, { { 0 } }, { { 0 } } }, { { 0 }, { 1 }, { 0 } } },
    { { { 0.761594 } }, { { 0.964028 } }, { { 0.761594 } } } },
  { "ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 2 spatial_scale: 0.5 }",
    { SQUARE, { { 0, 0, 0, 3, 2 }, { 0, 4, 0, 10, 0 } } }, { { { { 5, 6 } } }, { { { 3, 0 } } } } },
  { "PSROIPooling", "psroi_pooling_param { output_dim: 1 group_size: 1 spatial_scale: 1 }",
    { SQUARE, { { 0, 1, 0, 2, 1 } } }, { { { { 4 } } } } },
  { "Reorg", "reorg_param { stride: 2 }",
    { { { { { 1, 2 }, { 3, 4 } }, { { 5, 6 }, { 7, 8 } }, { { 9, 10 }, { 11, 12 } }, { { 13, 14 }, { 15, 16 } } } } },
    dnn.tensor { 1, 3, 9, 11, 2, 4, 10, 12, 5, 7, 13, 15, 6, 8, 14, 16 }:reshape(1, 16, 1, 1):totable() },
  { "L1Loss", "", { ROWS, { { 0, 5, 7 }, { 0, 0, 0 } } }, 4.5 },
  { "WeightedEuclideanLoss", "", { { { 3, 5 } }, { { 1, 0 } }, { { 3, 0 } } }, 6 },
  -- At 135 degrees, twice the angle is in the second half wave: -cos(270) - 2.
  { "MarginInnerProduct", "margin_inner_product_param { num_output: 2 type: DOUBLE base: 3 weight_filler { value: 5 } }",
    { { { -4, 0 } }, { 1 } }, { { -math.sqrt(8), (4 * -2 - 3 * math.sqrt(8)) / 4 } } },
  { "InnerProduct", "inner_product_param { num_output: 1 normalize: true weight_filler { value: 5 } }",
    { { { 1, 2, 3, 4 } } }, { { 5 } } },
}

describe("the Caffe layer", function()
  for i, case in ipairs(CASES) do
    gpu.it_everywhere(it, ("%s gives case %d"):format(case[1], i), function()
      local top = run(case[1], case[2], table.unpack(case[3]))
      assert.same(dnn.tensor(case[4]).shape, top.shape)
      expect.close(case[4], top, 1e-5)
    end)
  end

  it(
    "STOCHASTIC pooling picks by size in training, and gives the mean of that in a test",
    function()
      local x = dnn.tensor({ { { { 1, 3 } } } }):expand(2000, 1, 1, 2)
      local net =
        one_layer("Pooling", "pooling_param { pool: STOCHASTIC global_pooling: true }", { x })
      local picks = net:train()(x)
      expect.holds(2000, (picks:eq(1) | picks:eq(3)):sum())
      expect.close(2.5, picks:mean(), 0.1)
      expect.close(2.5, net:eval()(x):mean(), 1e-5)
    end
  )

  it("LabelSpecificAdd lowers each sample's own score if it is high enough, in training", function()
    local x, labels = dnn.tensor(ROWS), dnn.tensor { 1, 2 }
    local net =
      one_layer("LabelSpecificAdd", "label_specific_add_param { bias: -2 }", { x, labels })
    expect.holds({ { 1, 3, 5 }, ROWS[2] }, net:train()(x, labels))
    expect.holds(ROWS, net:eval()(x, labels))
  end)

  it("CosinAddm adds its margin to each sample's own angle, in training", function()
    local x, labels = dnn.tensor { { 0, 0.5 }, { 0, -1 }, { 1, 0 } }, dnn.tensor { 1, 1, 0 }
    local net = one_layer("CosinAddm", "", { x, labels })
    local turned, lowered = math.cos(math.pi / 3 + 0.5), -1 - 0.5 * math.sin(0.5)
    expect.close({ 0, turned, 0, lowered, 1, 0 }, net:train()(x, labels), 1e-6)
    expect.holds(x:totable(), net:eval()(x, labels))
  end)

  it("MultiSigmoidCrossEntropyLoss leaves out the targets that are 0", function()
    local kind, x, signs = "MultiSigmoidCrossEntropyLoss", { { 0, 0, 9 } }, { { 2, -1, 0 } }
    expect.close(2 * LN2, run(kind, "", x, signs), 1e-6)
    expect.close({ -0.5, 0.5, 0 }, gradient(kind, "", x, signs), 1e-6)
  end)

  it("Box cuts out tiles, and Splice puts them into a square", function()
    local text = support.inputs { "x", { 2, 1, 2, 2 } }
      .. [[
      layer { type: "Box" bottom: "x" top: ["a", "b", "c", "d"]
              box_param { width: 1 height: 1 xcoord: [0, 1, 0, %d] ycoord: [0, 0, 1, 1] } }
      layer { type: "Splice" bottom: ["a", "b", "c", "d"] top: "y"
              splice_param { xcoord: [0, 0, 1, %d] ycoord: [0, 1, 0, 1] } }]]
    local x = dnn.range(1, 8):reshape(2, 1, 2, 2)
    expect.holds(x:transpose(3, 4):totable(), support.net(text:format(1, 1))(x))
    expect.fails('the tile "d" reaches past the bottom', support.net, text:format(2, 1))
    expect.fails("none has xcoord 1 and ycoord 1", support.net, text:format(1, 0))
  end)

  gpu.it_everywhere(it, "Lstm carries its cell on until a flag of 0, and clips in a job", function()
    local fields = "lstm_param { num_output: 1 clipping_threshold: 0.01 bias_filler { value: 1 } }"
    local x, flags = dnn.zeros(2, 1), dnn.tensor { 1, 0 }
    local net = one_layer("Lstm", fields, { x, flags })
    net.l:follow_solver(0, 1)
    local step = dnn.compile(function()
      local y = net(x, flags)
      y[2]:sum():backward()
      return y
    end, { precision = "fp32" })
    local function tanh(z) return 1 - 2 / (1 + math.exp(2 * z)) end
    local gate = 1 / (1 + math.exp(-1))
    local cell = gate * tanh(1)
    local fresh = gate * tanh(cell)
    expect.close({ fresh, fresh }, step(), 1e-6)
    expect.close({ 0.01, 0, 0.01, 0.01 }, net.l.bias.grad, 1e-6)
    expect.close({ gate * tanh(cell + gate * cell), fresh }, step(), 1e-6)
  end)

  it("Lstm says what to do with rows that do not fill its sequences", function()
    local net = one_layer("Lstm", "lstm_param { num_output: 1 batch_size: 2 }", { dnn.zeros(4, 1) })
    expect.fails("not 3; to run one sequence, give it a batch_size of 1", net, dnn.zeros(3, 1))
  end)

  it("ROIPooling gives a bin's gradient to one pixel, and refuses a region of no image", function()
    local fields = "roi_pooling_param { pooled_h: 1 pooled_w: 1 }"
    local slope = gradient("ROIPooling", fields, { { { { 1, 7, 7 } } } }, { { 0, 0, 0, 2, 0 } })
    expect.holds({ { { { 0, 1, 0 } } } }, slope)
    assert.error_matches(
      function() run("ROIPooling", fields, SQUARE, { { 1, 0, 0, 2, 2 } }):totable() end,
      'layer "l": a region is in image 1, but the batch has images 0 to 0'
    )
  end)

  gpu.it_everywhere(it, "MultiStageMeanfield pulls together only pixels that look alike", function()
    local fields = "multi_stage_meanfield_param { spatial_filter_weight: 0 theta_alpha: 1e6 }"
    local scores = dnn.parameter(dnn.tensor { { { { 0, 2 * LN2, 0 } }, { { 0, 0, 2 * LN2 } } } })
    local image = dnn.tensor({ 1, 1, 200 }):expand(1, 3, 1, 3)
    local net = one_layer("MultiStageMeanfield", fields, { scores, scores, image })
    local added = dnn.compile(function()
      local messages = net(scores * 0, scores, image)
      messages:flatten()[1]:backward()
      return messages
    end, { precision = "fp32" })()
    expect.close({ 0.65, 0.65, 0.2, 0.35, 0.35, 0.8 }, added, 1e-4)
    expect.close({ 0.125, 0.08, 0, -0.125, -0.08, 0 }, scores.grad, 1e-4)
    expect.fails('layer "l" computes in f64', dnn.models.export, net, "unwritten.onnx")
  end)

  gpu.it_everywhere(it, "GradientScaler follows the solver's iteration", function()
    local x = dnn.parameter(dnn.ones(1))
    local net = one_layer("GradientScaler", "gradient_scaler_param { max_iter: 10 }", { x })
    local step = dnn.compile(function() net(x):sum():backward() end)
    net.l:follow_solver(1, 2)
    for _, progress in ipairs { 0.1, 0.1, 0.2 } do
      step()
      expect.close({ 1 - 2 / (1 + math.exp(-10 * progress)) }, x.grad, 1e-6)
      x.grad = nil
    end
  end)

  it("Filter passes on some samples, and leaves a loss of 0 if it passes on none", function()
    local net = support.net(support.inputs({ "x", { 2, 3 } }, { "keep", { 2 } }) .. [[
      layer { type: "Filter" bottom: "x" bottom: "keep" top: "y" }
      layer { type: "Reduction" bottom: "y" top: "loss" }]])
    expect.holds(2, net(dnn.tensor(ROWS), dnn.tensor { 0, 3 }))
    expect.holds(0, net(dnn.tensor(ROWS), dnn.zeros(2)))
  end)

  it("Crop lines up its bottoms by itself in a V1 net, as the first FCNs need", function()
    local net = support.net [[
      input: "x" input_dim: [1, 1, 1, 2]
      layers { type: CONVOLUTION bottom: "x" top: "wide"
               convolution_param { num_output: 1 kernel_size: 1 pad: 3 weight_filler { value: 1 } } }
      layers { type: CROP bottom: "wide" bottom: "x" top: "y" }]]
    expect.holds({ { { { 4, 5 } } } }, net(dnn.tensor { { { { 4, 5 } } } }))
  end)

  it("Pooling rounds up, unless either fork's switch says otherwise", function()
    for _, case in ipairs { { "", 33 }, { "round_mode: FLOOR", 32 }, { "ceil_mode: false", 32 } } do
      local fields = "pooling_param { kernel_size: 3 stride: 2 pad: 1 " .. case[1] .. " }"
      assert.equal(case[2], run("Pooling", fields, dnn.ones(1, 1, 64, 64)):size(4))
    end
  end)

  it("gives 0 for loss, gradient and accuracy when every label is ignored", function()
    local ignore = "loss_param { ignore_label: 7 } accuracy_param { ignore_label: 7 }"
    expect.holds(0, run("SoftmaxWithLoss", ignore, ROWS, { 7, 7 }))
    expect.holds(0, run("Accuracy", ignore, ROWS, { 7, 7 }))
    expect.holds({ { 0, 0, 0 }, { 0, 0, 0 } }, gradient("SoftmaxWithLoss", ignore, ROWS, { 7, 7 }))
  end)

  it(
    "SoftmaxWithLoss keeps its gradient where its value is capped",
    function() expect.close({ -1, 1 }, gradient("SoftmaxWithLoss", "", { { 0, 500 } }, { 0 }), 1e-6) end
  )

  it("SoftmaxWithLoss smooths only the gradient, as NVCaffe does", function()
    local fields, even = "loss_param { label_smoothing: 0.2 }", { { 0, 0, 0 } }
    expect.close(math.log(3), run("SoftmaxWithLoss", fields, even, { 0 }), 1e-6)
    local other = 1 / 3 - 0.1
    expect.close(
      { other - 0.8, other, other },
      gradient("SoftmaxWithLoss", fields, even, { 0 }),
      1e-6
    )
  end)

  it("ContrastiveLoss has a finite gradient for equal pairs", function()
    local slope = gradient(
      "ContrastiveLoss",
      "",
      { { 1, 1 }, { 0.5, 0 } },
      { { 1, 1 }, { 0, 0 } },
      { 0, 0 }
    )
    expect.close({ 0, 0, -0.25, 0 }, slope, 1e-3)
  end)

  it("Slice, Split, Silence and Concat route blobs, and outputs are sorted by name", function()
    local net = support.net(support.inputs { "x", { 1, 4 } } .. [[
      layer { type: "Slice" bottom: "x" top: ["a", "b", "c"] slice_param { slice_point: [1, 2] } }
      layer { type: "Split" bottom: "a" top: ["z", "a2"] }
      layer { type: "Silence" bottom: "b" }
      layer { type: "Concat" bottom: ["c", "a2"] top: "y" }]])
    local y, z = net(dnn.tensor { { 1, 2, 3, 4 } })
    assert.same({ { { 3, 4, 1 } }, { { 1 } } }, { y:totable(), z:totable() })
  end)

  it("Dropout scales in training and does nothing in a test", function()
    local x = dnn.ones(1000)
    local net = one_layer("Dropout", "dropout_param { dropout_ratio: 0.75 }", { x })
    assert.same({ 0, 4 }, { net(x):min():item(), net(x):max():item() })
    assert.equal(1, net:eval()(x):min():item())
  end)

  it("DummyData draws anew on each pass, from Caffe's fillers", function()
    local draw = dnn.compile(
      support.net [[
      layer { type: "DummyData" top: ["a", "b"] dummy_data_param {
        shape { dim: [200, 50] } data_filler { type: "msra" } data_filler { type: "xavier" } } }]]
    )
    local normal, uniform = draw()
    assert.near(math.sqrt(2 / 50), normal:std():item(), 0.01)
    assert.near(math.sqrt(3 / 50), uniform:max():item(), 0.001)
    assert.are_not.equal(normal:tobytes(), draw():tobytes())
  end)

  it("of a user's own has fields and blobs", function()
    dnn.caffe.register("Gain", {
      fields = { gain_param = { shift = 1 } },
      build = function(layer, shape)
        return dnn.nn.define("Gain", {
          init = function(self) self.gain = dnn.parameter(dnn.full({ shape[2] }, 2)) end,
          forward = function(self, x) return x * self.gain + layer.gain_param.shift end,
        })()
      end,
    })
    expect.holds({ { 7, 9 } }, run("Gain", "gain_param { shift: 5 }", { { 1, 2 } }))
    assert.equal(3, one_layer("Gain", "param { lr_mult: 3 }", { dnn.ones(1, 2) }).l.gain.lr_mult)
  end)
end)

describe("Caffe's BatchNorm", function()
  local function trained(dialect, fields, ...)
    local layer =
      "layer { name: 'bn' type: 'BatchNorm' bottom: 'x' top: 'x' batch_norm_param { %s } }"
    local net = support.net(support.inputs { "x", { 2, 1 } } .. layer:format(fields), dialect)
    local step = dnn.compile(net)
    for _, batch in ipairs { ... } do
      step(dnn.tensor(batch):reshape(2, 1))
    end
    return { net.bn.running_mean, net.bn.running_var }
  end

  gpu.it_everywhere(it, "averages as each fork does", function()
    local fields, batches = "moving_average_fraction: 0.5", { { 0, 2 }, { 2, 6 } }
    expect.close({ 3, 6 }, trained("bvlc", fields, table.unpack(batches)), 1e-6)
    expect.close({ 2.5, 5 }, trained("nvcaffe", fields, table.unpack(batches)), 1e-6)
  end)

  it("obeys use_global_stats in BVLC's dialect only", function()
    expect.close({ 0, 0 }, trained("bvlc", "use_global_stats: true", { 0, 2 }), 0)
    expect.close({ 1, 2 }, trained("nvcaffe", "use_global_stats: true", { 0, 2 }), 1e-6)
  end)

  gpu.it_everywhere(
    it,
    "passes over a batch that overflowed",
    function() expect.close({ 1, 2 }, trained("bvlc", "", { 0, 2 }, { 0, math.huge }), 1e-6) end
  )
end)
