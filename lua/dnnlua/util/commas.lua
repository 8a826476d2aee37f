---A whole number as people read it: 25,557,032.
---@param number integer
---@return string
return function(number)
  local grouped = ("%d"):format(number):reverse():gsub("%d%d%d", "%0,")
  return (grouped:reverse():gsub("^(%-?),", "%1"))
end
