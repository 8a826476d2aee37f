-- Writes a command's results as the rest of dnnlua does. All that this module returns is promised.
local Aside = require "dnnlua.io.aside"
local console = require "dnnlua.util.console"
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"
local numbers = require "dnnlua.util.numbers"
local profile = require "dnnlua.cli.profile"

local output = {
  make_folder = files.make_folder,
  json_path = json.path,
  commas = numbers.commas,
  layer_times = profile.layer_times,
  trace_events = profile.trace_events,
}

---Writes a notice to standard error, after any results that are still waiting to be written.
---@param format string
---@param ... any
function output.tell(format, ...)
  io.stdout:flush()
  console.tell(format, ...)
end

---Calls a function, and tells its error rather than raising it. Ctrl-C still stops the program.
---@param action function
---@param ... any
---@return boolean is_done
function output.try(action, ...)
  local is_done, problem = errors.try(action, ...)
  if not is_done then output.tell("%s", errors.without_place(problem)) end
  return is_done
end

---One line of JSON, in valid UTF-8 and with its keys in order.
---@param value any
---@return string
function output.json(value) return json.encode(value) end

---A table with a `header` and a list of rows, as the text of a CSV file.
---@param rows dnn.PerImage
---@return string
function output.csv(rows)
  local lines = { delimited.line(rows.header) }
  for i, row in ipairs(rows) do
    lines[i + 1] = delimited.line(row)
  end
  return table.concat(lines, "\n") .. "\n"
end

---Writes a file whole or not at all.
---@param path string
---@param text string
---@param is_unnamed? boolean the user did not choose the path, so another file there is set aside
function output.write(path, text, is_unnamed)
  if is_unnamed then return Aside.new((path:gsub("%.%w+$", ""))):write_bytes(path, text) end
  files.write(path, text)
end

---Moves those of the files that exist into a new folder, STEM.earlier-N, and says so.
---@param paths string[]
---@param stem string
function output.set_aside(paths, stem)
  local aside = Aside.new(files.trim(stem))
  for _, path in ipairs(paths) do
    aside:move(path)
  end
end

return output
