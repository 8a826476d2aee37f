-- Where downloads go when their cache cannot take them.
local core = require "dnnlua.core"
local files = require "dnnlua.util.files"
local lfs = require "lfs"

local cache = {}

-- Each is removed when the program ends.
local stand_ins = {}

---Makes the folder if need be.
---@param folder string
---@return boolean
function cache.is_writable(folder)
  local draft = ("%s/.%x"):format(folder, core.clock() * 1e9 // 1)
  return pcall(files.make_folder, draft) and lfs.rmdir(draft) == true
end

---The folder if it can be written, or else a temporary one.
---@param folder string
---@return string
function cache.writable(folder)
  if not stand_ins[folder] and cache.is_writable(folder) then return folder end
  if not stand_ins[folder] then
    local path = os.tmpname()
    assert(os.remove(path) and lfs.mkdir(path))
    stand_ins[folder] = setmetatable({ path }, { __gc = function() files.remove_tree(path) end })
    io.stderr:write("dnnlua: ", folder, " cannot be written, so downloads will not be kept\n")
  end
  return stand_ins[folder][1]
end

return cache
