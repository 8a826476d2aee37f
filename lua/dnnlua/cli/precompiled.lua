-- Keeps the library's bytecode in the cache, since compiling it would be most of a short command's
-- time. A module's bytecode is used only if its source still has the same checksum.
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local lfs = require "lfs"
local library = require "dnnlua.util.library"
local scope = require "dnnlua.util.scope"

-- The file is a checksum, and then each module's name, its source's checksum and its bytecode.
local CHECKSUM, ENTRY = "<I4", "<s2I4s4"

---@alias dnn.cli.Bytecode table<string, { checksum: integer, code: string }> by the modules' names

---Whether only this user can have written a file. A group with the user's number is theirs alone.
---@param facts table its attributes
---@return boolean
local function is_private(facts)
  local group, others = facts.permissions:match "^....(.)..(.)"
  if facts.uid ~= lfs.attributes("/proc/self", "uid") or others == "w" then return false end
  return group ~= "w" or facts.gid == facts.uid
end

---Bytecode runs unchecked, so it is taken only whole, and only from a private file.
---@param path string
---@return dnn.cli.Bytecode
local function read(path)
  local facts, modules = lfs.symlinkattributes(path), {}
  if not (facts and facts.mode == "file" and is_private(facts)) then return modules end
  local file <close> = io.open(path, "rb")
  if not file then return modules end
  local checksum, entries = file:read(CHECKSUM:packsize(), facts.size)
  if not entries or checksum ~= CHECKSUM:pack(core.crc32(entries)) then return modules end
  local at = 1
  while at <= #entries do
    local name, of_source, code, after = ENTRY:unpack(entries, at)
    modules[name], at = { checksum = of_source, code = code }, after
  end
  return modules
end

---@param path string
---@param modules dnn.cli.Bytecode
local function write(path, modules)
  local entries = {}
  for name, module in pairs(modules) do
    table.insert(entries, ENTRY:pack(name, module.checksum, module.code))
  end
  local all = table.concat(entries)
  files.make_folder(files.parent(path))
  files.write(path, CHECKSUM:pack(core.crc32(all)) .. all, true)
end

---@param name string of a module
---@return string? source if the module is the library's
---@return string? path
local function find_source(name)
  local inner = (name .. "."):match "^dnnlua%.(.*)"
  if not inner then return nil end
  local folder = library.FOLDER .. inner:gsub("%.", "/")
  for _, path in ipairs { folder:sub(1, -2) .. ".lua", folder .. "init.lua" } do
    local file <close> = io.open(path, "rb")
    if file then return file:read "a", path end
  end
  return nil
end

---Requires one of the library's modules, with the cache's help for it and for all that it requires.
---@param module_name string
---@return any
return function(module_name)
  local folder = core.cache_folder()
  if not folder then return (require(module_name)) end
  local cache = ("%s/bytecode/%08x"):format(folder, core.crc32(library.FOLDER))
  local modules, is_outdated = read(cache), false
  local function search(name)
    local source, path = find_source(name)
    if not source then return nil end
    local known, checksum = modules[name], core.crc32(source)
    local chunk = known and known.checksum == checksum and load(known.code, name, "b")
    if chunk then return chunk, path end
    chunk = assert(load(source, "@" .. path, "t"))
    modules[name], is_outdated = { checksum = checksum, code = string.dump(chunk) }, true
    return chunk, path
  end
  table.insert(package.searchers, 2, search)
  collectgarbage "stop" -- Nearly all that loading makes will stay.
  local _ <close> = scope.defer(function()
    collectgarbage "restart"
    table.remove(package.searchers, 2)
  end)
  local module = require(module_name)
  if is_outdated then errors.try(write, cache, modules) end
  return module
end
