-- Types into dnnlua on a real pseudo-terminal, which util-linux's `script` provides.
local core = require "dnnlua.core"
local shell = require "tests.runner.shell"

local Terminal = {}
Terminal.__index = Terminal

local PATIENCE_SECONDS = 120

Terminal.is_available = os.execute "script --version >/dev/null 2>&1"

-- The sandbox is the working folder and the home. `words` may begin with NAME=VALUE.
function Terminal.open(box, words)
  box:write("screen", "")
  local command = shell.quote("exec", "env", table.unpack(words))
  local keyboard = io.popen(
    ("cd %s && env -u XDG_STATE_HOME -u NO_COLOR -u COLORTERM -u DNNLUA_TRACEBACK %s >screen 2>&1"):format(
      shell.quote(box.folder),
      shell.quote(
        "HOME=" .. box.folder,
        "SHELL=/bin/sh",
        "TERM=xterm",
        "timeout",
        2 * PATIENCE_SECONDS,
        "script",
        "-qefc",
        command,
        "/dev/null"
      )
    ),
    "w"
  )
  return setmetatable({ box = box, keyboard = assert(keyboard), seen = 0 }, Terminal)
end

function Terminal:type(keys) assert(self.keyboard:write(keys):flush()) end

-- Waits for a pattern to appear after the last one, and returns all that came up to its end.
function Terminal:await(pattern)
  local deadline = core.clock() + PATIENCE_SECONDS
  while true do
    local fresh = self.box:read("screen"):gsub("\r", ""):sub(self.seen + 1)
    local _, last = fresh:find(pattern)
    if last then
      self.seen = self.seen + last
      return fresh:sub(1, last)
    end
    if core.clock() > deadline then
      error(("%q never appeared in:\n%s"):format(pattern, fresh), 2)
    end
    os.execute "sleep 0.02"
  end
end

-- Types keys and Enter, and returns what is printed before the next prompt, without its timing.
function Terminal:enter(keys)
  self:type(keys .. "\r")
  return (self:await("\n>>? "):match("\n(.-)\n?>>? $"):gsub("\n?%[[%d.]+ s%]$", ""))
end

-- Returns the exit status.
function Terminal:close()
  if io.type(self.keyboard) == "file" then self.status = select(3, self.keyboard:close()) end
  return self.status
end

return Terminal
