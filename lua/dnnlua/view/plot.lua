-- dnn.plot
local chart = require "dnnlua.view.chart"
local errors = require "dnnlua.util.errors"
local host = require "dnnlua.tensor.host"
local image = require "dnnlua.data.image"
local options = require "dnnlua.util.options"
local pixel_chart = require "dnnlua.view.pixel_chart"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local text_chart = require "dnnlua.view.text_chart"

---A vector, or a list of numbers or of tensors with one element, such as losses.
---@alias dnn.Numbers dnn.Tensor|(number|dnn.Tensor)[]

---@alias dnn.PlotCurve dnn.Numbers|{ x: dnn.Numbers, y: dnn.Numbers }

---@class dnn.PlotOptions
---@field x? dnn.Numbers for the curves that have none of their own; by default 1, 2, 3...
---@field title? string
---@field log_x? boolean
---@field log_y? boolean
---@field out? string a PNG file to write, in place of printing

local OPTIONS = {
  x = { "table|tensor" },
  title = { "string" },
  log_x = { "boolean" },
  log_y = { "boolean" },
  out = { "string" },
}

---@param item any
---@return boolean
local function is_scalar(item)
  return type(item) == "number" or state.is_tensor(item) and item:numel() == 1
end

---@param what string
---@param given any
---@return number[]
local function read_numbers(what, given)
  if state.is_tensor(options.check("dnn.plot", what, given, "table|tensor")) then
    if given:numel() == math.max(1, table.unpack(given.shape)) then return host.numbers(given) end
    errors.raise("dnn.plot: %s must be a vector, not %s", what, shapes.format(given.shape))
  end
  local numbers = {}
  for i = 1, #options.sorted_keys(given) do
    if not is_scalar(given[i]) then
      local message = "dnn.plot: entry %d of %s must be a number, not %s"
      errors.raise(message, i, what, errors.show(given[i]))
    end
    numbers[i] = type(given[i]) == "number" and given[i] or given[i]:item()
  end
  return numbers
end

---@param given any
---@return boolean
local function has_own_x(given) return type(given) == "table" and given.x ~= nil and given.y ~= nil end

---@param name string
---@param given any
---@param shared_x? dnn.Numbers
---@return dnn.view.Curve
local function read_curve(name, given, shared_x)
  local what, x = name == "" and "the curve" or ('curve "%s"'):format(name), shared_x
  if has_own_x(given) then
    x, given = given.x, given.y
  end
  local ys = read_numbers(what, given)
  local xs = x and read_numbers("x", x) or {}
  if not x then
    for i = 1, #ys do
      xs[i] = i
    end
  end
  if #xs ~= #ys then errors.raise("dnn.plot: %s has %d numbers, but x has %d", what, #ys, #xs) end
  return { name = name, xs = xs, ys = ys }
end

---@param given any
---@return table<any, dnn.PlotCurve> curves by name
local function by_name(given)
  if state.is_tensor(options.check("dnn.plot", "its first argument", given, "table|tensor")) then
    local has_rows = given:dim() == 2 and given:size(2) > 1 and #given > 1
    return has_rows and given:totable() or { [""] = given }
  end
  return (is_scalar(given[1]) or has_own_x(given)) and { [""] = given } or given
end

---Draws curves in the terminal or to a PNG. A number that is not finite leaves a gap. A matrix
---has a curve in each row.
---@param curves dnn.PlotCurve|table<string|integer, dnn.PlotCurve> one, or several by name
---@param settings? dnn.PlotOptions
return function(curves, settings)
  settings = options.read("dnn.plot", settings, OPTIONS)
  local named, list = by_name(curves), {}
  for i, name in ipairs(options.sorted_keys(named)) do
    local curve = read_curve(tostring(name), named[name], settings.x)
    while i > 1 and #list[i - 1].ys < #curve.ys do -- a dense curve would hide those drawn before it
      i = i - 1
    end
    table.insert(list, i, curve)
  end
  local x, y = chart.axis(list, "xs", settings.log_x), chart.axis(list, "ys", settings.log_y)
  if not (x and y) then
    local is_log = settings.log_x or settings.log_y
    return errors.raise("dnn.plot got no finite%s numbers to draw", is_log and ", positive" or "")
  end
  local drawn = { title = settings.title, curves = list, x = x, y = y }
  if settings.out then return image.save(settings.out, pixel_chart(drawn)) end
  print(text_chart(drawn))
end
