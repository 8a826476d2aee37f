-- The text of .cfg and .data files: sections of `key = value` lines, each of which knows its place.
local console = require "dnnlua.util.console"
local delimited = require "dnnlua.util.delimited"
local encoding = require "dnnlua.util.text"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"

local sections = {}

---A saturation or an exposure. Darknet draws a factor between 1 and this, and inverts half of them.
---@type dnn.darknet.Key
sections.COLOUR_FACTOR = {
  "positive",
  1,
  zero = { value = 1e-6, effect = "scales by random factors without a limit; 1 turns that off" },
}

local LARGEST = (1 << 31) - 1 -- Darknet's whole numbers are ints
local MOST_WARNINGS = 20 -- of a section; a file of another kind has one for each line

---@class dnn.darknet.Key: dnn.OptionSpec
---@field is_list? boolean
---@field otherwise? string what Darknet takes for a word that is not among the choices
---@field zero? { value: number, effect: string } stands in for 0, which is probably a slip

---@class dnn.darknet.Schema
---@field keys table<string, dnn.darknet.Key>
---@field ignored? string the keys that change no result here
---@field fixed? table<string, number|string|false> not supported at another value; false: at any
---@field fixed_in_training? table<string, number|string|false>

---@class dnn.darknet.Entry
---@field text string its value, without a comment or quotes
---@field raw string the value as Darknet sees it, which removes only the blanks
---@field line integer

---@class dnn.darknet.Section
---@field name string without its brackets
---@field path string
---@field line integer
---@field entries table<string, dnn.darknet.Entry>
---@field order string[] the keys
---@field obstacle? string why it cannot be trained, once it has been read
---@field warnings string[]
local Section = {}
Section.__index = Section

---@param key? string
---@return string place of the key if the section has it, or else of the section
function Section:place(key)
  local line = self.entries[key] and self.entries[key].line or self.line
  return line > 0 and self.path .. ":" .. line or self.path
end

---@param key? string
---@param format string
---@param ... any
function Section:reject(key, format, ...)
  errors.raise("%s: %s", self:place(key), format:format(...))
end

---@param key? string
---@param format string
---@param ... any
function Section:warn(key, format, ...)
  table.insert(self.warnings, ("%s: %s"):format(self:place(key), format:format(...)))
end

local WHOLE = { count = true, whole = true, integer = true }

---Darknet takes the number that a value starts with, and cuts off a fraction that it has no use
---for. A comma within a number is not cut, since "0,001" would become 0.
---@param key string
---@param word string
---@param kind any
---@return number|string word itself if it is no number
---@package
function Section:number(key, word, kind)
  local exact = tonumber(word:match "^(.*[%d.])f$" or word)
  local start = word:match "^[-+]?[%d.]+[eE][-+]?%d+" or word:match "^[-+]?[%d.]+"
  local number = exact or tonumber(start or "")
  if not number or math.abs(number) == math.huge or word:find "^[-+]?[%d.]+,%d" then return word end
  if WHOLE[kind] then number = math.modf(number) end
  if number ~= exact then self:warn(key, 'as in Darknet, "%s" counts as %.9g', word, number) end
  return number
end

---Darknet compares all that follows the "=", so a comment or quotes make a word an unknown one.
---@param key string
---@param word string without those
---@param spec dnn.darknet.Key
---@return string
---@package
function Section:choice(key, word, spec)
  local choices, raw = spec[1], self.entries[key].raw ---@cast choices string[]
  local advice = "the choices are " .. table.concat(choices, ", ")
  for _, choice in ipairs(choices) do
    if raw == choice then return raw end
    if word == choice then advice = ('for "%s", let the word stand alone'):format(word) end
  end
  if word ~= spec.otherwise then
    local message = '%s=%s is unknown, so it counts as "%s", as in Darknet; %s'
    self:warn(key, message, key, raw, spec.otherwise, advice)
  end
  return spec.otherwise
end

