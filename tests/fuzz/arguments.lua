-- Makes every sound call again with one argument, or one field of one, wrong. Then closes each
-- object and goes on using it. It must only not crash. The last line printed is the culprit.
package.path = "./?.lua;" .. package.path

local calls = require "tests.fuzz.calls"
local core = require "dnnlua.core"
local dnn = require "dnnlua"
local options = require "dnnlua.util.options"

local closed_file = io.tmpfile()
closed_file:close()
local cpu, dry = core.open_device "cpu", core.open_device "dry:90"

-- stylua: ignore
local NUMBERS = {
  0, -1, 1, 7, 1000, 0.5, 0 / 0, math.huge, (1 << 31) - 1, -(1 << 31), (1 << 32) + 1, 1 << 47,
  math.maxinteger, math.mininteger,
}
local WORDS = { "x", "u8", "f64", "bit", "conv", "sweep", "update", "load", "pad", ("y"):rep(5000) }
local OBJECTS = {
  closed_file,
  core.placeholder(),
  dnn.full({ 2 }, 2 ^ 31, { dtype = "i32", device = cpu }),
  dnn.full({ 600 }, -7, { dtype = "i32", device = cpu }),
  dnn.zeros({ 1, 1, 1, 1 }, { dtype = "u8", device = cpu }),
  core.file_records "",
  dry and core.empty(dry, "i32", { 2 }) or cpu,
}
local ANYTHING = { false, {}, { 1 }, 2, "x", print }

local tried = 0

local function substitutes(value)
  local own = type(value) == "number" and NUMBERS
    or type(value) == "string" and WORDS
    or type(value) == "userdata" and OBJECTS
    or {}
  return table.move(own, 1, #own, #ANYTHING + 1, { table.unpack(ANYTHING) })
end

local function try(call, place, value)
  print(call.name, place, value)
  tried = tried + 1
  pcall(calls.make, call, call.arguments)
end

local function spoil(call, holder, path)
  for _, key in ipairs(options.sorted_keys(holder)) do
    local sound, place = holder[key], path .. "." .. tostring(key)
    if place ~= ".n" then
      local wrong = substitutes(sound)
      for i = 1, #wrong + 1 do -- the last is nil
        holder[key] = wrong[i]
        try(call, place, type(wrong[i]) == "number" and wrong[i] or "choice " .. i)
      end
      holder[key] = sound
      if type(sound) == "table" then spoil(call, sound, place) end
    end
  end
end

local function close_each(value, after)
  if type(value) == "table" then
    for _, key in ipairs(options.sorted_keys(value)) do
      close_each(value[key], after)
    end
  elseif type(value) == "userdata" and value ~= io.stdout then
    calls.close(value)
    after()
  end
end

io.stdout:setvbuf "line"
for _, call in ipairs(calls.list) do
  spoil(call, call.arguments, "")
end
for i = #calls.list, 1, -1 do -- records close before the loader that reads them
  local call = calls.list[i]
  close_each(call.arguments, function() try(call, "closed") end)
end
print(("%d calls"):format(tried))
