-- JSON that any reader takes, whatever it is made from: valid UTF-8, with its keys in order. JSON
-- has no NaN or infinity, so they are written as null, and null is read as NaN.
local digits = require("dnnlua.formats.model.data").digits
local dkjson = require "dkjson"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"

local json = {}

-- dkjson would round to 14 digits.
local EXACT = { __tojson = function(boxed) return digits(boxed[1]) end }

local FIRST_KEYS = { "format", "version", "kind", "step", "epoch" }

---Replaces the bytes that are not UTF-8, as in a file's name from another system.
---@param text string
---@return string
function json.text(text)
  local _, fault = utf8.len(text)
  while fault do
    text = text:sub(1, fault - 1) .. "\u{FFFD}" .. text:sub(fault + 1)
    _, fault = utf8.len(text, fault)
  end
  return text
end

---@param map table
---@return string[]
local function key_order(map)
  local rest = options.merge(map)
  for _, key in ipairs(FIRST_KEYS) do
    rest[key] = nil
  end
  local order, sorted = { table.unpack(FIRST_KEYS) }, options.sorted_keys(rest)
  return table.move(sorted, 1, #sorted, #order + 1, order)
end

---A copy in which anything but data has become its description.
---@param value any
---@param above table<table, true> the tables that hold it
---@return any
local function plain(value, above)
  local kind = type(value)
  if kind == "number" and value - value == 0 then return setmetatable({ value }, EXACT) end
  if kind == "number" or kind == "boolean" then return value end
  if kind == "string" then return json.text(value) end
  local is_object = kind ~= "table" or (getmetatable(value) or {}).__index
  if is_object or above[value] then return errors.show(value) end
  local copy, is_list = {}, #value > 0 or next(value) == nil
  for key in pairs(value) do
    is_list = is_list and math.type(key) == "integer"
  end
  above[value] = true
  for key, item in pairs(value) do
    copy[is_list and key or json.text(tostring(key))] = plain(item, above)
  end
  above[value] = nil
  return is_list and copy or setmetatable(copy, { __jsonorder = key_order(copy) })
end

---@param value table
---@param indent? boolean
---@return string
function json.encode(value, indent)
  return dkjson.encode(plain(value, {}), { indent = indent }) --[[@as string]]
end

---@param text string
---@return table? object nil unless the text is one whole object
function json.decode(text)
  local ok, value, after = pcall(dkjson.decode, text, 1, 0 / 0, nil, nil)
  local is_whole = ok and type(value) == "table" and not text:find("%S", after)
  return is_whole and value or nil
end

return json
