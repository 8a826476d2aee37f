-- Caffe's fillers.
local create = require "dnnlua.tensor.create"
local init = require "dnnlua.nn.initialisers"
local message = require "dnnlua.formats.protobuf.message"

local FANS = { FAN_IN = "in", FAN_OUT = "out", AVERAGE = "average" }

---@type table<string, fun(blob: dnn.Tensor, filler: dnn.proto.Message)>
local FILLERS = {}

function FILLERS.constant(blob, filler) blob:fill_(filler.value) end

function FILLERS.uniform(blob, filler) blob:uniform_(filler.min, filler.max) end

function FILLERS.xavier(blob, filler)
  init.xavier_uniform(blob, { fan = FANS[filler.variance_norm] })
end

function FILLERS.msra(blob, filler) init.kaiming_normal(blob, { fan = FANS[filler.variance_norm] }) end

function FILLERS.gaussian(blob, filler)
  blob:normal_(filler.mean, filler.std)
  if filler.sparse >= 0 then blob:mul_(create.rand(blob.shape):lt(filler.sparse / #blob)) end
end

function FILLERS.positive_unitball(blob)
  local rows = create.rand(#blob, blob:numel() // #blob)
  blob:copy_((rows / rows:sum(2, { keep_dims = true })):reshape(blob.shape))
end

---The kernel with which a deconvolution interpolates.
function FILLERS.bilinear(blob, filler)
  local size = blob.shape[4]
  if blob:dim() ~= 4 or blob.shape[3] ~= size then
    message.reject(filler, "type", "the bilinear filler needs a square kernel")
  end
  local ramp = 1 - (create.range(0, size - 1) - (size - 1) / 2):abs() / ((size + 1) // 2)
  blob:copy_(ramp:reshape(size, 1) * ramp)
end

---@param blob? dnn.Tensor
---@param filler dnn.proto.Message
---@return dnn.Tensor? blob
return function(blob, filler)
  if blob then FILLERS[filler.type](blob, filler) end
  return blob
end
