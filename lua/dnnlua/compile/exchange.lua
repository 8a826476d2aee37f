-- Starts each sum over the ranks as soon as its terms are there, so that it can overlap the rest of
-- backward. The sums keep their order, which must be the same on every rank.
local exchange = {}

---@param kernel dnn.Kernel
---@return boolean
function exchange.is_sum(kernel) return kernel.call ~= nil and kernel.call.step.kind == "all_reduce" end

---The sums, and the sweeps that do nothing but prepare their terms.
---@param kernels dnn.Kernel[]
---@return table<dnn.Kernel, true>
local function find_urgent(kernels)
  local is_urgent, only_urgent_read = {}, {}
  for position = #kernels, 1, -1 do
    local kernel = kernels[position]
    local prepares = not kernel.call
    for _, result in ipairs(kernel.results) do
      prepares = prepares and only_urgent_read[result] == true and not result.base
    end
    is_urgent[kernel] = (prepares or exchange.is_sum(kernel)) or nil
    for _, read in ipairs(kernel.reads) do
      only_urgent_read[read] = only_urgent_read[read] ~= false and is_urgent[kernel] == true
    end
  end
  return is_urgent
end

---@param kernels dnn.Kernel[]
---@return dnn.Kernel[]
function exchange.hasten(kernels)
  local is_urgent = find_urgent(kernels)
  if not next(is_urgent) then return kernels end
  -- A kernel's place is the position of the last one before it that stays where it is.
  local place_of, at_place, last_sum, ordered = {}, {}, 0, {}
  for position, kernel in ipairs(kernels) do
    local place = position
    if is_urgent[kernel] then place = exchange.is_sum(kernel) and last_sum or 0 end
    for _, read in ipairs(kernel.reads) do
      place = math.max(place, place_of[read] or 0)
    end
    for _, result in ipairs(kernel.results) do
      place_of[result] = place
    end
    if exchange.is_sum(kernel) then last_sum = place end
    at_place[place] = at_place[place] or {}
    table.insert(at_place[place], kernel)
  end
  for place = 0, #kernels do
    for _, kernel in ipairs(at_place[place] or {}) do
      ordered[#ordered + 1], kernel.position = kernel, #ordered + 1
    end
  end
  return ordered
end

return exchange
