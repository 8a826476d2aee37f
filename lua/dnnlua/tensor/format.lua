-- Prints a tensor: a line that says what it is, then its numbers in aligned columns.
local devices = require "dnnlua.device"
local host = require "dnnlua.tensor.host"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

-- A tensor with more elements than WHOLE shows only EDGE entries at both ends of each dimension.
local WHOLE, EDGE, LINE = 1000, 3, 100
local GAP = "..."

---Nested lists of the numbers to show, with GAP where some are left out.
---@param tensor dnn.Tensor
---@param abridged boolean
---@return any
local function excerpt(tensor, abridged)
  if not abridged or tensor:dim() == 0 then return host.totable(tensor) end
  local list, size = {}, tensor:size(1)
  for i = 1, math.min(size, 2 * EDGE) do
    if i == EDGE + 1 and size > 2 * EDGE then list[#list + 1] = GAP end
    list[#list + 1] = excerpt(tensor[i <= EDGE and i or math.max(i, size - 2 * EDGE + i)], true)
  end
  return list
end

---@param item any
---@param numbers number[]
---@return number[] numbers
local function gather(item, numbers)
  if type(item) == "number" then numbers[#numbers + 1] = item end
  if type(item) ~= "table" then return numbers end
  for _, part in ipairs(item) do
    gather(part, numbers)
  end
  return numbers
end

---One notation for all the numbers, and one width.
---@param numbers number[]
---@return fun(number: number): string
local function choose_notation(numbers)
  local largest, are_whole = 0, true
  for _, number in ipairs(numbers) do
    if math.abs(number) < math.huge then
      largest, are_whole = math.max(largest, math.abs(number)), are_whole and number % 1 == 0
    end
  end
  local pattern = "%.4f"
  if are_whole and largest < 1e10 then
    pattern = "%.0f"
  elseif largest >= 1e6 or largest < 1e-2 then
    pattern = "%.4e"
  end
  local function spell(number) return number ~= number and "nan" or pattern:format(number) end
  local width = 0
  for _, number in ipairs(numbers) do
    width = math.max(width, #spell(number))
  end
  return function(number) return (" "):rep(width - #spell(number)) .. spell(number) end
end

---@param item any
---@param spell fun(number: number): string
---@param depth integer how many brackets are open
---@param rank integer
---@return string
local function lay_out(item, spell, depth, rank)
  if type(item) ~= "table" then return item == GAP and GAP or spell(item) end
  local indent, parts, column = (" "):rep(depth + 1), {}, depth + 1
  for i, entry in ipairs(item) do
    local text, breaks = lay_out(entry, spell, depth + 1, rank), math.min(rank - depth - 1, 2)
    if breaks == 0 and column + #text + 2 > LINE then breaks = 1 end
    if i > 1 then parts[#parts + 1] = breaks > 0 and "," .. ("\n"):rep(breaks) .. indent or ", " end
    parts[#parts + 1], column = text, (breaks > 0 and depth + 1 or column) + #text + 2
  end
  return "[" .. table.concat(parts) .. "]"
end

---@param tensor dnn.Tensor
---@return string
return function(tensor)
  local own = state.of(tensor)
  local kind = own.is_parameter and "parameter" or "tensor"
  local title = ("%s %s %s on %s"):format(kind, own.dtype, shapes.format(own.shape), own.device)
  if trace.active or own.cell.trace then return title .. ", traced" end
  local abridged = shapes.count(own.shape) > WHOLE
  -- Reading a GPU costs a wait each time, so it is read once.
  if abridged and devices.is_gpu(own.device) then
    tensor = state.transfer(tensor, devices.get "cpu")
  end
  local shown = excerpt(tensor, abridged)
  return title .. "\n" .. lay_out(shown, choose_notation(gather(shown, {})), 0, #own.shape)
end
