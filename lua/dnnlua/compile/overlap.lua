-- A small program's kernels leave most of a GPU idle. So those that nothing waits for until the
-- end, such as filters' gradients, are set aside: they run on a second stream, beside the rest.
-- In a large program, only the sums over the ranks are.

---@param kernels dnn.Kernel[]
---@return integer position of the update, or just past the last kernel
local function find_end(kernels)
  for position, kernel in ipairs(kernels) do
    if kernel.call and kernel.call.step.kind == "update" then return position end
  end
  return #kernels + 1
end

---Sets `aside_until` on such kernels, to the position before which they must be done.
---@param kernels dnn.Kernel[]
---@param may_go? fun(kernel: dnn.Kernel): boolean all may, by default
return function(kernels, may_go)
  local finish = find_end(kernels)
  -- What later kernels do to each value. Of a chain, only the last kernel goes aside, and the one
  -- before it if the last is a sweep; otherwise all would.
  local is_read, is_awaited, is_overwritten = {}, {}, {}
  for position = finish - 1, 1, -1 do
    local kernel, is_last = kernels[position], true
    local can_wait = not may_go or may_go(kernel)
    for _, result in ipairs(kernel.results) do
      can_wait = can_wait and not is_awaited[result] and not is_overwritten[result]
      is_last = is_last and not is_read[result]
    end
    for _, read in ipairs(kernel.reads) do
      can_wait = can_wait and not is_overwritten[read]
    end
    kernel.aside_until = can_wait and finish or nil
    for _, read in ipairs(kernel.reads) do
      is_read[read] = true
      is_awaited[read] = is_awaited[read] or not (can_wait and is_last and not kernel.call)
    end
    for _, result in ipairs(kernel.results) do
      if result.base then is_overwritten[result.base] = true end
    end
  end
end
