-- Keeps the programs of eager ops. Graphs with the same structure, shapes and constants share one,
-- which is built on tensors that stand in for the memory of each run.
local Value = require "dnnlua.graph.value"
local core = require "dnnlua.core"

local eager = {}

---A tensor that a program needs anew for each run.
---@class dnn.Allocation
---@field dtype dnn.Dtype
---@field shape dnn.Shape
---@field place? integer among the graph's values, of the one that it goes to

---@class dnn.EagerProgram
---@field program dnn.core.Program
---@field stand_ins dnn.Tensor[] for the graph's buffers, and then for the allocations
---@field allocations dnn.Allocation[]
---@field stores integer[] the places of the values that overwrite others, in order of evaluation
---@field others userdata[] whose addresses are in its key, so they must stay alive

-- The fields of a value that make no difference to its program. Any other is part of the key.
local IGNORED = { id = 1, stage = 1, site = 1, cell = 1, device = 1, notes = 1 }

-- When the recent programs are this many, those that have not been used since the last time go.
local GENERATION = 2048

---@type table<dnn.Device, { recent: table<string, dnn.EagerProgram>, old: table, count: integer }>
local caches = {}

---@param outputs table values, and anything else that the program depends on
---@return string key
---@return dnn.Value[] values all that the outputs are computed from
---@return dnn.Tensor[] buffers that those hold
---@return userdata[] others
function eager.describe(outputs) return core.digest(outputs, Value, IGNORED) end

---@param device dnn.Device
---@param key string
---@param prepared dnn.EagerProgram
function eager.keep(device, key, prepared)
  local cache = caches[device]
  if not cache or cache.count == GENERATION then
    cache = { recent = {}, old = cache and cache.recent or {}, count = 0 }
    caches[device] = cache
  end
  cache.recent[key], cache.count = prepared, cache.count + 1
end

---@param device dnn.Device
---@param key string
---@return dnn.EagerProgram?
function eager.find(device, key)
  local cache = caches[device]
  if not cache then return nil end
  if not cache.recent[key] and cache.old[key] then
    local prepared = cache.old[key]
    eager.keep(device, key, prepared)
    return prepared
  end
  return cache.recent[key]
end

return eager
