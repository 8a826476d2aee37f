-- HDF5 files, whose arrays have names such as "data/conv1/0".
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"

local hdf5 = {}

---@class dnn.Hdf5File
---@field path string
---@field package file dnn.core.Hdf5File
local File = {}
File.__index = File

local SIGNATURE, MATLAB_HEADER = "\x89HDF\r\n\x1a\n", 512
local KINDS = { u8 = "bytes", i32 = "integers", f32 = "floats" }
local DTYPES = { bytes = "u8", integers = "i32", floats = "f32" }
local MOST_ELEMENTS = 1 << 34

---@param path string
---@return boolean
function hdf5.recognises(path)
  if files.kind(path) ~= "file" then return false end
  local head = files.head(path, MATLAB_HEADER + #SIGNATURE)
  return head:sub(1, #SIGNATURE) == SIGNATURE or head:sub(MATLAB_HEADER + 1) == SIGNATURE
end

---@return string? reason why this build cannot read or write such files
function hdf5.obstacle()
  local file <close>, why = core.open_hdf5()
  return not file and why or nil
end

---@generic T
---@param path string
---@param result T?
---@param more any the cause, if there is no result
---@return T result
---@return any more
local function check(path, result, more)
  if result == nil then errors.raise("%s: %s", path, more) end
  return result, more
end

---@param path string
---@return dnn.Hdf5File file to be closed
function hdf5.open(path)
  files.refuse_empty(path)
  if not hdf5.recognises(path) then errors.raise("%s is not an HDF5 file", path) end
  return setmetatable({ path = path, file = (check(path, core.open_hdf5(path))) }, File)
end

function File:__close() local _ <close> = self.file end

---@return string[] names of all its groups and arrays
function File:names()
  local names = {}
  for name in check(self.path, self.file:names()):gmatch "[^\0]+" do
    names[#names + 1] = name
  end
  return names
end

---@param name string
---@return boolean
function File:has(name) return self.file:describe(name) ~= nil end

---@param name string
---@return boolean
function File:is_array(name) return DTYPES[select(2, self.file:describe(name))] ~= nil end

---@param name string of an array of numbers
---@return dnn.Shape
---@return "u8"|"i32"|"f32" dtype that suits it
function File:describe(name)
  local shape, kind = self.file:describe(name)
  if not shape then
    local names = table.concat(self:names(), '", "')
    errors.raise('%s has no array "%s"; it has "%s"', self.path, name, names)
  elseif not DTYPES[kind] then
    errors.raise('%s: "%s" is not an array of numbers in up to 8 dimensions', self.path, name)
  end
  ---@cast shape -nil
  local count = 1.0 -- an integer would wrap around
  for _, size in ipairs(shape) do
    count = count * size
  end
  if count < 1 or count > MOST_ELEMENTS then
    local problem = '%s: "%s" has %.0f elements, and must have from 1 to 2^34'
    errors.raise(problem, self.path, name, count)
  end
  return shape, DTYPES[kind]
end

---@param name string
---@param dtype "u8"|"i32"|"f32"
---@return dnn.Tensor elements on the CPU, in one dimension
---@return dnn.Shape
function File:elements(name, dtype)
  local shape = self:describe(name)
  return check(('%s, "%s"'):format(self.path, name), self.file:read(name, KINDS[dtype])), shape
end

---@param name string
---@param dtype "u8"|"i32"|"f32"
---@return dnn.Tensor on_cpu
function File:read(name, dtype)
  local elements, shape = self:elements(name, dtype)
  return elements:reshape(shape)
end

---@param name string
---@return string
function File:text(name)
  if select(2, self.file:describe(name)) ~= "text" then
    errors.raise('%s has no text "%s"', self.path, name)
  end
  return check(self.path, self.file:read(name, "text")):tobytes():match "^[^\0]*"
end

---@param path string
---@param fill fun(put: fun(name: string, value: dnn.Tensor|string)) tensors are u8, i32 or f32
function hdf5.write(path, fill)
  local file <close> = check(path, core.open_hdf5())
  fill(function(name, value)
    if type(value) ~= "string" then
      check(path, file:write(name, KINDS[value.dtype], value.shape, value:tobytes()))
    else
      check(path, file:write(name, "text", { #value + 1 }, value .. "\0"))
    end
  end)
  files.write(path, (check(path, file:bytes())))
end

return hdf5
