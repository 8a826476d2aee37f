-- Checks parsed text against a schema. The result is a plain table that gives a default for each
-- field that was left out, and remembers the line of each that was not.
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"

local message = {}

---@alias dnn.proto.Message table<string, any>

---A schema maps names to fields. A number, string or boolean is short for a field of that kind with
---that default, and a schema for a nested message.
---@alias dnn.proto.Schema table<string, any>

---@class dnn.proto.Field
---@field wanted string what it takes, for messages
---@field read fun(node: dnn.proto.Node): any nil if the value does not fit
---@field default? any
---@field schema? dnn.proto.Schema
---@field is_list? boolean
local Field = {}

local TRUTH =
  { ["true"] = true, True = true, t = true, ["false"] = false, False = false, f = false }
TRUTH["1"], TRUTH["0"] = true, false

local NOWHERE = { name = "", file = "", line = 0 }

---@param wanted string
---@param read fun(node: dnn.proto.Node): any
---@return fun(default?: any): dnn.proto.Field
local function kind(wanted, read)
  return function(default)
    return setmetatable({ wanted = wanted, read = read, default = default }, Field)
  end
end

---@param least number
---@param most integer
---@return fun(node: dnn.proto.Node): integer?
local function whole(least, most)
  return function(node)
    local word = node.word or ""
    local number = word:find "^0[0-7]+$" and tonumber(word, 8) or tonumber(word)
    number = math.tointeger(number)
    if number and (number > most or number < -most) then
      errors.raise("%s:%d: %s is %s, which is too large", node.file, node.line, node.name, word)
    end
    return number and number >= least and number or nil
  end
end

message.text = kind("text in quotes", function(node) return node.text end)
message.flag = kind("true or false", function(node) return TRUTH[node.word] end)
message.integer = kind("a whole number", whole(-math.huge, 1 << 62))
message.whole = kind("a whole number of 0 or more", whole(0, 1 << 32))
message.count = kind("a whole number of 1 or more", whole(1, 1 << 32))
message.number = kind("a number", function(node)
  local word = (node.word or ""):lower()
  if word:find "^-?inf$" or word:find "^-?infinity$" then
    return word:find "^-" and -math.huge or math.huge
  end
  return tonumber((word:gsub("([%d.])f$", "%1")))
end)

---A message that is kept as it was parsed, to be checked later.
message.unchecked = kind("a block in braces", function(node) return node.fields and node end)

---@param default? string
---@param names string[]
---@param is_quoted? boolean
---@return dnn.proto.Field
function message.choice(default, names, is_quoted)
  local quote = is_quoted and '"' or ""
  local wanted = "one of " .. quote .. table.concat(names, quote .. ", " .. quote) .. quote
  return kind(wanted, function(node)
    for _, name in ipairs(names) do
      if name == node[is_quoted and "text" or "word"] then return name end
    end
  end)(default)
end

---A field that exists elsewhere, but cannot be honoured here.
---@param advice string
---@return dnn.proto.Field
function message.refused(advice)
  return kind(
    "",
    function(node)
      errors.raise("%s:%d: %s is not supported; %s", node.file, node.line, node.name, advice)
    end
  )()
end

local SHORT = { number = message.number, string = message.text, boolean = message.flag }

---@param entry any of a schema
---@return dnn.proto.Field
local function as_field(entry)
  if getmetatable(entry) == Field then return entry end
  if type(entry) ~= "table" then return SHORT[type(entry)](entry) end
  local field = kind(
    "a block in braces",
    function(node) return node.fields and message.read(node, entry) end
  )()
  field.schema = entry
  return field
end

---A field that may be repeated.
---@param entry any
---@return dnn.proto.Field
function message.list(entry)
  return setmetatable(options.merge(as_field(entry), { is_list = true }), Field)
end

---@param schema dnn.proto.Schema
---@param node dnn.proto.Node
---@return dnn.proto.Message
local function empty(schema, node)
  local inner = {}
  local function default(_, name)
    if schema[name] == nil then return nil end
    local field = as_field(schema[name])
    if field.is_list then return {} end
    if not field.schema then return field.default end
    inner[name] = inner[name] or empty(field.schema, node)
    return inner[name]
  end
  return setmetatable({}, { __index = default, node = node, nodes = {} })
end

