-- The colours of classes, for boxes and masks.
local palette = {}

---Light colours, whose hues are the golden angle apart.
---@param class integer
---@return integer[] levels of red, green and blue; none is 0
function palette.colour(class)
  local colour = {}
  for plane = 1, 3 do
    colour[plane] = math.floor(170 + 85 * math.cos(2.4 * class - plane * 2 * math.pi / 3))
  end
  return colour
end

return palette
