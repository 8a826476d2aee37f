local errors = require "dnnlua.util.errors"

---Refuses a file from a later release, which could only be misread.
---@param file string
---@param version any as the file has it
---@param latest integer that this release writes
return function(file, version, latest)
  if type(version) ~= "number" or version <= latest then return end
  local message = "%s has format version %s, and this dnnlua reads up to %d; update dnnlua"
  errors.raise(message, file, version, latest)
end
