-- Small sound text files, which use much of what their readers know.
local samples = {}

samples.DEPLOY = [[
name: "every" input: "data" input_shape { dim: [2, 3, 6, 6] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "c" param { lr_mult: 1 name: "w" }
  convolution_param { num_output: 6 kernel_size: 3 pad: 1 stride: 1 dilation: 1 group: 3
    weight_filler { type: "gaussian" std: 0.1 } } }
layer { name: "bn" type: "BatchNorm" bottom: "c" top: "c" batch_norm_param { eps: 0.001 } }
layer { name: "scale" type: "Scale" bottom: "c" top: "c" scale_param { axis: 1 num_axes: 1 bias_term: true } }
layer { name: "relu" type: "PReLU" bottom: "c" top: "c" }
layer { name: "lrn" type: "LRN" bottom: "c" top: "n" lrn_param { local_size: 3 beta: 0.75 } }
layer { name: "slice" type: "Slice" bottom: "n" top: "a" top: "b" slice_param { axis: 1 slice_point: 3 } }
layer { name: "sum" type: "Eltwise" bottom: "a" bottom: "b" top: "s" eltwise_param { coeff: 1 coeff: 2 } }
layer { name: "up" type: "Deconvolution" bottom: "s" top: "u"
  convolution_param { num_output: 2 kernel_size: 2 stride: 2 weight_filler { type: "bilinear" } } }
layer { name: "crop" type: "Crop" bottom: "u" bottom: "s" top: "k" crop_param { axis: 2 offset: 1 } }
layer { name: "cat" type: "Concat" bottom: "k" bottom: "s" top: "j" concat_param { axis: 1 } }
layer { name: "pool" type: "Pooling" bottom: "j" top: "p" pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 1 } }
layer { name: "shape" type: "Reshape" bottom: "p" top: "r" reshape_param { shape { dim: 0 dim: -1 } } }
layer { name: "tile" type: "Tile" bottom: "r" top: "t" tile_param { axis: 1 tiles: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "t" top: "fc" inner_product_param { num_output: 3 axis: 1 } }
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" softmax_param { axis: 1 } }
layer { name: "best" type: "ArgMax" bottom: "prob" top: "best" argmax_param { top_k: 2 } }
]]

samples.OLD_DEPLOY = [[
input: "data" input_dim: 1 input_dim: 1 input_dim: 4 input_dim: 4
layers { name: "conv" type: CONVOLUTION bottom: "data" top: "c" blobs_lr: 1 weight_decay: 0
  convolution_param { num_output: 2 kernel_h: 3 kernel_w: 1 } }
layers { name: "pool" type: POOLING bottom: "c" top: "p" pooling_param { pool: AVE kernel_size: 2 } }
layers { name: "drop" type: DROPOUT bottom: "p" top: "p" dropout_param { dropout_ratio: 0.5 } }
]]

