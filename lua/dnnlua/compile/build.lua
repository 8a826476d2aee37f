-- Runs the passes, from a graph of values to a program: for one run at once, or for many.
local affine = require "dnnlua.compile.affine"
local attach = require "dnnlua.compile.attach"
local budget = require "dnnlua.compile.budget"
local concatenate = require "dnnlua.compile.concatenate"
local core = require "dnnlua.core"
local eager = require "dnnlua.compile.eager"
local emit = require "dnnlua.compile.emit"
local epilogues = require "dnnlua.compile.epilogues"
local exchange = require "dnnlua.compile.exchange"
local fuse = require "dnnlua.compile.fuse"
local materialise = require "dnnlua.compile.materialise"
local plan = require "dnnlua.compile.plan"
local prologues = require "dnnlua.compile.prologues"
local prune = require "dnnlua.compile.prune"
local shapes = require "dnnlua.graph.shape"
local switches = require "dnnlua.compile.switches"
local trace = require "dnnlua.graph.trace"

local build = {}

local NONE = {}

---For tests: fills new memory with NaN, so that reading what no kernel wrote cannot go unseen.
build.poisons = false

---@param buffer dnn.Tensor
---@param bytes number
function build.poison(buffer, bytes)
  if not build.poisons then return end
  local all = { buffer = buffer, dtype = "u8", shape = { bytes }, strides = { 1 } }
  core.write(core.view(all), ("\255"):rep(bytes --[[@as integer]]))
end

---@param blocks dnn.Block[] each with its buffer
---@param stored dnn.InMemory
---@param stand_ins? table<dnn.Tensor, dnn.Tensor> for the buffers
---@return fun(position: integer): dnn.Locate
local function locator(blocks, stored, stand_ins)
  local lives = {} -- A value that is recomputed has several.
  for _, block in ipairs(blocks) do
    lives[block.home] = lives[block.home] or {}
    table.insert(lives[block.home], block)
  end
  local function find(home, position)
    for _, block in ipairs(lives[home] or {}) do
      if block.first <= position and position <= block.last then return block end
    end
    return { buffer = home.buffer, offset = home.buffer_offset }
  end
  return function(position)
    return function(value)
      local root, strides, offset = value:layout()
      local place = find(plan.home(root), position)
      return {
        buffer = stand_ins and stand_ins[place.buffer] or place.buffer,
        offset = (place.offset or 0) + offset * shapes.BYTES[value.dtype],
        dtype = stored[root] or value.dtype,
        shape = value.shape,
        strides = strides,
      }
    end
  end
end

---@param blocks dnn.Block[]
---@param arena dnn.Tensor
---@param bytes integer
local function place_in_arena(blocks, arena, bytes)
  core.reserve(arena, bytes)
  build.poison(arena, math.max(bytes, 1))
  for _, block in ipairs(blocks) do
    block.buffer = arena
  end
end

---Turns a value that now has lasting memory into a buffer, and lets go of its inputs.
---@param value dnn.Value
---@param buffer dnn.Tensor
local function settle(value, buffer)
  value.kind, value.buffer, value.inputs = "buffer", buffer, NONE
  value.fn, value.base, value.target, value.strides = nil, nil, nil, nil
  value.is_lane_fold = nil
end

---@param device dnn.Device
---@param allocation dnn.Allocation
---@return dnn.Tensor
local function allocate(device, allocation)
  local buffer = core.empty(device, allocation.dtype, allocation.shape)
  if build.poisons then
    build.poison(buffer, shapes.count(allocation.shape) * shapes.BYTES[allocation.dtype])
  end
  return buffer
end

---Lists the tensors that a program needs, and gives each block its position among those.
---@param blocks dnn.Block[]
---@param is_kept fun(home: dnn.Value): boolean?
---@param places table<dnn.Value, integer>
---@return dnn.Allocation[]
---@return table<dnn.Block, integer> positions
local function list_allocations(blocks, is_kept, places)
  local allocations, positions, temporary = {}, {}, {}
  for _, block in ipairs(blocks) do
    local home = block.home
    if is_kept(home) then
      table.insert(allocations, { dtype = home.dtype, shape = home.shape, place = places[home] })
      positions[block] = #allocations
    else
      table.insert(temporary, block)
    end
  end
  if temporary[1] then
    table.insert(allocations, { dtype = "u8", shape = { math.max(plan.pack(temporary), 1) } })
  end
  for _, block in ipairs(temporary) do
    positions[block] = #allocations
  end
  return allocations, positions
end

