-- Makes a program fit in memory before any of it is allocated: first with a smaller workspace for
-- the libraries, then by recomputing.
local Recomputer = require "dnnlua.compile.recompute"
local core = require "dnnlua.core"
local devices = require "dnnlua.device"
local emit = require "dnnlua.compile.emit"
local exchange = require "dnnlua.compile.exchange"
local overlap = require "dnnlua.compile.overlap"
local plan = require "dnnlua.compile.plan"
local prologues = require "dnnlua.compile.prologues"

local budget = {}

local MIB = 1 << 20

---Values from this size on are recomputed even when memory is ample, if that costs only a write.
budget.LARGE = 48 * MIB

---Up to this size, a program's kernels are too small to fill a GPU one at a time.
budget.SMALL_ARENA = 256 * MIB

-- What `recompute = true` may add to a program's work.
local MOST_EXTRA_WORK = 0.3

-- A GPU's libraries need some of what is free for their code and graphs.
local RESERVE = 256 * MIB
local SMALL_WORKSPACE, EAGER_WORKSPACE, MOST_SPARE = 4 * MIB, 64 * MIB, 4096 * MIB

---@class dnn.MemoryWishes
---@field memory_limit? number bytes; by default all that is free
---@field recompute? boolean true: even if there is no need; false: never

---@class dnn.MemoryPlan Sizes are in bytes.
---@field tensors integer what is held outside the program, such as weights and their moments
---@field arena integer
---@field workspace integer the most that a library may ask for
---@field needed integer the sum of those
---@field limit number
---@field streams integer how many share the workspace; internal
---@field small_workspace boolean internal
---@field extra_work number the recomputing beyond the usual, as a part of the work; internal

---@param device dnn.Device
---@param wishes dnn.MemoryWishes
---@param shared integer the bytes of the arena that exists already
---@return dnn.MemoryPlan
local function take_stock(device, wishes, shared)
  local memory, is_gpu = device:memory(), devices.is_gpu(device)
  local available = memory.used + memory.cached + memory.free - (is_gpu and RESERVE or 0)
  return {
    tensors = memory.used - memory.workspace - shared,
    limit = math.min(wishes.memory_limit or math.huge, available),
    arena = 0,
    workspace = 0,
    needed = 0,
    small_workspace = false,
    extra_work = 0,
    streams = 1,
  }
end

---The CPU has one kernel for each call, so its workspace cannot be made smaller. oneDNN's
---convolutions, for example, copy their filters.
---@param device dnn.Device
---@param kernels dnn.Kernel[]
---@param stored dnn.InMemory
---@return integer bytes
local function least_workspace(device, kernels, stored)
  local most = 0
  if devices.is_gpu(device) then return most end
  for _, kernel in ipairs(kernels) do
    if kernel.call then
      most = math.max(most, core.workspace_of(device, emit.unplaced(kernel, stored)))
    end
  end
  return most
end

---What kernels may take beyond their workspace, where that makes them clearly faster. Half of what
---is free stays so, for the tensors and programs that come later.
---@param free number bytes
---@return integer bytes
function budget.spare(free) return math.floor(math.min(free / 2, MOST_SPARE)) end

---Counts the workspace that a program's kernels have turned out to take.
---@param memory dnn.MemoryPlan
---@param taken integer bytes
function budget.settle(memory, taken)
  local more = math.max(taken - memory.workspace, 0)
  memory.workspace, memory.needed = memory.workspace + more, memory.needed + more
end

---The workspace of a program that runs once. Asking what is free takes time, and only convolutions
---have a use for it.
---@param device dnn.Device
---@param kernels dnn.Kernel[]
---@return dnn.core.Wishes
function budget.eager_workspace(device, kernels)
  for _, kernel in ipairs(kernels) do
    if kernel.call and kernel.call.step.kind:find "^conv" and devices.is_gpu(device) then
      return { workspace = EAGER_WORKSPACE, spare = budget.spare(device:memory().free / 2) }
    end
  end
  return { workspace = EAGER_WORKSPACE }
end

---@param device dnn.Device
---@param kernels dnn.Kernel[]
---@param outputs dnn.Value[]
---@param stored dnn.InMemory
---@param wishes dnn.MemoryWishes
---@param shared integer the bytes of the arena that exists already
---@return dnn.Kernel[] kernels
---@return dnn.Block[] blocks with their offsets
---@return dnn.MemoryPlan memory it needs more than its limit, if nothing helped
function budget.fit(device, kernels, outputs, stored, wishes, shared)
  local recomputer, memory =
    Recomputer.new(kernels, outputs, stored), take_stock(device, wishes, shared)
  local least = wishes.memory_limit and least_workspace(device, kernels, stored) or 0
  local blocks, scheduled
  local function fits()
    if scheduled ~= recomputer.best.kernels then
      scheduled = recomputer.best.kernels
      kernels = prologues.attach(device, scheduled, outputs, stored)
    end
    if devices.is_gpu(device) then
      overlap(kernels, memory.streams == 1 and exchange.is_sum or nil)
    end
    blocks = plan.blocks(kernels, outputs, stored)
    memory.arena = plan.pack(blocks)
    local ample = math.max(32 * MIB, memory.arena // (2048 * MIB) * 16 * MIB)
    memory.workspace = math.max(memory.small_workspace and SMALL_WORKSPACE or ample, least)
    memory.needed = memory.tensors + memory.arena + memory.workspace
    return memory.needed <= memory.limit
  end

  if wishes.recompute ~= false then recomputer:drop_cheap(budget.LARGE) end
  local usual = recomputer.best.work
  if wishes.recompute then recomputer:drop_worthwhile(MOST_EXTRA_WORK) end
  if not fits() then
    collectgarbage() -- dead tensors count as held until then
    memory = take_stock(device, wishes, shared)
    memory.small_workspace = not fits()
  end
  -- The arena has gaps between its blocks, so a peak that seemed low enough may not be.
  local can_drop = wishes.recompute ~= false
  while memory.small_workspace and not fits() and can_drop do
    can_drop = recomputer:drop_until(recomputer.best.peak - (memory.needed - memory.limit))
  end
  -- Overlap keeps values alive longer, and gives the second stream half of the workspace.
  local is_saving = memory.small_workspace or wishes.recompute or recomputer.best.work > 0
  if devices.is_gpu(device) and memory.arena <= budget.SMALL_ARENA and not is_saving then
    memory.streams = 2
    if not fits() then
      memory.streams = 1
      fits()
    end
  end
  memory.extra_work = recomputer.best.work - usual
  return kernels, blocks, memory
end

return budget