---Darknet reads a number after each comma of a list, even in a comment, and 0 if none is there.
---@param key string
---@param count integer of the numbers that the list plainly has
---@return integer[] strays those after them
function Section:strays(key, count)
  local strays, place = {}, 0
  for word in (self.entries[key].raw .. ","):gmatch "([^,]*)," do
    place = place + 1
    if place > count then
      strays[#strays + 1] = math.tointeger(tonumber(word:match "^[-+]?%d+" or "0")) or LARGEST
    end
  end
  return strays
end

---@param key string
---@param spec dnn.darknet.Key
---@return any
---@package
function Section:value(key, spec)
  local entry, kind, place = self.entries[key], spec[1], self:place(key)
  if not entry then
    if spec.required then
      local message = "%s= is missing%s"
      self:reject(nil, message, key, self.line > 0 and " from [" .. self.name .. "]" or "")
    end
    return spec[2]
  end
  if kind == "string" then return entry.text end
  local text = entry.text:gsub("[#;].*", ""):gsub("%s", "")
  if kind == "boolean" then return self:value(key, { "integer", 0 }) ~= 0 end
  if spec.otherwise then return self:choice(key, text, spec) end
  local function checked(name, word)
    local number = self:number(key, word, kind)
    if spec[2] == 0 and word:find "^%a" then -- as in "random=true"
      self:warn(key, 'as in Darknet, "%s" counts as 0', word)
      return 0
    end
    if number == 0 and spec.zero then
      self:warn(key, "as in Darknet, %s=0 %s", key, spec.zero.effect)
      return spec.zero.value
    end
    local value = options.check(place, name, number, kind)
    if WHOLE[kind] and (value > LARGEST or value < -LARGEST) then
      self:reject(key, "%s=%s is too large", key, word)
    end
    return value
  end
  if not spec.is_list then return checked(key, text) end
  local list = {}
  for word in (text:gsub(",$", "") .. ","):gmatch "([^,]*)," do
    list[#list + 1] = checked("each of " .. key, word)
  end
  return list
end

---@param fixed table<string, number|string|false>
---@return string? complaint about the first of those keys that has another value
---@package
function Section:find_unsupported(fixed)
  for _, key in ipairs(self.order) do
    if fixed[key] ~= nil and self:value(key, { "any" }) ~= fixed[key] then
      return ("%s: %s=%s in [%s] is not supported"):format(
        self:place(key),
        key,
        self.entries[key].text,
        self.name
      )
    end
  end
  return nil
end

---Checks the keys, and returns their values with the defaults filled in.
---@param schema dnn.darknet.Schema
---@return table
function Section:read(schema)
  local known, values =
    options.merge(schema.keys, schema.fixed or {}, schema.fixed_in_training or {}), {}
  for key in (schema.ignored or ""):gmatch "%S+" do
    known[key] = true
  end
  for _, key in ipairs(self.order) do
    if known[key] == nil then
      local meant = errors.likely(key, options.sorted_keys(known))
      local hint = meant and ('; did you mean "%s"?'):format(meant) or ""
      self:warn(key, '"%s" is no key here, so it is ignored, as by Darknet%s', key, hint)
    end
  end
  local unsupported = self:find_unsupported(schema.fixed or {})
  if unsupported then errors.raise("%s", unsupported) end
  local obstacle = self:find_unsupported(schema.fixed_in_training or {})
  self.obstacle = obstacle and obstacle .. " in training; delete that line"
  for _, key in ipairs(options.sorted_keys(schema.keys)) do
    values[key] = self:value(key, schema.keys[key])
  end
  return values
end

function Section:print_warnings()
  for i = 1, math.min(#self.warnings, MOST_WARNINGS) do
    console.tell("%s", self.warnings[i])
  end
end

---@param key string
---@param entry dnn.darknet.Entry
---@package
function Section:add(key, entry)
  local earlier = self.entries[key]
  if not earlier then
    self.entries[key], self.order[#self.order + 1] = entry, key
  elseif earlier.text ~= entry.text then
    local message = "%s:%d: %s= is given again; that of line %d holds, as in Darknet"
    table.insert(self.warnings, message:format(self.path, entry.line, key, earlier.line))
  end
end

---@param name string
---@param path string
---@param line integer
---@return dnn.darknet.Section
local function new_section(name, path, line)
  return setmetatable(
    { name = name, path = path, line = line, entries = {}, order = {}, warnings = {} },
    Section
  )
end

---@param bytes string
---@param path string for messages
---@return dnn.darknet.Section[] sections
---@return dnn.darknet.Section preamble the keys before the first, which is all of a .data file
function sections.parse(bytes, path)
  if not encoding.is_text(bytes) then
    errors.raise("%s is not a text file; are the arguments in order?", path)
  end
  local list, preamble = {}, new_section("", path, 0)
  for number, whole in ipairs(encoding.lines(encoding.decode(bytes, path, encoding.BYTES))) do
    local line = delimited.trim(whole:gsub("\u{a0}", " "))
    local name, key, text = line:match "^%[%s*(.-)%s*%]", line:match "^([%w_ \t]+)=(.+)$"
    local section = list[#list] or preamble
    if name then
      list[#list + 1] = new_section(name, path, number)
    elseif key then
      section:add(key:gsub("%s", ""), {
        text = delimited.unquote(text:gsub("%s#.*", "")),
        raw = whole:match("=(.*)"):gsub("[ \t\r]", ""),
        line = number,
      })
    elseif line:find "^%[" or line:find "^<<<<<<<" then
      errors.raise('%s:%d: expected "[section]" or "key=value", not "%s"', path, number, line)
    elseif line:find "^[^#;]" then
      local message = '%s:%d: "%s" is not "key=value", so it is ignored, as by Darknet'
      table.insert(section.warnings, message:format(path, number, line))
    end
  end
  return list, preamble
end

---A change of one key. Without a value, the key's line is left empty.
---@alias dnn.darknet.Edit { section: dnn.darknet.Section, key: string, value: (string|integer)? }

---The text with some keys changed or added, and all else as it was.
---@param bytes string that the sections were parsed from
---@param edits dnn.darknet.Edit[]
---@return string
function sections.edit(bytes, edits)
  local lines = encoding.lines(encoding.decode(bytes, "the cfg", encoding.BYTES))
  for _, edit in ipairs(edits) do
    local entry, line = edit.section.entries[edit.key], edit.value and edit.key .. "=" .. edit.value
    if entry then
      lines[entry.line] = line or ""
    elseif line then
      lines[edit.section.line] = lines[edit.section.line] .. "\n" .. line
    end
  end
  return table.concat(lines, "\n")
end

return sections
