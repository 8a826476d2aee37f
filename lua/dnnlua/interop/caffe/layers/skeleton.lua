-- The error for layers that a user has to supply, with the Lua to fill in.
local errors = require "dnnlua.util.errors"
local message = require "dnnlua.util.protobuf.message"
local options = require "dnnlua.util.options"

local skeleton = {}

-- Longer names come from a damaged file, and get no code.
local LONGEST_SUMMARY = 2000

local COMPUTING = [[
dnn.caffe.register($name, {
  build = function(layer)$note
    return function($bottoms)
      error $task
    end
  end,
})]]

local READING = [[
dnn.caffe.register($name, {
  data = function(layer, phase)$note
    return function(number) -- of the batch, from 1
      error $task
    end
  end,
})]]

---@param text string
---@return string literal on one line
local function quoted(text) return (("%q"):format(text):gsub("\\\n", "\\n")) end

---@param names string[]
---@return string
local function parameters(names)
  local words = {}
  for i, name in ipairs(names) do
    local word = name:gsub("[^%w_]", "_")
    words[i] = load("local " .. word) and word or "bottom" .. i
  end
  return table.concat(words, ", ")
end

---@param layer dnn.proto.Message
---@param name string
---@return string
local function source_for(layer, name)
  local setting = layer.python_param.param_str
  local parts = {
    name = quoted(name),
    note = setting ~= "" and " -- layer.python_param.param_str is " .. quoted(setting) or "",
    bottoms = parameters(layer.bottom),
    task = quoted("return a tensor for each top: " .. table.concat(layer.top, ", ")),
  }
  return ((layer.bottom[1] and COMPUTING or READING):gsub("%$(%a+)", parts))
end

---@param missing dnn.proto.Message[] the first is named
---@param name_of fun(layer: dnn.proto.Message): string
---@param problem string what is wrong with the first
function skeleton.raise(missing, name_of, problem)
  local sources, is_written = {}, {}
  for _, layer in ipairs(missing) do
    local name = name_of(layer)
    if not is_written[name] then sources[#sources + 1] = source_for(layer, name) end
    is_written[name] = true
  end
  local first, code = missing[1], table.concat(sources, "\n\n")
  local summary = ('%s: layer "%s" %s write it in Lua, and give that file as --layers'):format(
    message.place(first, "type"),
    first.name,
    problem
  )
  if #summary > LONGEST_SUMMARY then errors.raise("%s", summary) end -- which shortens it
  local facts = { summary = summary, code = code, place = errors.place() }
  errors.throw(options.merge(facts, { text = ("%s:\n\n%s\n"):format(summary, code) }))
end

return skeleton
