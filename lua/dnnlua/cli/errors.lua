-- Turns an error into what the user reads: the message, and the user's own frames if they help.
local failure_of = require("dnnlua.util.errors").failure
local hint = require "dnnlua.cli.hints"
local library = require "dnnlua.util.library"

local errors = {}

local PLACE = "^([^\n:]+:%d+): " -- what Lua puts before a message
local MOST_FRAMES = 12
local DEEPEST_LEVEL = 300 -- after a stack overflow, a walk to the bottom takes minutes

---@param problem any
---@return string
local function message_of(problem)
  local metatable = debug.getmetatable(problem)
  if type(problem) == "string" or type(problem) == "number" or (metatable or {}).__tostring then
    return tostring(problem)
  end
  return ("an error was raised with a %s for its message"):format(type(problem))
end

---Whether a message starts with a place in running code, and not in a file such as "net.cfg:3: ".
---@param message string
---@return boolean
local function has_lua_place(message)
  local file = message:match "^([^\n:]+):%d+: "
  if not file then return false end
  for level = 1, DEEPEST_LEVEL do
    local frame = debug.getinfo(level, "S")
    if not frame then break end
    if frame.short_src == file then return true end
  end
  return false
end

---Whether the message is complete as it is: the library's end in "(train.lua:14)", and
---error(message, 0) asks for no place.
---@param problem any
---@param raiser function
---@return boolean
local function is_complete(problem, raiser)
  if type(problem) ~= "string" then return false end
  if failure_of(problem).place ~= "" then return true end
  return raiser == error and not has_lua_place(problem)
end

---@param frame debuginfo
---@return boolean
local function is_users(frame)
  return frame.what ~= "C" and frame.source:find(library.FOLDER, 1, true) ~= 2
end

---@param frame debuginfo
---@return string
local function describe_frame(frame)
  local place = ("  at %s:%d"):format(frame.short_src, frame.currentline)
  if frame.what == "main" or not frame.name then return place end
  return ("%s, in %s"):format(place, frame.name)
end

---@param first integer the level to start from, as the caller counts
---@return string[]
local function user_frames(first)
  local lines = {}
  for level = first + 1, DEEPEST_LEVEL do
    local frame = debug.getinfo(level, "Sln")
    if not frame then break end
    if is_users(frame) then lines[#lines + 1] = describe_frame(frame) end
    if #lines > MOST_FRAMES then
      lines[#lines] = "  ..."
      break
    end
  end
  return lines
end

---Lua blames the line that tripped, which may be deep in the library. This names the library's
---function that the user called instead, and the user's frames then say where.
---@param message string
---@param first integer the level to start from, as the caller counts
---@return string
local function without_library_place(message, first)
  local file, rest = message:match "^([^\n:]+):%d+: (.*)"
  local is_inside, called = false, nil
  for level = first + 1, DEEPEST_LEVEL do
    local frame = debug.getinfo(level, "Sn")
    if not frame or is_users(frame) then break end
    is_inside, called = is_inside or frame.short_src == file, frame.name
  end
  if not is_inside then return message end
  if rest:find "local 'self'" then
    rest = rest .. "; call a method with a colon, as in net:eval()"
  end
  return called and ("in %s: %s"):format(called, rest) or rest
end

---A message handler for xpcall.
---@param problem any
---@return string
function errors.describe(problem)
  local message = message_of(problem)
  if os.getenv "DNNLUA_TRACEBACK" == "1" then return debug.traceback(message, 2) end
  if is_complete(problem, debug.getinfo(2, "f").func) then return message end
  local frames = user_frames(2)
  message = hint(message)
  if #frames > 0 then message = without_library_place(message, 2) end
  if #frames == 1 and message:match(PLACE) == frames[1]:match "at (.*)" then return message end
  return table.concat({ message, table.unpack(frames) }, "\n")
end

---@param message string
function errors.print(message)
  io.stdout:flush() -- so that a log of both streams keeps their order
  local ranks = package.loaded["dnnlua.device.ranks"] -- loading it may be what failed
  local prefix = ranks and ranks.speak_up() or ""
  io.stderr:write("dnnlua: " .. prefix .. message .. "\n")
end

return errors