samples.SOLVER = [[
base_lr: 0.01 lr_policy: "multistep" gamma: 0.5 stepvalue: [3, 12] momentum: 0.9 type: "Adam"
max_iter: 2 iter_size: 1 average_loss: 2 clip_gradients: 10 weight_decay: 0.001 random_seed: 1
test_iter: 2 test_interval: 10 snapshot_prefix: "snapshot"
net_param {
  layer { name: "data" type: "Data" top: "data" top: "label" include { phase: TRAIN }
    transform_param { crop_size: 5 mirror: true mean_value: 90 scale: 0.02 }
    data_param { source: "images" backend: LMDB batch_size: 4 } }
  layer { name: "dummy" type: "DummyData" top: "data" top: "label" include { phase: TEST }
    dummy_data_param { shape { dim: [2, 3, 5, 5] } shape { dim: 2 } } }
  layer { name: "bn" type: "BatchNorm" bottom: "data" top: "n" }
  layer { name: "fc" type: "InnerProduct" bottom: "n" top: "fc"
    inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
  layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" loss_weight: 1 }
  layer { name: "acc" type: "Accuracy" bottom: "fc" bottom: "label" top: "acc" accuracy_param { top_k: 2 } }
}
]]

samples.SINGA = [[
name: "tiny" train_steps: 30 disp_freq: 10 train_one_batch { alg: kBP }
updater { type: kSGD momentum: 0.9
  learning_rate { base_lr: 0.1 type: kStep step_conf { gamma: 0.5 change_freq: 10 } } }
neuralnet {
  layer { name: "data" type: kRecordInput store_conf { path: "x.bin" batchsize: 4 shape: [3, 6, 6] } }
  layer { name: "conv" type: kCudnnConv srclayers: "data" convolution_conf { num_filters: 4 pad: 1 }
    param { name: "w1" init { type: kGaussian std: 0.01 } }
    param { name: "b1" lr_scale: 0 init { type: kConstant } } }
  layer { name: "pool" type: kCPooling srclayers: "conv" pooling_conf { pool: AVG kernel: 3 stride: 2 } }
  layer { name: "ip" type: kInnerProduct srclayers: "pool" innerproduct_conf { num_output: 3 }
    param { init { type: kUniform value: 0.01 } } param { init { type: kConstant value: 0 } } }
  layer { name: "loss" type: kSoftmaxLoss srclayers: "ip" srclayers: "data" }
}
]]

samples.SSD_DEPLOY = [[
input: "data" input_shape { dim: [1, 8, 3, 3] }
layer { type: "PriorBox" bottom: ["data", "data"] top: "priors"
  prior_box_param { min_size: 1 max_size: 2 aspect_ratio: 1 variance: 0.1 step: 1 offset: 0.5 } }
layer { type: "DetectionOutput" bottom: ["data", "data", "priors"] top: "found"
  detection_output_param { num_classes: 4 keep_top_k: 5 nms_param { top_k: 4 } code_type: CENTER_SIZE } }
]]

samples.YOLOV2_CFG = ([[
[net] width=8 height=8 channels=3 cutmix=1 blur=1 ema_alpha=.9
[convolutional] filters=4 size=3 pad=1 stride=2 antialiasing=1 [batchnorm]
[convolutional] filters=4 xnor=1 [convolutional] filters=4 share_index=-1 [sam] from=-2
[shortcut] from=1 weights_type=per_channel weights_normalization=relu
[avgpool] [scale_channels] from=-2 [reorg] stride=2 [local_avgpool] size=2
[maxpool] maxpool_depth=1 out_channels=8 [region] classes=3 anchors=1,1 softmax=1
[convolutional] filters=12 [Gaussian_yolo] classes=3 anchors=2,2 counters_per_class=1,2,3
]]):gsub("%s+", "\n")

samples.CFG = [[
[net]
batch=4
subdivisions=2
width=8
height=8
channels=3
learning_rate=0.001
policy=steps
steps=10,20
scales=.1,.1
[convolutional]
batch_normalize=1
filters=4
size=3
stride=1
pad=1
groups=1
activation=leaky
[maxpool]
size=2
stride=2
[upsample]
stride=2
[shortcut]
from=-3
activation=linear
[route]
layers=-1,0
[convolutional]
filters=14
size=1
activation=linear
[yolo]
mask=0,1
anchors=2,3, 4,5
classes=2
num=2
]]

samples.DATA = [[
classes = 2
train = images.txt
valid = images.txt
# comment
names = net.names
backup = backup/
top=1
]]

samples.BOXES = "0 0.5 0.5 0.25 1\r\n\n1 .2 .3 1e-1 0.4 # small\n"

samples.LISTS = {
  "a.png 0\nb c.png   1\r\n\n# done\n",
  'path,label,note\n"a.png",cat,"x, ""y"""\nb c.png,dog,\n',
  "\xff\xfe" .. ("a.png\t0\nb c.png\t1\n"):gsub(".", "%0\0"),
}

samples.TIMM = [[
{ "architecture": "resnet18", "num_classes": 2, "label_names": ["a", "b"], "global_pool": "avg",
  "pretrained_cfg": { "input_size": [3, 64, 64], "crop_pct": 0.9, "crop_mode": "squash",
    "mean": [0.4, 0.5, 0.6], "std": [0.1, 0.2, 0.3] } }
]]

return samples
