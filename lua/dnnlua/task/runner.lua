-- Runs a compiled function on batches of images, and tells which files cannot be read.
local autograd = require "dnnlua.tensor.autograd"
local errors = require "dnnlua.util.errors"
local preprocessing = require "dnnlua.data.transform.preprocessing"

---@class dnn.Runner
---@field preprocessing dnn.Preprocessing
---@field batch_size integer
---@field forward dnn.Compiled gives one or more tensors with a row for each image
local Runner = {}
Runner.__index = Runner

---@param fields dnn.Runner
---@return dnn.Runner
function Runner.new(fields) return setmetatable(fields, Runner) end

---Calls `visit` with each batch's results, on the CPU. A short last batch is padded, which costs
---less than compiling for its size.
---@param set dnn.Dataset
---@param visit fun(...: dnn.Tensor)
---@param most? integer examples in a batch
function Runner:run(set, visit, most)
  local size = math.min(self.batch_size, #set, most or #set)
  for x in set:batches { size = size } do
    local full = #x < size and x:pad(1, 0, size - #x) or x
    local results = { autograd.no_grad(function() return self.forward(full) end) }
    for i, result in ipairs(results) do
      results[i] = result:slice(1, 1, #x):to "cpu"
    end
    visit(table.unpack(results))
  end
end

---@param path string
---@return string? problem why it cannot be made into an input
---@package
function Runner:fault(path)
  local is_read, problem = errors.try(
    function() preprocessing.files(self.preprocessing, { path }):batches { size = 1 }() end
  )
  return not is_read and errors.without_place(problem) or nil
end

---Calls `visit` for each file, in order, with its result or else with what is wrong with it.
---@param paths string[]
---@param read fun(...: dnn.Tensor): any[] makes a batch's tensors into a result for each image
---@param visit fun(path: string, result?: any, problem?: string)
function Runner:each_file(paths, read, visit)
  local done, is_visiting = 0, false
  local function visit_batch(...)
    is_visiting = true
    for _, result in ipairs(read(...)) do
      done = done + 1
      visit(paths[done], result)
    end
    is_visiting = false
  end
  local function run(last)
    if done == last then return end
    local some = table.move(paths, done + 1, last, 1, {})
    self:run(preprocessing.files(self.preprocessing, some), visit_batch)
  end
  -- Files are only looked at one by one after a batch has failed, so good ones are decoded once.
  while done < #paths do
    local has_ended, problem = errors.try(run, #paths)
    if has_ended then return end
    if is_visiting then error(problem, 0) end
    local bad = done
    local fault
    repeat
      bad = bad + 1
      if bad > math.min(done + self.batch_size, #paths) then error(problem, 0) end
      fault = self:fault(paths[bad])
    until fault
    run(bad - 1)
    done = bad
    visit(paths[bad], nil, fault)
  end
end

return Runner
