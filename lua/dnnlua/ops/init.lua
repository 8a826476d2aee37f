-- dnn.ops: the ops that layers are made of, as functions. The others are methods of tensors.
local attention = require "dnnlua.ops.attention"
local conv = require "dnnlua.ops.conv"
local loss = require "dnnlua.ops.loss"
local matmul = require "dnnlua.ops.matmul"
local norm = require "dnnlua.ops.norm"
local pool = require "dnnlua.ops.pool"
local sample = require "dnnlua.ops.sample"
local windows = require "dnnlua.ops.windows"

return {
  linear = matmul.linear,
  conv2d = conv.conv2d,
  conv_transpose2d = conv.conv_transpose2d,
  max_pool2d = pool.max_pool2d,
  avg_pool2d = pool.avg_pool2d,
  global_avg_pool = pool.global_avg_pool,
  global_max_pool = pool.global_max_pool,
  batch_norm = require "dnnlua.ops.batch_norm",
  layer_norm = norm.layer_norm,
  group_norm = norm.group_norm,
  lrn = norm.lrn,
  dropout = sample.dropout,
  upsample = sample.upsample,
  attention = attention.attention,
  resample_positions = attention.resample_positions,
  to_windows = windows.to_windows,
  from_windows = windows.from_windows,
  window_bias = windows.window_bias,
  cross_entropy = loss.cross_entropy,
  binary_cross_entropy = loss.binary_cross_entropy,
  mse = loss.mse,
  kl_div = require "dnnlua.ops.divergence",
  unfold = require "dnnlua.ops.patches",
}