---@param result dnn.proto.Message
---@param field dnn.proto.Field
---@param node dnn.proto.Node
local function store(result, field, node)
  local name, value, nodes = node.name, field.read(node), getmetatable(result).nodes
  if value == nil then
    local found = node.word or node.text and errors.show(node.text) or "a block"
    errors.raise("%s:%d: %s must be %s, not %s", node.file, node.line, name, field.wanted, found)
  elseif field.is_list then
    result[name] = result[name] or {}
    table.insert(result[name], value)
  elseif nodes[name] then
    local problem = "%s:%d: %s is already set on line %d; delete one of the two"
    errors.raise(problem, node.file, node.line, name, nodes[name].line)
  else
    result[name] = value
  end
  nodes[name] = nodes[name] or node
end

---@param node dnn.proto.Node
---@param schema dnn.proto.Schema
---@param is_partial? boolean passes over fields that the schema lacks
---@return dnn.proto.Message
function message.read(node, schema, is_partial)
  local result = empty(schema, node)
  for _, child in ipairs(node.fields) do
    if schema[child.name] ~= nil then
      store(result, as_field(schema[child.name]), child)
    elseif not is_partial then
      local meant = errors.likely(child.name, options.sorted_keys(schema))
      local advice = meant and ('did you mean "%s"?'):format(meant)
        or "delete it if it can be spared"
      local problem = '%s:%d: %s has no field "%s"; %s'
      errors.raise(problem, child.file, child.line, node.name, child.name, advice)
    end
  end
  return result
end

---@param node dnn.proto.Node
---@return string|number|boolean
local function plain_value(node)
  if node.word == "true" or node.word == "false" then return node.word == "true" end
  return node.text or message.number().read(node) or node.word
end

---Also takes the fields that the schema lacks, as they look: one that is repeated becomes a list,
---and a word that is no number a string.
---@param node dnn.proto.Node
---@param schema dnn.proto.Schema
---@param strict? dnn.proto.Schema its blocks may still have only their own fields
---@return dnn.proto.Message
function message.read_loosely(node, schema, strict)
  local result, counts = empty(schema, node), {}
  for _, child in ipairs(node.fields) do
    counts[child.name] = (counts[child.name] or 0) + 1
  end
  for _, child in ipairs(node.fields) do
    local field = { read = plain_value, is_list = counts[child.name] > 1, schema = {} }
    if schema[child.name] ~= nil then field = as_field(schema[child.name]) end
    if child.fields and field.schema and not (strict and strict[child.name]) then
      local block = message.read_loosely(child, field.schema)
      field = options.merge(field, { read = function() return block end })
    end
    store(result, field, child)
  end
  return result
end

---A message that no file spells out. Its errors point to `origin`.
---@param schema dnn.proto.Schema
---@param values table nested and repeated messages are plain tables too
---@param origin? dnn.proto.Message
---@return dnn.proto.Message
function message.new(schema, values, origin)
  local result = empty(schema, origin and getmetatable(origin).node or NOWHERE)
  for name, value in pairs(values) do
    local field = as_field(schema[name])
    if field.schema and field.is_list then
      result[name] = {}
      for i, entry in ipairs(value) do
        result[name][i] = message.new(field.schema, entry, origin)
      end
    else
      result[name] = field.schema and message.new(field.schema, value, origin) or value
    end
  end
  return result
end

---A field's value only if the file gives it.
---@type fun(of: dnn.proto.Message, name: string): any
message.given = rawget

---Copies a field from another message. Errors still point to where it was typed.
---@param to dnn.proto.Message
---@param from dnn.proto.Message
---@param name string
function message.adopt(to, from, name)
  to[name], getmetatable(to).nodes[name] = from[name], getmetatable(from).nodes[name]
end

---@param of dnn.proto.Message
---@param name? string a field; without it, or if it was left out, the message itself
---@return string place as "net.prototxt:12"
function message.place(of, name)
  local known = getmetatable(of)
  local node = known.nodes[name] or known.node
  return ("%s:%d"):format(node.file, node.line)
end

---Raises an error that starts with a field's file and line.
---@param of dnn.proto.Message
---@param name? string
---@param format string
---@param ... any
function message.reject(of, name, format, ...)
  local line = message.place(of, name)
  errors.fail({ line = line }, "%s: %s", line, format:format(...))
end

---A field that must be there.
---@param of dnn.proto.Message
---@param name string
---@return any
function message.need(of, name)
  if of[name] == nil then message.reject(of, nil, "%s is missing", name) end
  return of[name]
end

return message
