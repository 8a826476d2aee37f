-- Which bytes of an arena are taken at which times. It is a segment tree over the kernels'
-- positions, so a search meets only what is alive with a block, and that as a few merged ranges.

---Disjoint ranges of bytes in rising order, as start, finish, start, finish and so on.
---@alias dnn.Ranges integer[]

---@class dnn.Occupancy
---@field package leaves integer
---@field package throughout table<integer, dnn.Ranges> by node: taken for all of its time
---@field package at_times table<integer, dnn.Ranges> by node: taken for some of its time
local Occupancy = {}
Occupancy.__index = Occupancy

---@param last integer the latest position; the earliest is 0
---@return dnn.Occupancy
function Occupancy.new(last)
  local leaves = 1
  while leaves <= last do
    leaves = leaves * 2
  end
  return setmetatable({ leaves = leaves, throughout = {}, at_times = {} }, Occupancy)
end

---@param ranges dnn.Ranges
---@param byte integer
---@return integer at the start of the first range that finishes after `byte`, or just past the end
local function first_after(ranges, byte)
  local low, high = 1, #ranges // 2 + 1
  while low < high do
    local middle = (low + high) // 2
    if ranges[2 * middle] > byte then
      high = middle
    else
      low = middle + 1
    end
  end
  return 2 * low - 1
end

---@param by_node table<integer, dnn.Ranges>
---@param node integer
---@param start integer
---@param finish integer
local function add(by_node, node, start, finish)
  local ranges = by_node[node] or {}
  local at, count = first_after(ranges, start - 1), #ranges
  if at < count and ranges[at] <= start and finish <= ranges[at + 1] then return end
  local beyond = at
  while beyond < count and ranges[beyond] <= finish do
    start, finish = math.min(start, ranges[beyond]), math.max(finish, ranges[beyond + 1])
    beyond = beyond + 2
  end
  local shift = at + 2 - beyond -- the move's tail is nil, which shortens the list
  if shift ~= 0 then table.move(ranges, beyond, count + math.max(-shift, 0), at + 2) end
  by_node[node], ranges[at], ranges[at + 1] = ranges, start, finish
end

---The nodes that make up a stretch of time, and those that hold only a part of it.
---@param first integer
---@param last integer
---@return integer[] within
---@return integer[] above
---@package
function Occupancy:nodes(first, last)
  local within, above = {}, {}
  local function visit(node, low, high)
    if low > last or high < first then return end
    if low >= first and high <= last then return table.insert(within, node) end
    table.insert(above, node)
    visit(2 * node, low, (low + high) // 2)
    visit(2 * node + 1, (low + high) // 2 + 1, high)
  end
  visit(1, 0, self.leaves - 1)
  return within, above
end

---@param lists dnn.Ranges[]
---@param bytes integer
---@return integer offset the lowest at which so many bytes are free in all the lists
local function lowest_gap(lists, bytes)
  local offset, is_settled = 0, false
  while not is_settled do
    is_settled = true
    for _, ranges in ipairs(lists) do
      local at = first_after(ranges, offset)
      while ranges[at] and ranges[at] < offset + bytes do
        offset, at, is_settled = ranges[at + 1], at + 2, false
      end
    end
  end
  return offset
end

---Takes the lowest bytes that are free from one position to another.
---@param first integer
---@param last integer
---@param bytes integer
---@return integer offset
function Occupancy:take(first, last, bytes)
  local lists, within, above = {}, self:nodes(first, last)
  for _, node in ipairs(above) do
    lists[#lists + 1] = self.throughout[node]
  end
  for _, node in ipairs(within) do
    lists[#lists + 1] = self.at_times[node]
  end
  local offset = lowest_gap(lists, bytes)
  for _, node in ipairs(above) do
    add(self.at_times, node, offset, offset + bytes)
  end
  for _, node in ipairs(within) do
    add(self.at_times, node, offset, offset + bytes)
    add(self.throughout, node, offset, offset + bytes)
  end
  return offset
end

return Occupancy
