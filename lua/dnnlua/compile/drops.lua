-- A value that waits long between two uses, as activations wait for backward, can be dropped after
-- the first and computed again before the second. This finds such values, and schedules the kernels
-- that restore them. Those may need other dropped values, so whole blocks can come to be rerun.
local Uses = require "dnnlua.compile.uses"
local attach = require "dnnlua.compile.attach"
local exchange = require "dnnlua.compile.exchange"
local expressions = require "dnnlua.graph.expression"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"

local drops = {}

-- Work is counted in bytes moved. A GPU does about this much arithmetic in the time of one.
local FLOPS_PER_BYTE = 200

---@class dnn.Drop
---@field value dnn.Value
---@field bytes number
---@field after integer the position of its last use before the wait
---@field kernel dnn.Kernel computes it again
---@field is_fleeting? boolean it is dropped again whenever it was only needed to restore another

---@param kernel dnn.Kernel
---@param stored dnn.InMemory
---@return number
function drops.work_of(kernel, stored)
  if kernel.work then return kernel.work end
  local bytes, flops, seen, call = 0, 0, {}, kernel.call
  for _, list in ipairs { kernel.reads, kernel.results } do
    for _, value in ipairs(list) do
      if not seen[value] then bytes = bytes + expressions.bytes(value, stored) end
      seen[value] = true
    end
  end
  if call and (call.step.kind == "matmul" or call.step.kind:find "^conv") then
    -- Each of the three operands lacks one of the product's three extents.
    local a, b, c = table.unpack(call.operands --[[@as dnn.Value[] ]])
    local taps = call.step.window and shapes.count(call.step.window.size) / call.step.window.groups
    flops = 2 * math.sqrt((taps or 1) * a:count() * b:count() * c:count())
  end
  kernel.work = math.max(bytes, flops / FLOPS_PER_BYTE)
  return kernel.work
end

---@param writer dnn.Kernel a call's
---@param stored dnn.InMemory
---@return dnn.Kernel
local function call_alone(writer, stored)
  local kernel, loads = attach.with_prologues(writer.call, stored)
  kernel.results, kernel.reads = { writer.call.results[1] }, {}
  for i, load in ipairs(loads) do
    kernel.reads[i] = load:root()
  end
  return kernel
end

---A kernel that computes `value` again, if there can be one. Where a call's own result has no
---memory, that takes the call with its whole epilogue.
---@param value dnn.Value
---@param writer dnn.Kernel
---@param stored dnn.InMemory
---@return dnn.Kernel?
local function repeat_of(value, writer, stored)
  if exchange.is_sum(writer) then return nil end -- The other ranks might not repeat it.
  local kernel
  if value == writer.replacement then
    kernel = options.merge(writer, {})
  elseif value.kind == "result" and not value.base and #writer.call.results == 1 then
    kernel = call_alone(writer, stored)
  elseif value.kind == "map" and not writer.replacement then
    kernel = attach.sweep_alone(value, stored)
  else
    return nil
  end
  kernel.repeats = {}
  for _, result in ipairs(kernel.results) do
    kernel.repeats[result] = true
  end
  return kernel
end

---@param uses dnn.Uses
---@param kernel dnn.Kernel
---@param position integer
---@return boolean
local function can_run_at(uses, kernel, position)
  for _, result in ipairs(kernel.results) do
    if uses:must_stay(result) then return false end
  end
  return uses:last_until(kernel.reads, position)
end

---All the drops that are possible, in order of bytes freed for the work.
---@param kernels dnn.Kernel[]
---@param outputs dnn.Value[]
---@param stored dnn.InMemory
---@return dnn.Drop[]
function drops.find(kernels, outputs, stored)
  local found, uses = {}, Uses.new(kernels, outputs)
  for _, writer in ipairs(kernels) do
    for _, value in ipairs(writer.results) do
      local readers, after = uses:late_readers(value)
      local kernel = after and repeat_of(value, writer, stored)
      if kernel and can_run_at(uses, kernel, readers[1].position) then
        found[#found + 1] = {
          value = value,
          bytes = expressions.bytes(value, stored),
          after = after,
          kernel = kernel,
        }
      end
    end
  end
  table.sort(found, function(a, b)
    local a_gain = a.bytes / drops.work_of(a.kernel, stored)
    local b_gain = b.bytes / drops.work_of(b.kernel, stored)
    if a_gain ~= b_gain then return a_gain > b_gain end
    return a.value.id < b.value.id
  end)
  return found
