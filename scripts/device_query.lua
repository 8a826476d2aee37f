-- Describes the GPUs.
local command = require "dnnlua.formats.caffe.command"
local devices = require "dnnlua.device"
local log = require "dnnlua.formats.caffe.log"

local flags = command.parse(command.parser("device_query", "Describes --gpu, or every GPU."))

---@param device dnn.Device
local function describe(device)
  local capability, memory = device:capability(), device:memory()
  log.info("Device id:                     %s", device:name():match "%d+$" or device:name())
  log.info("Major revision number:         %d", capability // 10)
  log.info("Minor revision number:         %d", capability % 10)
  log.info("Name:                          %s", device:description())
  log.info("Free global memory:            %d", memory.free)
end

command.run(flags, function()
  if devices.is_chosen() then return describe(devices.default()) end
  for _, id in ipairs(command.gpus { gpu = flags.gpu or { "all" } }) do
    describe(devices.get("cuda:" .. id))
  end
end)
