-- A U-Net on any backbone. It gives a score for each class at each pixel of its input.
local backbone_of = require "dnnlua.task.dense.backbone"
local decoder = require "dnnlua.task.dense.decoder"
local nn = require "dnnlua.nn"

-- The scores are computed at half the input's size, and then enlarged. The last doubling would
-- cost as much as all the others.
local FINEST = 1
local WIDTHS = { 32, 64, 128, 128, 256 }

---@type fun(net: dnn.Model, shape: dnn.Shape, classes: integer): dnn.Model
return nn.define("UNet", {
  init = function(self, net, shape, classes)
    local backbone, taps = backbone_of(net, shape, FINEST)
    self.backbone = backbone
    self.decoder = decoder.new(taps, shape[1], FINEST, WIDTHS)
    self.head = nn.Conv2d(self.decoder.widths[1], classes, 1)
    self.input_shape, self.class_count, self.task = shape, classes, "segment"
  end,
  forward = function(self, x)
    local finest = self.decoder(x, self.backbone(x))
    return decoder.resized(self.head(finest), x)
  end,
})