end

---@param list dnn.Value[]
---@param value dnn.Value
---@return boolean
local function holds(list, value)
  for _, entry in ipairs(list) do
    if entry == value then return true end
  end
  return false
end

---@param a dnn.Value[]
---@param b dnn.Value[]
---@return dnn.Value[]
local function joined(a, b) return table.move(b, 1, #b, #a + 1, table.move(a, 1, #a, 1, {})) end

---Whether a sweep or an epilogue reads all that `again` does anyway, and has room to write its
---result too.
---@param kernel dnn.Kernel
---@param again dnn.Kernel
---@return boolean
local function can_carry(kernel, again)
  local sweep = kernel.epilogue or kernel
  if
    sweep.call
    or again.call
    or sweep.wide ~= again.wide
    or not expressions.walk_alike(sweep.results[1], again.results[1])
  then
    return false
  end
  for _, read in ipairs(again.reads) do
    if not holds(sweep.reads, read) or holds(kernel.results, read) then return false end
  end
  return not holds(kernel.reads, again.results[1])
    and sweep.operands + again.operands <= expressions.MOST_OPERANDS
    and sweep.instructions + again.instructions <= expressions.MOST_INSTRUCTIONS
end

---@param kernel dnn.Kernel
---@param again dnn.Kernel
---@return dnn.Kernel
local function carrying(kernel, again)
  local results = joined(kernel.results, again.results)
  local both = options.merge(kernel, { results = results, repeats = again.repeats })
  both.work = nil
  if kernel.epilogue then both.epilogue = carrying(kernel.epilogue, again) end
  return both
end

---A filter's gradient is not needed until the update, and batch norm's backward soon reads what
---its input came from. Finds such a sweep, for which the call at `position` can wait.
---@param kernels dnn.Kernel[]
---@param position integer
---@param again dnn.Kernel
---@return integer?
local function find_carrier(kernels, position, again)
  local waiting = kernels[position]
  if not waiting.call or #waiting.results > 1 or waiting.results[1].base then return nil end
  if exchange.is_sum(waiting) then return nil end
  for later = position + 1, math.min(position + 2, #kernels) do
    local kernel = kernels[later]
    if holds(kernel.reads, waiting.results[1]) or holds(kernel.reads, again.results[1]) then
      return nil
    end
    for _, result in ipairs(kernel.results) do
      if result.base then return nil end
    end
    if can_carry(kernel, again) then return later end
  end
end

---The original kernels, with each dropped value computed again just before it is next needed.
---@param original dnn.Kernel[]
---@param chosen table<dnn.Value, dnn.Drop>
---@return dnn.Kernel[]
function drops.schedule(original, chosen)
  local kernels, restored, fleeting, position = {}, {}, {}, 1
  local function missing(value)
    local drop = chosen[value]
    return drop and drop.after < position and not restored[value] and drop or nil
  end
  local function add(kernel, is_repeat)
    for _, read in ipairs(kernel.reads) do
      local drop = missing(read)
      if drop and not holds(kernel.results, read) then
        restored[read], fleeting[read] = true, drop.is_fleeting
        -- Later passes tell kernels apart by identity, so none may be in the list twice.
        add(drop.is_fleeting and options.merge(drop.kernel) or drop.kernel, true)
      end
      -- It has to stay from here on, since what it comes from may now be overwritten.
      if not is_repeat then fleeting[read] = nil end
    end
    kernels[#kernels + 1] = kernel
  end
  while original[position] do
    local kernel, drop = original[position], nil
    for _, read in ipairs(kernel.reads) do
      drop = drop or missing(read)
    end
    local carrier = drop and find_carrier(original, position, drop.kernel)
    if drop and carrier then
      restored[drop.value] = true
      for between = position + 1, carrier - 1 do
        add(original[between])
      end
      add(carrying(original[carrier], drop.kernel))
    end
    add(kernel)
    for value in pairs(fleeting) do
      restored[value], fleeting[value] = nil, nil
    end
    position = (carrier or position) + 1
  end
  return kernels
end

return drops
