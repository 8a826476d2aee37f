-- `dropblock=1` in [dropout]: a channel may lose one square, and the rest of its image is scaled up
-- for that. The squares and their chance grow as a job goes on.
local create = require "dnnlua.ops.create"
local nn = require "dnnlua.nn"

local USUAL_SIZE, GROWN_AT = 7, 0.85

-- An image that loses everything is not scaled without a limit.
local LEAST_KEPT = 1e-4

---Darknet draws a start anywhere, and moves it back if the square would not fit.
---@param x dnn.Tensor
---@param dim integer
---@param size dnn.Tensor
---@return dnn.Tensor is_inside [N, C, that side]
local function draw_span(x, dim, size)
  local here, length = { device = x.device }, x:size(dim)
  local room, start = length - size, (create.rand(#x, x:size(2), 1, here) * length):floor()
  start = start:gt(room):where((start - room):minimum(room), start)
  local offsets = create.range(0, length - 1, here) - start
  return (offsets:ge(0) * offsets:lt(size)):to "f32"
end

---The square's side is `size`, or else that `share` of the image's.
---@type fun(probability: number, size: integer, share: number): dnn.Module
return nn.define("DropBlock", {
  init = function(self, probability, size, share)
    self.probability, self.share = probability, size == 0 and share or 0
    self.size = size == 0 and USUAL_SIZE or size
  end,
  forward = function(self, input, progress)
    if not self.training then return input end
    local x, here =
      input:dim() == 2 and input:unsqueeze(3):unsqueeze(4) or input, { device = input.device }
    local _, channels, height, width = table.unpack(x.shape)
    local side = math.min(height, width)
    local strength = ((progress or create.ones({}, here)) / GROWN_AT):clamp(0, 1)
    local largest = self.share > 0 and self.share * side or math.min(self.size, side)
    local size = (largest * strength):floor():clamp(1, side)
    local spared = (1 - self.probability * strength / (size * size)):pow(height * width)
    local is_hit = create.rand(#x, channels, 1, 1, here):ge(spared):to "f32"
    local lost = is_hit * draw_span(x, 3, size):unsqueeze(4) * draw_span(x, 4, size):unsqueeze(3)
    local kept = 1 - is_hit:mean(2, { keep_dims = true }) * size * size / (height * width)
    return (x * ((1 - lost) / kept:clamp(LEAST_KEPT, 1)):to(x.dtype)):reshape(input.shape)
  end,
})
