-- The syntax of protobuf's text format. What the fields mean is left to protobuf/message.lua.
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local text = require "dnnlua.util.text"

local syntax = {}

---@class dnn.proto.Node One field as it was typed. It has `fields`, a `text` or a `word`.
---@field name string
---@field file string
---@field line integer
---@field fields? dnn.proto.Node[]
---@field text? string what was in quotes
---@field word? string a number or a name

---@class dnn.proto.Scanner
---@field source string
---@field file string
---@field at integer
---@field line integer
local Scanner = {}
Scanner.__index = Scanner

local CLOSERS = { ["{"] = "}", ["<"] = ">" }
local DEEPEST, LARGEST_FILE = 64, 64 << 20

-- stylua: ignore
local ESCAPES = {
  a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v",
  ["\\"] = "\\", ["'"] = "'", ['"'] = '"', ["?"] = "?",
}

---@param format string
---@param ... any
function Scanner:fail(format, ...)
  errors.raise("%s:%d: %s", self.file, self.line, format:format(...))
end

---Consumes what `pattern` matches here.
---@param pattern string anchored
---@return string?
function Scanner:take(pattern)
  local found = self.source:match(pattern, self.at)
  if found then self.at = self.at + #found end
  return found
end

---Like `take`, after blanks and comments.
---@param pattern string
---@return string?
function Scanner:token(pattern)
  while self:take "^[ \t\f\v]*" do
    if self:take "^\n" then
      self.line = self.line + 1
    elseif not (self:take "^#[^\n]*" or self:take "^\u{A0}") then
      break
    end
  end
  return self:take(pattern)
end

---@param wanted string
function Scanner:expected(wanted)
  local found = self.source:match("^[^\n]+", self.at)
  if not found then return self:fail("expected %s, but the file ends", wanted) end
  local hint = ""
  if found:find "^\xE2\x80[\x98\x99\x9C\x9D]" then
    hint = "; use straight quotes"
  elseif found:find "^/[/*]" then
    hint = "; comments start with #"
  end
  self:fail("expected %s, not `%s`%s", wanted, found:sub(1, 40):gsub("%c", " "), hint)
end

---@return string character
function Scanner:escape()
  local octal = self:take "^[0-7][0-7]?[0-7]?"
  if octal then return string.char(tonumber(octal, 8) & 255) end
  local hex = self:take "^x%x%x?"
  if hex then return string.char(tonumber(hex:sub(2), 16)) end
  return ESCAPES[self:take "^."]
    or self:fail "a backslash in quotes must be doubled; in paths, use /"
end

---Neighbouring strings are joined.
---@return string?
function Scanner:quoted()
  local parts, quote = {}, self:token "^[\"']"
  if not quote then return nil end
  while quote do
    parts[#parts + 1] = self:take("^[^\\\n" .. quote .. "]*")
    if self:take "^\\" then
      parts[#parts + 1] = self:escape()
      if parts[#parts] == "\0" then self:fail "a zero byte in quotes would cut a path short" end
    elseif self:take("^" .. quote) then
      quote = self:token "^[\"']"
    else
      self:fail("a closing %s is missing", quote)
    end
  end
  return table.concat(parts)
end

---@param name string
---@param depth integer
---@return dnn.proto.Node
function Scanner:value(name, depth)
  local opener = self:token "^[{<]"
  local node = { name = name, file = self.file, line = self.line }
  if opener then
    node.fields = self:fields(node, CLOSERS[opener], depth + 1)
  else
    node.text = self:quoted()
    node.word = not node.text and self:token "^[%w_.+-]+" or nil
    if not (node.text or node.word) then self:expected("a value for " .. name) end
  end
  return node
end

---Reads `name: value`, `name { ... }` or `name: [a, b]`.
---@param nodes dnn.proto.Node[]
---@param depth integer
function Scanner:field(nodes, depth)
  local name = self:token "^[%a_][%w_]*"
  if not name then return self:expected "a field's name" end
  if not self:token "^:" and not self.source:find("^[{<[]", self.at) then
    self:expected("a colon after " .. name)
  end
  if not self:token "^%[" then
    nodes[#nodes + 1] = self:value(name, depth)
  elseif not self:token "^%]" then
    repeat
      nodes[#nodes + 1] = self:value(name, depth)
    until not self:token "^,"
    if not self:token "^%]" then self:expected "a comma or ]" end
  end
  self:token "^[;,]"
end

---@param parent dnn.proto.Node
---@param closer? string nil for the whole file
---@param depth integer
---@return dnn.proto.Node[]
function Scanner:fields(parent, closer, depth)
  if depth > DEEPEST then self:fail("braces are nested over %d deep", DEEPEST) end
  local nodes = {}
  while not self:token(closer and "^" .. closer or "^$") do
    if self.at > #self.source then
      self.line = parent.line
      self:fail("%s is never closed; a %s is missing", parent.name, closer)
    end
    self:field(nodes, depth)
  end
  return nodes
end

---@param source string
---@param file string
local function refuse_conflicts(source, file)
  local number = 0
  for line in source:gmatch "[^\n]*" do
    number = number + 1
    if line:find "^<<<<<<<" or line:find "^=======" or line:find "^>>>>>>>" then
      local message = "%s:%d: this is a merge-conflict marker; keep one side and delete the markers"
      errors.raise(message, file, number)
    end
  end
end

---@param source string
---@param file string for messages
---@return dnn.proto.Node
function syntax.parse(source, file)
  source = text.decode(source, file, text.BYTES)
  if source:find "[\0-\8]" then errors.raise("%s is binary, and a text file belongs here", file) end
  refuse_conflicts(source, file)
  local root = { name = "the file", file = file, line = 1 }
  local scanner = setmetatable({ source = source, file = file, at = 1, line = 1 }, Scanner)
  root.fields = scanner:fields(root, nil, 0)
  return root
end

---@param path string
---@return dnn.proto.Node
function syntax.read(path)
  files.check_size(path, LARGEST_FILE)
  return syntax.parse(files.head(path), path)
end

---The first field of that name.
---@param node dnn.proto.Node
---@param name string
---@return dnn.proto.Node?
function syntax.find(node, name)
  for _, field in ipairs(node.fields or {}) do
    if field.name == name then return field end
  end
end

return syntax
