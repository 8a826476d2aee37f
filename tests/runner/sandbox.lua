-- A temporary folder in which a spec writes files and runs programs.
local lfs = require "lfs"
local shell = require "tests.runner.shell"

local Sandbox = {}
Sandbox.__index = Sandbox

function Sandbox.new()
  local folder = os.tmpname()
  assert(os.remove(folder) and lfs.mkdir(folder))
  return setmetatable({ folder = folder }, Sandbox)
end

function Sandbox:remove() os.execute(shell.quote("rm", "-rf", self.folder)) end

function Sandbox:write(name, text)
  local path = self.folder .. "/" .. name
  assert(os.execute(shell.quote("mkdir", "-p", path:match "^(.*)/")))
  local file <close> = assert(io.open(path, "w"))
  assert(file:write(text))
  return path
end

function Sandbox:read(name)
  local file <close> = assert(io.open(self.folder .. "/" .. name))
  return file:read "a"
end

-- Runs the words as a command, with `words.input` on its standard input.
function Sandbox:run(words)
  self:write(".in", words.input or "")
  local command = "cd %s && env -u DNNLUA_TRACEBACK -u DNNLUA_TEST_GPU %s <.in >.out 2>.err"
  local _, _, status =
    os.execute(command:format(shell.quote(self.folder), shell.quote(table.unpack(words))))
  return { status = status, out = self:read ".out", err = self:read ".err" }
end

return Sandbox
