-- Runs the passes, from a graph of values to a program: for one run at once, or for many.
local core = require "dnnlua.core"
local devices = require "dnnlua.device"
local emit = require "dnnlua.compile.emit"
local fuse = require "dnnlua.compile.fuse"
local materialise = require "dnnlua.compile.materialise"
local plan = require "dnnlua.compile.plan"
local prune = require "dnnlua.compile.prune"
local shapes = require "dnnlua.compile.shape"

local build = {}

---For tests: fills new memory with NaN, so that reading what no kernel wrote cannot go unseen.
build.poisons = false

---@alias dnn.Places table<dnn.Value, { buffer: dnn.Tensor, offset: integer }>

---@param buffer dnn.Tensor
---@param bytes number
local function poison(buffer, bytes)
  if not build.poisons then return end
  local all = { buffer = buffer, dtype = "u8", shape = { bytes }, strides = { 1 } }
  core.write(core.view(all), ("\255"):rep(bytes --[[@as integer]]))
end

---@param places dnn.Places
---@param stored dnn.InMemory
---@return dnn.Locate
local function locator(places, stored)
  return function(value)
    local root, strides, offset = value:layout()
    local home = plan.home(root)
    local place = places[home] or { buffer = home.buffer, offset = home.buffer_offset or 0 }
    return {
      buffer = place.buffer,
      offset = place.offset + offset * shapes.BYTES[value.dtype],
      dtype = stored[root] or value.dtype,
      shape = value.shape,
      strides = strides,
    }
  end
end

---@param places dnn.Places
---@param blocks dnn.Block[]
---@param arena dnn.Tensor
---@return integer bytes
local function place_in_arena(places, blocks, arena)
  local bytes = math.max(plan.pack(blocks), 1)
  core.reserve(arena, bytes)
  poison(arena, bytes)
  for _, block in ipairs(blocks) do
    places[block.home] = { buffer = arena, offset = block.offset }
  end
  return bytes
end

---Turns the values that now have lasting memory into buffers, and lets go of their inputs.
---@param values dnn.Value[]
---@param kept dnn.Places
local function settle(values, kept)
  for _, value in ipairs(values) do -- a base comes before the values that overwrite it
    local base = value.base
    local buffer = kept[value] and kept[value].buffer or base and base.buffer
    if buffer then
      if base then base.superseded = "done" end
      value.kind, value.buffer, value.inputs = "buffer", buffer, {}
      value.fn, value.base, value.target, value.strides = nil, nil, nil, nil
    end
  end
end

---Computes values at once. They become buffers.
---@param device dnn.Device
---@param outputs dnn.Value[] none of them a view
---@param keep_all? boolean also keep what was stored on the way, since backward may want it
function build.now(device, outputs, keep_all)
  local graph = prune(outputs)
  local stored = materialise(graph, outputs, false)
  local kernels = fuse(graph, stored)
  local is_output, places, kept, temporary = {}, {}, {}, {}
  for _, output in ipairs(outputs) do
    is_output[plan.home(output)] = true
  end
  for _, block in ipairs(plan.blocks(kernels, outputs, stored)) do
    local home = block.home
    if keep_all or is_output[home] then
      kept[home] = { buffer = core.empty(device, home.dtype, home.shape), offset = 0 }
      places[home] = kept[home]
      poison(kept[home].buffer, home:count() * shapes.BYTES[home.dtype])
    else
      temporary[#temporary + 1] = block
    end
  end
  if #temporary > 0 then place_in_arena(places, temporary, core.empty(device, "u8", { 1 })) end
  local program <close> = core.program(device, emit(kernels, stored, locator(places, stored)))
  program:run()
  settle(graph.values, kept)
end

-- Programs on one device never run at the same time and keep nothing in their arena, so they share
-- it. It lives as long as one of them does.
---@type table<dnn.Device, dnn.Tensor>
local arenas = setmetatable({}, { __mode = "v" })

---@class dnn.Build
---@field program dnn.core.Program
---@field steps table[]
---@field arena dnn.Tensor
---@field arena_bytes integer
---@field slot fun(value: dnn.Value): dnn.Tensor? an input's or output's memory, if it is used

---Builds a tuned program to run many times.
---@param device dnn.Device
---@param outputs dnn.Value[]
---@param effects dnn.Value[] stores and calls that must happen
---@return dnn.Build
function build.reusable(device, outputs, effects)
  local roots = table.move(effects, 1, #effects, #outputs + 1, { table.unpack(outputs) })
  local graph = prune(roots)
  local stored = materialise(graph, outputs, devices.is_gpu(device))
  local kernels = fuse(graph, stored)
  local arena, places = arenas[device] or core.empty(device, "u8", { 1 }), {}
  arenas[device] = arena
  local bytes = place_in_arena(places, plan.blocks(kernels, outputs, stored), arena)
  local locate = locator(places, stored)
  local steps = emit(kernels, stored, locate)
  return {
    program = core.program(device, steps, true),
    steps = steps,
    arena = arena,
    arena_bytes = bytes,
    slot = function(value)
      local view = locate(value)
      return view.buffer and core.view(view)
    end,
  }
end

return build
