-- Writes a layer's settings as they would be typed.
local options = require "dnnlua.util.options"

---@param value any
---@return string
local function spell(value)
  if type(value) == "table" then return "{ " .. table.concat(value, ", ") .. " }" end
  return type(value) == "number" and ("%g"):format(value) or ("%q"):format(value)
end

---The arguments, then the options that differ from their defaults.
---@param arguments any[]
---@param settings? table
---@param spec? table<string, dnn.OptionSpec>
---@return string
return function(arguments, settings, spec)
  local words = {}
  for i, argument in ipairs(arguments) do
    words[i] = spell(argument)
  end
  for _, name in ipairs(options.sorted_keys(settings or {})) do
    ---@cast settings -nil
    ---@cast spec -nil
    if settings[name] ~= spec[name][2] then
      words[#words + 1] = name .. " = " .. spell(settings[name])
    end
  end
  return table.concat(words, ", ")
end
