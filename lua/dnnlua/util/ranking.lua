-- Orders things by their scores.

---The places in a list, from that of the highest score down. Of equal scores the earlier comes
---first, which `table.sort` alone does not promise.
---@param scores number[] without NaN
---@return integer[]
return function(scores)
  local places = {}
  for i = 1, #scores do
    places[i] = i
  end
  local function is_before(a, b) return scores[a] > scores[b] or scores[a] == scores[b] and a < b end
  table.sort(places, is_before)
  return places
end
