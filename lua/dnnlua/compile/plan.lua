-- Places values in one arena, where two may overlap if they are never alive together.
local Occupancy = require "dnnlua.compile.occupancy"
local expressions = require "dnnlua.graph.expression"

local plan = {}

local ALIGNMENT = 256

---The value that first had the memory which this one is in.
---@param value dnn.Value
---@return dnn.Value
function plan.home(value)
  value = value:root()
  while value.base do
    value = value.base --[[@as dnn.Value]]
  end
  return value.inside or value
end

---@param home dnn.Value
---@param stored dnn.InMemory
---@return integer
local function block_bytes(home, stored)
  return math.ceil(expressions.bytes(home, stored) / ALIGNMENT) * ALIGNMENT
end

---@class dnn.Block
---@field home dnn.Value
---@field bytes integer
---@field first integer the position of the first kernel that needs it
---@field last integer
---@field offset? integer
---@field buffer? dnn.Tensor

---The memory that the kernels need beyond existing buffers.
---@param kernels dnn.Kernel[]
---@param outputs dnn.Value[]
---@param stored dnn.InMemory
---@return dnn.Block[]
function plan.blocks(kernels, outputs, stored)
  local blocks, by_home = {}, {}
  local function use(values, position, last)
    for _, value in ipairs(values) do
      local home = plan.home(value)
      if not by_home[home] and not home.buffer then
        by_home[home] = {
          home = home,
          bytes = block_bytes(home, stored),
          first = home.kind == "input" and 0 or position,
          last = position,
        }
        blocks[#blocks + 1] = by_home[home]
      end
      if by_home[home] then by_home[home].last = math.max(by_home[home].last, last or position) end
    end
  end
  for position, kernel in ipairs(kernels) do
    for value in pairs(kernel.repeats or {}) do
      by_home[value] = nil -- it starts a new life, in a new block
    end
    use(kernel.reads, position, kernel.aside_until)
    use(kernel.results, position, kernel.aside_until)
  end
  use(outputs, #kernels + 1)
  return blocks
end

---Makes a function that sums `plan.blocks` at each position, on one stream. It is for trying
---thousands of schedules of the same kernels, so it remembers what each one touches.
---@param outputs dnn.Value[]
---@param stored dnn.InMemory
---@return fun(kernels: dnn.Kernel[]): integer[]
function plan.gauge(outputs, stored)
  local ending, touched = { reads = outputs, results = {} }, setmetatable({}, { __mode = "k" })
  local function sizes_of(kernel)
    local sizes = {}
    for _, values in ipairs { kernel.reads, kernel.results } do
      for _, value in ipairs(values) do
        local home = plan.home(value)
        if not home.buffer then sizes[home] = block_bytes(home, stored) end
      end
    end
    touched[kernel] = sizes
    return sizes
  end
  return function(kernels)
    local change, last = { 0 }, {}
    for position = 1, #kernels + 1 do
      local kernel, ends = kernels[position] or ending, 0
      for home, bytes in pairs(touched[kernel] or sizes_of(kernel)) do
        -- Each use extends a life from the use before it, unless it starts one.
        local is_repeat = kernel.repeats and kernel.repeats[home]
        local since = not is_repeat and (last[home] or home.kind == "input" and 0) or position - 1
        change[since + 1], last[home], ends = change[since + 1] + bytes, position, ends + bytes
      end
      change[position + 1] = -ends
    end
    local alive = {}
    for position = 1, #kernels do
      alive[position] = (alive[position - 1] or 0) + change[position]
    end
    return alive
  end
end

---Gives each block the lowest offset that is free during its life, largest blocks first.
---@param blocks dnn.Block[]
---@return integer bytes the arena's size
function plan.pack(blocks)
  table.sort(blocks, function(a, b)
    if a.bytes ~= b.bytes then return a.bytes > b.bytes end
    return a.home.id < b.home.id or a.home == b.home and a.first < b.first
  end)
  local last, size = 0, 0
  for _, block in ipairs(blocks) do
    last = math.max(last, block.last)
  end
  local arena = Occupancy.new(last)
  for _, block in ipairs(blocks) do
    block.offset = arena:take(block.first, block.last, block.bytes)
    size = math.max(size, block.offset + block.bytes)
  end
  return size
end

return plan
