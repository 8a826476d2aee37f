-- Runs other programs, with words that the shell takes as they are.
local shell = {}

---A command line in which each "%s" stands for one of the words.
---@param command string
---@param ... string
---@return string
function shell.line(command, ...)
  local words = {}
  for i, word in ipairs { ... } do
    words[i] = "'" .. word:gsub("'", [['\'']]) .. "'"
  end
  return command:format(table.unpack(words))
end

---Runs such a line, and reads all that it prints.
---@param line string
---@return string? output nil if it failed
---@return string? complaint
function shell.run(line)
  local pipe = assert(io.popen(("{ %s; } 2>&1"):format(line)))
  local output = pipe:read("a"):gsub("%s+$", "")
  if pipe:close() then return output end
  return nil, output
end

return shell
