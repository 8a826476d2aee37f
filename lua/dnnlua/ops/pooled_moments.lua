-- Batch norm's sums over the batches of all ranks.
local Value = require "dnnlua.compile.views"
local moments = require "dnnlua.ops.moments"
local ranks = require "dnnlua.ranks"
local shapes = require "dnnlua.compile.shape"
local sum = require "dnnlua.ranks.sum"

---Each rank's moments go into a row of their own, so that one sum gathers them. Joining them from
---there keeps the variance's digits, which a sum of squares would lose.
---@param x dnn.Value
---@param device dnn.Device
---@return dnn.Normand normand
---@return dnn.Value count of the elements in each channel
return function(x, device)
  local own = moments.of_batch(x)
  local rows = shapes.with(shapes.filled(#x.shape, 1), 1, ranks.count)
  local row = Value.index(rows, 1):eq(ranks.rank)
  local terms =
    { row:where(own.mean, 0), row:where(own.variance, 0), row:where(x:count() / x.shape[2], 0) }
  for i, term in ipairs(terms) do
    terms[i] = term:cast "f32"
  end
  local means, variances, counts = table.unpack(sum.values(terms, device))
  local count = counts:sum { 1 }
  local mean = (means * counts):sum { 1 } / count
  local spread = (variances + (means - mean) * (means - mean)) * counts
  return moments.given(x, mean, spread:sum { 1 } / count), count
end
