-- What is wrong with the message that refused a file, if anything is.
return function(message, file)
  local text = tostring(message):gsub("%c", " "):sub(1, 300)
  if type(message) ~= "string" or message:find "%.lua:%d+: " or message:find "bad argument" then
    return "it is Lua's own error: " .. text
  end
  if #message > 4096 then return "it is too long to read: " .. text end
  return not message:find(file, 1, true) and "it does not name the file: " .. text or nil
end
