-- Dependencies point down the layers of doc/architecture.md, and never in a circle.
local files = require "dnnlua.util.files"
local library = require "dnnlua.util.library"
local sorted = require "tests.support.sorted"

-- From the bottom up. A folder or module requires only its own files and those before it.
local LAYERS = [[
  core version util device graph compile tensor ops jit nn optim io data view model task run train
  zoo interop models init finetune cli
]]

local LEVELS, count = {}, 0
for name in LAYERS:gmatch "%S+" do
  count = count + 1
  LEVELS[name] = count
end

local function level_of(name) return LEVELS[name:match "^[^.]*"] or error(name .. " is in no layer") end

local function required_by(path)
  local code, names = files.head(path):gsub("%[(=*)%[.-%]%1%]", ""):gsub("\n%s*%-%-[^\n]*", ""), {}
  for name in code:gmatch 'require[ (]"dnnlua%.?([%w_.]*)"' do
    table.insert(names, name == "" and "init" or name)
  end
  return names
end

local function read_modules(folder, prefix, modules)
  for _, file in ipairs(files.list(folder)) do
    local name = file:match "^([%w_]+)%.lua$"
    if name then
      modules[(prefix .. name):gsub("%.init$", "")] = required_by(folder .. file)
    elseif files.kind(folder .. file) == "directory" and file ~= "scripts" then
      read_modules(folder .. file .. "/", prefix .. file .. ".", modules)
    end
  end
  return modules
end

describe("the library's modules", function()
  local modules = read_modules(library.FOLDER, "", {})

  it("require nothing from a higher layer", function()
    local upward = {}
    for name, required in sorted(modules) do
      for _, other in ipairs(required) do
        if level_of(other) > level_of(name) then table.insert(upward, name .. " -> " .. other) end
      end
    end
    assert.same({}, upward)
    assert.is_true(#modules["train.solver"] > 10)
  end)

  it("do not require each other in a circle", function()
    local is_open, is_done = {}, {}
    local function visit(name, path)
      assert.is_nil(is_open[name], path)
      if is_done[name] then return end
      is_open[name] = true
      for _, other in ipairs(modules[name] or {}) do
        visit(other, path .. " -> " .. other)
      end
      is_open[name], is_done[name] = nil, true
    end
    for name in sorted(modules) do
      visit(name, name)
    end
  end)
end)
