-- The software and the hardware that a run is on.
local core = require "dnnlua.core"

local machine = {}

---@param path string
---@param pattern string
---@return string?
local function look_up(path, pattern)
  local file <close> = io.open(path)
  return file and (file:read(1 << 16) or ""):match(pattern)
end

---@return table<string, string>
function machine.versions()
  return {
    dnnlua = require("dnnlua").version, -- which is still loading when this file is
    lua = _VERSION:match "[%d.]+",
    linux = look_up("/proc/sys/kernel/osrelease", "%S+"),
    os = look_up("/etc/os-release", 'PRETTY_NAME="(.-)"'),
  }
end

---@param device dnn.Device
---@return table<string, string|integer>
function machine.hardware(device)
  local kib = look_up("/proc/meminfo", "MemTotal:%s*(%d+)")
  return {
    device = device:description(),
    cpu = look_up("/proc/cpuinfo", "model name%s*: ([^\n]*)"),
    threads = core.thread_count(),
    memory_bytes = kib and tonumber(kib) * 1024,
  }
end

return machine