---Runs the passes for an eager graph.
---@param device dnn.Device
---@param outputs dnn.Value[]
---@param keep_all? boolean
---@param values dnn.Value[] as `eager.describe` lists them
---@param buffers dnn.Tensor[] likewise; it gains the first run's allocations
---@return dnn.EagerProgram
local function prepare(device, outputs, keep_all, values, buffers)
  local graph = prune(outputs)
  local stored = materialise(graph, outputs)
  local kernels = fuse(graph, stored)
  local blocks, is_output, places, stores = plan.blocks(kernels, outputs, stored), {}, {}, {}
  for _, output in ipairs(outputs) do
    is_output[plan.home(output)] = true
  end
  for place, value in ipairs(values) do
    places[value] = place
  end
  for _, value in ipairs(graph.values) do
    if value.base then table.insert(stores, places[value]) end
  end
  local allocations, positions = list_allocations(
    blocks,
    function(home) return keep_all or is_output[home] end,
    places
  )
  local given, stand_ins, stand_in_for = #buffers, {}, {}
  for i, allocation in ipairs(allocations) do
    buffers[given + i] = allocate(device, allocation)
  end
  for i, buffer in ipairs(buffers) do
    stand_ins[i] = core.stand_in(buffer)
    stand_in_for[buffer] = stand_ins[i]
  end
  for block, position in pairs(positions) do
    block.buffer = buffers[given + position]
  end
  local steps = emit.steps(kernels, stored, locator(blocks, stored, stand_in_for))
  local program = core.program(device, steps, budget.eager_workspace(device, kernels))
  return { program = program, stand_ins = stand_ins, allocations = allocations, stores = stores }
end

---Computes values eagerly. They become buffers.
---@param device dnn.Device
---@param outputs dnn.Value[] none of them a view
---@param keep_all? boolean also keep what was stored on the way, since backward may want it
function build.now(device, outputs, keep_all)
  local key, values, buffers, others = eager.describe { outputs, keep_all }
  local prepared, given = eager.find(device, key), #buffers
  if prepared then
    for i = 1, #prepared.allocations do
      buffers[given + i] = allocate(device, prepared.allocations[i])
    end
  else
    prepared = prepare(device, outputs, keep_all, values, buffers)
    prepared.others = others
    eager.keep(device, key, prepared)
  end
  core.run_on(prepared.program, prepared.stand_ins, buffers)
  trace.note { prepared = prepared, buffers = buffers }
  for i = 1, #prepared.allocations do
    local place = prepared.allocations[i].place
    if place then settle(values[place], buffers[given + i]) end
  end
  for i = 1, #prepared.stores do -- a base comes before the values that overwrite it
    local value = values[prepared.stores[i]]
    local base = value.base --[[@as dnn.Value]]
    if base.buffer then
      base.superseded = "done"
      settle(value, base.buffer)
    end
  end
end

-- Programs on one device never run at the same time and keep nothing in their arena, so they share
-- it. It lives as long as one of them does.
---@type table<dnn.Device, dnn.Tensor>
local arenas = setmetatable({}, { __mode = "v" })

---@class dnn.Build
---@field program dnn.core.Program
---@field steps table[]
---@field kernels dnn.Kernel[] one for each step
---@field stored dnn.InMemory
---@field blocks dnn.Block[]
---@field memory dnn.MemoryPlan
---@field arena dnn.Tensor
---@field slot fun(value: dnn.Value): dnn.Tensor? an input's or output's memory, if it is used

---Timings, and so the choice of kernels, differ from run to run.
---@param wishes dnn.CompileOptions
---@return boolean
function build.is_tuned(wishes) return wishes.tune ~= false and not wishes.deterministic end

---Builds a tuned program to run many times, unless it does not fit.
---@param device dnn.Device
---@param outputs dnn.Value[]
---@param effects dnn.Value[] stores and calls that must happen
---@param wishes dnn.CompileOptions
---@return dnn.Build?
---@return dnn.MemoryPlan
function build.reusable(device, outputs, effects, wishes)
  local roots = table.move(effects, 1, #effects, #outputs + 1, { table.unpack(outputs) })
  local graph = prune(roots)
  local attaches = attach.is_possible(device)
  if attaches and affine(device, graph) then graph = prune(roots) end
  if concatenate(graph) then graph = prune(roots) end
  local stored = materialise(graph, outputs, device)
  local fused = fuse(graph, stored)
  if attaches then
    fused = epilogues.attach(device, fused, outputs, stored)
    prologues.spare(device, fused, outputs, stored)
  end
  local arena = arenas[device] or core.empty(device, "u8", { 1 })
  local kernels, blocks, memory =
    budget.fit(device, exchange.hasten(fused), outputs, stored, wishes, core.reserve(arena, 0))
  if memory.needed > memory.limit then return nil, memory end
  arenas[device] = arena
  place_in_arena(blocks, arena, memory.arena)
  local locate_at = locator(blocks, stored)
  local steps = emit.steps(kernels, stored, locate_at)
  local program = core.program(device, steps, {
    tune = build.is_tuned(wishes),
    deterministic = wishes.deterministic,
    workspace = memory.workspace // memory.streams,
    spare = budget.spare(memory.limit - memory.needed) // memory.streams,
    kernel = switches.kernel,
  })
  budget.settle(memory, program:workspace())
  return {
    program = program,
    stored = stored,
    steps = steps,
    kernels = kernels,
    blocks = blocks,
    memory = memory,
    arena = arena,
    slot = function(value)
      local view = locate_at(value.kind == "input" and 0 or #kernels + 1)(value)
      return view.buffer and core.view(view)
    end,
  },
    memory
end

return build
