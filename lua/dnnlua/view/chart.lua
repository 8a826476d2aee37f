-- What a plot is, wherever it is drawn: its axes, and its curves as segments.
local chart = {}

---@class dnn.view.Curve
---@field name string
---@field xs number[]
---@field ys number[]

---@class dnn.view.Axis
---@field ticks { at: number, label: string }[] `at` runs from 0 to 1
---@field place fun(number: number): number likewise; not finite for a number that has no place

---@class dnn.view.Chart
---@field title? string
---@field curves dnn.view.Curve[]
---@field x dnn.view.Axis
---@field y dnn.view.Axis

local TICKS = 5 -- about
local HEADROOM = 0.02 -- keeps curves off the frame

---@param number number
---@return boolean
local function is_finite(number) return number - number == 0 end

---@param low number
---@param high number
---@param least_step number
---@return number[] multiples of 1, 2 or 5 times a power of ten
---@return number step
local function round_numbers(low, high, least_step)
  local rough = math.max((high - low) / TICKS, least_step)
  local unit = 10.0 ^ math.floor(math.log(rough, 10))
  local step = unit
    * (rough < 1.5 * unit and 1 or rough < 3.5 * unit and 2 or rough < 7.5 * unit and 5 or 10)
  local numbers = {}
  for multiple = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) do
    numbers[#numbers + 1] = multiple * step
  end
  return numbers, step
end

---@param curves dnn.view.Curve[]
---@param key "xs"|"ys"
---@param scale fun(number: number): number
---@return number low
---@return number high below `low` if no number is finite
---@return boolean are_whole
local function extent(curves, key, scale)
  local low, high, are_whole = math.huge, -math.huge, true
  for _, curve in ipairs(curves) do
    for _, number in ipairs(curve[key]) do
      local scaled = scale(number)
      if is_finite(scaled) then
        low, high = math.min(low, scaled), math.max(high, scaled)
        are_whole = are_whole and number % 1 == 0
      end
    end
  end
  return low, high, are_whole
end

---@param curves dnn.view.Curve[]
---@param key "xs"|"ys"
---@param is_log? boolean
---@return dnn.view.Axis? axis unless there is nothing to put on it
function chart.axis(curves, key, is_log)
  local function scale(number) return is_log and math.log(number, 10) or number + 0.0 end
  local low, high, are_whole = extent(curves, key, scale)
  if low > high or not is_finite(high - low) then return nil end
  local margin = key == "ys" and (high - low) * HEADROOM or 0
  if high - low <= 1e-12 * math.abs(high) then
    margin = math.max(math.abs(low) / 10, low == 0 and 1 or 0)
  end
  low, high = low - margin, high + margin
  local axis =
    { ticks = {}, place = function(number) return (scale(number) - low) / (high - low) end }
  local by_decades = is_log and math.floor(high) > math.ceil(low)
  local numbers, step
  if is_log and not by_decades then
    numbers, step = round_numbers(10 ^ low, 10 ^ high, 0)
  else
    numbers, step = round_numbers(low, high, (by_decades or are_whole) and 1 or 0)
  end
  for i, number in ipairs(numbers) do
    local digits = math.max(6, math.ceil(math.log(math.abs(number) / step + 1, 10)) + 1)
    number = by_decades and 10 ^ number or number
    axis.ticks[i] = { at = axis.place(number), label = ("%%.%dg"):format(digits):format(number) }
  end
  return axis
end

---Calls `visit` with points along a curve, at most `gap` apart, on a canvas whose y runs downwards.
---The curve has a break wherever a number is not finite.
---@param drawn dnn.view.Chart
---@param curve dnn.view.Curve
---@param canvas { width: number, height: number, gap: number }
---@param visit fun(x: number, y: number)
function chart.follow(drawn, curve, canvas, visit)
  local from_x, from_y
  for i = 1, #curve.ys do
    local x = drawn.x.place(curve.xs[i]) * canvas.width
    local y = (1 - drawn.y.place(curve.ys[i])) * canvas.height
    if is_finite(x + y) then
      local dx, dy = x - (from_x or x), y - (from_y or y)
      local count = math.max(math.ceil(math.max(math.abs(dx), math.abs(dy)) / canvas.gap), 1)
      for back = 0, count - 1 do
        visit(x - dx * back / count, y - dy * back / count)
      end
      from_x, from_y = x, y
    else
      from_x, from_y = nil, nil
    end
  end
end

return chart
