-- Errors that say what went wrong, and where in the user's program.
--
-- Users catch errors as strings, so a string is what is thrown. Behind each stands a Failure, which
-- `errors.failure` returns. Code that has to tell errors apart reads that, and never the message.
local errors = {}

local LIBRARY = debug.getinfo(1, "S").source:match "^(.*)util/errors%.lua$"
local LONGEST_MESSAGE, LONGEST_COMPARED = 3000, 100

-- While an error unwinds, code that cleans up may raise and catch a few of its own.
local FAILURES_KEPT = 16

---@class dnn.Failure
---@field text string the message without its place
---@field place string such as " (train.lua:14)", or empty
---@field kind? string such as "write"; "lua", "interrupt" or "foreign" if it is not the library's
---@field path? string the file at fault
---@field line? string such as "net.prototxt:12", with which the text starts
---@field names_layer? boolean the text says which of a Caffe net's layers is at fault
---@field errno? integer the system's number for the cause
---@field owner? string the function that was given a wrong option
---@field option? string that option
---@field code? string Lua for the user to fill in, which ends the text
---@field summary? string the text without that
---@field shortage? string for a batch that is too large, what is needed and what there is
---@field share? string how much of that batch may fit

---@type dnn.Failure[] the newest first
local recent = {}

---Set by a command, whose users give flags: spells one of the library's options as they know it.
---@type (fun(name: string, as_lua: string): string)?
errors.spell_option = nil

---Set by `nn`: names the layer that is running, if one is.
---@type (fun(): string?)?
errors.running_layer = nil

