-- Wrong arguments for the bindings that deal with a terminal or with other processes. Unlike those
-- in arguments.lua, they are chosen so that only children of this script are started or signalled.
-- It must only not crash. With the argument "ranks" it is under a launcher, and starts MPI.
local core = require "dnnlua.core"

local closed_file = io.tmpfile()
closed_file:close()

-- None of these is a process's number.
-- stylua: ignore
local WRONG = table.pack(
  nil, false, {}, print, closed_file, io.stdin, core.placeholder(), core.open_device "cpu",
  core.open_device "dry:90", "", "x", "\0", ("y"):rep(128), ("y"):rep(5000), 0.5, 0 / 0, -math.huge,
  -(1 << 31), (1 << 32) + 15, 1 << 47, math.maxinteger, math.mininteger
)

local tried = 0

-- Calls `fn` with each argument from the `first` on wrong in turn, and hands `use` any result.
local function spoil(fn, first, use, ...)
  for place = first, select("#", ...) do
    for i = 1, WRONG.n do
      local arguments = table.pack(...)
      arguments[place], tried = WRONG[i], tried + 1
      print(tried, place, i)
      local ok, result = pcall(fn, table.unpack(arguments, 1, arguments.n))
      if ok and result and use then use(result) end
    end
  end
end

local function await(child)
  repeat
    core.sleep(0.001)
    local status = core.child_status(child)
    if status then return status end
  until false
end

local function try_processes()
  local function spawn(name, word) return core.spawn("./" .. name, word) end -- where there is none
  spoil(spawn, 1, await, "missing", "word")
  spoil(core.spawn, 2, await, "true", "word")
  spoil(core.sleep, 1, nil, 0)

  local child = assert(core.spawn("sleep", "60"))
  spoil(core.child_status, 1, nil, child)
  spoil(function(process) return core.send_signal(process, 0) end, 1, nil, child) -- sends nothing
  spoil(core.send_signal, 2, nil, child, 0)
  assert(not pcall(core.child_status, -1) and not pcall(core.child_status, (1 << 32) + child))
  core.send_signal(child, 9)
  assert(await(child) == 128 + 9, "a wrong signal was sent")
end

local function try_editor()
  local function use(editor)
    editor:remember "line"
    editor:read("> ", print)
  end
  local function use_and_close(editor)
    use(editor)
    getmetatable(editor).__gc(editor)
    assert(not pcall(editor.read, editor, "> ", print) and not pcall(editor.remember, editor, ""))
  end
  spoil(core.editor, 1, use_and_close, io.stdout, "history")

  assert(not pcall(core.editor, io.tmpfile()), "that could be closed under it")
  local editor = core.editor(io.stdout)
  spoil(editor.read, 1, nil, editor, "> ", print)
  spoil(editor.remember, 1, nil, editor, "line", "history")
end

local function try_ranks()
  for _, timeout in ipairs { false, "x", -1, 0 / 0 } do
    assert(not pcall(core.start_ranks, timeout))
  end
  spoil(core.gather, 1, nil, "bytes")
  spoil(core.invite, 1, nil, core.open_device "cpu")
  spoil(core.join, 1, nil, core.open_device "cpu", "invitation")
end

io.stdout:setvbuf "line"
if arg[1] == "ranks" then
  assert(core.start_ranks(120))
  spoil(core.start_ranks, 1, nil, 120)
else
  try_processes()
  try_editor()
end
try_ranks()
print(("\n%d calls"):format(tried))
