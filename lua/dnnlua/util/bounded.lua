-- A table for remembered results whose keys may never stop coming. It forgets them all when it is
-- full, so that a look-up, which eager ops make on every call, stays a plain index.

---@param most integer how many keys it holds
---@return table
return function(most)
  local count = 0
  return setmetatable({}, {
    __newindex = function(self, key, value)
      if count == most then
        for old in pairs(self) do
          self[old] = nil
        end
        count = 0
      end
      count = count + 1
      rawset(self, key, value)
    end,
  })
end
