-- run_page.lua ROOT PAGE: runs a page's Lua blocks by the rules in doc_spec.lua.
local Locals = require "dnnlua.cli.repl.locals"
local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local merge = require("dnnlua.util.options").merge

local root, page = ...
package.path = root .. "?.lua;" .. package.path
_G.arg = {}

function dnn.data.fashion_mnist()
  local function set(count)
    local images = (dnn.rand(count, 1, 28, 28) * 255):to "u8"
    return dnn.data.tensors(images, dnn.range(1, count) % 10 + 1, { classes = 10 })
  end
  return set(130), set(10)
end

local Solver = dnn.Solver
function dnn.Solver(settings)
  settings = merge(settings, { steps = settings.optimizer.iteration + 2, batch_size = 2 })
  settings.epochs = nil
  return Solver(settings)
end

local printed = {}
function _G.print(...)
  local values = table.pack(...)
  for i = 1, values.n do
    values[i] = tostring(values[i])
  end
  table.insert(printed, table.concat(values, "  "))
end

local locals = Locals.new()

local function run(code, path)
  printed = {}
  assert(load(code, "@" .. path))
  locals:compile(code, "@" .. path)()
  local wanted = {}
  for line in code:gmatch "%-%-> ([^\n]*)" do
    table.insert(wanted, line)
  end
  wanted, printed = table.concat(wanted, "\n"), table.concat(printed, "\n")
  if wanted ~= "" and wanted ~= printed then
    error(("%s says:\n%s\nbut printed:\n%s"):format(path, wanted, printed), 0)
  end
end

local given = ("%stests/docs/given/%s.lua"):format(root, page:match "([^/]*)%.md$")
for name, value in pairs(files.kind(given) and dofile(given) or {}) do
  locals:declare(name, value)
end

local text, count = files.head(root .. page), 0
for at, code in text:gmatch "```lua\n()(.-)```" do
  run(text:sub(1, at - 1):gsub("[^\n]", "") .. code, page) -- with the page's own line numbers
  count = count + 1
end
io.write(count, " blocks ran\n")