---The innermost line that is not the library's, as " (train.lua:14)".
---@return string
function errors.place()
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "Sl")
    if not frame then break end
    if frame.currentline > 0 and frame.source:sub(1, #LIBRARY) ~= LIBRARY then
      return (" (%s:%d)"):format(frame.short_src, frame.currentline)
    end
  end
  return ""
end

---A message may quote a damaged file, whose words can be megabytes long.
---@param text string
---@return string
local function shortened(text)
  if #text <= LONGEST_MESSAGE then return text end
  return text:sub(1, LONGEST_MESSAGE // 4) .. " ... " .. text:sub(-LONGEST_MESSAGE // 4)
end

---@param failure dnn.Failure
function errors.throw(failure)
  table.insert(recent, 1, failure)
  recent[FAILURES_KEPT + 1] = nil
  error(failure.text .. failure.place, 0)
end

---Raises an error with facts for the code that catches it.
---@param facts table fields of a dnn.Failure; it becomes that failure
---@param format string
---@param ... any
function errors.fail(facts, format, ...)
  facts.text, facts.place = shortened(format:format(...)), errors.place()
  errors.throw(facts)
end

---@param format string
---@param ... any
function errors.raise(format, ...) errors.fail({}, format, ...) end

---Raises an error about options that do not go together. To a command, that is wrong usage.
---@param format string
---@param ... any
function errors.misuse(format, ...) errors.fail({ kind = "usage" }, format, ...) end

---The failure behind an error that has just been caught.
---@param problem any
---@return dnn.Failure
function errors.failure(problem)
  for _, failure in ipairs(recent) do
    if failure.text .. failure.place == problem then return failure end
  end
  -- Lua's own errors are only strings, so this is the one place that has to read one.
  local failure = { kind = "foreign", text = tostring(problem), place = "" }
  if failure.text:find "^interrupted!" then
    failure.kind = "interrupt"
  elseif failure.text:find "^[^\n]-%.lua:%d+: " then
    failure.kind = "lua"
  end
  return failure
end

---Raises a caught error again in other words, with its facts and its place.
---@param problem any
---@param format string
---@param ... any
function errors.reword(problem, format, ...)
  local failure = {}
  for name, fact in pairs(errors.failure(problem)) do
    failure[name] = fact
  end
  failure.text, failure.line = format:format(...), nil
  errors.throw(failure)
end

---A caught error's message, without the line of the user's program.
---@param problem any
---@return string
function errors.without_place(problem) return errors.failure(problem).text end

---Names an option in a message's advice: "{ size = ... }", or "--size" under a command.
---@param name string
---@param value? string as Lua spells it
---@return string
function errors.option(name, value)
  local as_lua = ("{ %s = %s }"):format(name, value or "...")
  return errors.spell_option and errors.spell_option(name, as_lua) or as_lua
end

---Raises a sentence whose subject is the running layer, or else `op`.
---@param op string
---@param format string such as "expects %d channels"
---@param ... any
function errors.reject(op, format, ...)
  errors.raise("%s %s", errors.running_layer and errors.running_layer() or op, format:format(...))
end

---What has failed without stopping the program. The command ends with these, and with status 1.
---@type string[]
errors.deferred = {}

---Lets the work go on after a failed write, and makes the command fail once it has ended.
---@param problem any
function errors.defer(problem) table.insert(errors.deferred, errors.without_place(problem)) end

---Whether an error is the one that Ctrl-C raises.
---@param problem any
---@return boolean
function errors.is_interrupt(problem) return errors.failure(problem).kind == "interrupt" end

---@param is_done boolean
---@param ... any
---@return boolean is_done
---@return any ...
local function unless_interrupted(is_done, ...)
  if not is_done and errors.is_interrupt((...)) then error((...), 0) end
  return is_done, ...
end

---pcall for code that goes on after a failure, and must not take Ctrl-C for one.
---@param action function
---@param ... any
---@return boolean is_done
---@return any ...
function errors.try(action, ...) return unless_interrupted(pcall(action, ...)) end

---A value as a message quotes it.
---@param value any
---@return string
function errors.show(value)
  local kind = type(value)
  if kind == "string" then return '"' .. value .. '"' end
  if kind ~= "table" and kind ~= "function" and kind ~= "userdata" then return tostring(value) end
  local name = (getmetatable(value) or {}).__name or kind
  return "a " .. name:gsub("^dnn%.", ""):lower()
end

---@param a string
---@param b string
---@return integer edits
function errors.distance(a, b)
  a, b = a:sub(1, LONGEST_COMPARED), b:sub(1, LONGEST_COMPARED)
  local above = {}
  for j = 0, #b do
    above[j] = j
  end
  for i = 1, #a do
    local row = { [0] = i }
    for j = 1, #b do
      local change = above[j - 1] + (a:byte(i) == b:byte(j) and 0 or 1)
      row[j] = math.min(change, above[j] + 1, row[j - 1] + 1)
    end
    above = row
  end
  return above[#b]
end

---The candidate that is spelled most like `name`.
---@param name string
---@param candidates string[]
---@return string?
function errors.nearest(name, candidates)
  local best, least = nil, math.huge
  for _, candidate in ipairs(candidates) do
    local related = name:find(candidate, 1, true) or candidate:find(name, 1, true)
    local edits = errors.distance(name, candidate) / (related and 3 or 1)
    if edits < least and candidate ~= "" then
      best, least = candidate, edits
    end
  end
  return best
end

---The nearest candidate, if it is near enough to have been meant.
---@param name string
---@param candidates string[]
---@return string?
function errors.likely(name, candidates)
  local nearest = errors.nearest(name, candidates)
  if not nearest then return nil end
  local is_related = name:find(nearest, 1, true) or nearest:find(name, 1, true)
  if is_related or errors.distance(name, nearest) <= #name // 2 then return nearest end
end

---Refuses a file from a later release, which could only be misread.
---@param file string
---@param version any as the file has it
---@param latest integer that this release writes
function errors.refuse_later(file, version, latest)
  if type(version) ~= "number" or version <= latest then return end
  local message = "%s has format version %s, and this dnnlua reads up to %d; update dnnlua"
  errors.raise(message, file, version, latest)
end

return errors
