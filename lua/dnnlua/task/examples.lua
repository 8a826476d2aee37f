-- Picks out and names single examples of a set that has been scored.
local errors = require "dnnlua.util.errors"
local host = require "dnnlua.tensor.host"
local numbers = require "dnnlua.util.numbers"

local examples = {}

examples.MOST_LISTED = 24

---@class dnn.BadExample
---@field index integer its place in the set
---@field text string what went wrong
---@field name? string its path or key
---@field draw? fun(pixels: dnn.Tensor): dnn.Tensor, dnn.Tensor truth and prediction; internal

---Gives each example the name of its file or record, if the set has such.
---@param set dnn.Dataset
---@param list { index: integer, name: string? }[]
function examples.add_names(set, list)
  local stream = set.source and set.source.stream
  if not stream then return end
  local indices = list[1] and host.numbers(set:indices())
  for _, example in ipairs(list) do
    example.name = select(2, stream.records:name(indices[example.index]))
  end
end

---@param badness dnn.Tensor a number for each example, on the CPU; one of 0 or less is not listed
---@param context dnn.TaskContext
---@param describe fun(index: integer): string
---@return dnn.BadExample[] examples the worst first
function examples.worst(badness, context, describe)
  if context.mistakes == 0 then return {} end
  local values, list = host.numbers(badness:eq(badness):where(badness, math.huge)), {}
  for rank, index in ipairs(numbers.ranking(values)) do
    if rank > (context.mistakes or examples.MOST_LISTED) or values[index] <= 0 then break end
    list[rank] = { index = index, text = describe(index) }
  end
  examples.add_names(assert(context.set), list)
  return list
end

---Lets a report draw an example. The function is no field of it, so a score stays plain data.
---@param example dnn.BadExample
---@param draw function
function examples.illustrate(example, draw) setmetatable(example, { __index = { draw = draw } }) end

---@param row dnn.Tensor one example's probabilities
---@return number[]
function examples.probabilities(row)
  local list = host.numbers(row)
  for _, probability in ipairs(list) do
    if probability ~= probability then
      errors.raise "the model gives NaN; its weights are damaged"
    end
  end
  return list
end

---A table with a row for each example, whose first cell is its name or else its place.
---@class dnn.PerImage: { [integer]: { [integer]: string|number, doubt: number?, text: string? } }
---@field header string[]

---@param task dnn.Task
---@param rows dnn.Tensor|table[] what the task has measured
---@param context dnn.TaskContext
---@return dnn.PerImage
function examples.tabulate(task, rows, context)
  local named, all = {}, { header = { "image" } }
  for index = 1, #rows do
    named[index] = { index = index }
  end
  examples.add_names(assert(context.set), named)
  for index, example in ipairs(named) do
    local row, cells = { example.name or index }, {}
    if task.tabulate then
      cells, row.doubt, row.text = task.tabulate(rows[index], context)
    end
    for i, cell in ipairs(cells) do
      all.header[i + 1], row[i + 1] = cell[1], cell[2]
    end
    all[index] = row
  end
  return all
end

return examples
