-- 95% confidence intervals for a score's figures.
--
-- The set is scored again with one part after another left out, and the spread of those scores
-- gives the standard error (the delete-a-group jackknife). Images of one patient are not
-- independent, so a group is always left out whole.
local folds = require "dnnlua.task.folds"
local options = require "dnnlua.util.options"
local sampling = require "dnnlua.data.sampling"
local state = require "dnnlua.tensor.state"

local intervals = {}

local Z = 1.959964

-- Student's t at 97.5%, by the degrees of freedom, of which there is one less than the parts.
-- stylua: ignore
local T = {
  12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228,
  2.201, 2.179, 2.160, 2.145, 2.131, 2.120, 2.110, 2.101, 2.093,
}

---Wilson's interval, which holds for few examples and for shares near 0 or 1 too.
---@param share number
---@param count number
---@return number[] ends
function intervals.of_share(share, count)
  local middle = share + Z * Z / (2 * count)
  local half = Z * math.sqrt(share * (1 - share) / count + Z * Z / (4 * count * count))
  local scale = 1 + Z * Z / count
  return { math.max((middle - half) / scale, 0), math.min((middle + half) / scale, 1) }
end

---@param rows dnn.Tensor|table[]
---@param places integer[]
---@return dnn.Tensor|table[]
local function pick(rows, places)
  if state.is_tensor(rows) then return rows:index_select(1, sampling.indices(places)) end
  local picked = {}
  for i, place in ipairs(places) do
    picked[i] = rows[place]
  end
  return picked
end

---@param partial table[] the score without each part
---@param name string
---@return number? margin half of the interval's width, unless a score lacks the figure
local function margin_of(partial, name)
  local count, mean, squares = #partial, 0, 0
  for _, score in ipairs(partial) do
    if type(score[name]) ~= "number" then return nil end
    mean = mean + score[name] / count
  end
  for _, score in ipairs(partial) do
    squares = squares + (score[name] - mean) ^ 2
  end
  return T[count - 1] * math.sqrt(squares * (count - 1) / count)
end

---@param set dnn.Dataset
---@return integer count of its groups, or else of its examples
local function count_independent(set)
  local groups = set.source and set.source.groups
  return groups and #folds.deal(set, 1000, 0) or #set
end

---@param task dnn.Task
---@param score dnn.Score
---@param rows dnn.Tensor|table[] from which it was made
---@param context dnn.TaskContext
---@return table<string, number[]> intervals by the figures' names
function intervals.of(task, score, rows, context)
  local set = assert(context.set)
  local parts, partial, found = folds.deal(set, #T + 1, 0), {}, {}
  if #parts < 2 then return found end
  for i in ipairs(parts) do
    local some = pick(rows, folds.others(parts, i))
    partial[i] = task.score(some, options.merge(context, { mistakes = 0 }))
  end
  for name in pairs(task.metrics) do
    local figure, margin = score[name], margin_of(partial, name)
    if margin and options.matches_glob(name, task.shares) then
      -- A share is given the interval of as many coin tosses as would have that standard error.
      local tosses = figure * (1 - figure) * (Z / margin) ^ 2
      if margin < 1e-9 then tosses = count_independent(set) end
      found[name] = intervals.of_share(figure, math.max(tosses, 1))
    elseif margin then
      local least, most = table.unpack(task.limits[name] or { -math.huge, math.huge })
      found[name] = { math.max(figure - margin, least), math.min(figure + margin, most) }
    end
  end
  if found.accuracy and score.accuracy_interval and not (set.source or {}).groups then
    found.accuracy = score.accuracy_interval -- which is exact
  end
  return found
end

---@param found table<string, number[]>
---@return string
function intervals.describe(found)
  if not next(found) then return "there are too few images or groups for a confidence interval" end
  local words = {}
  for i, name in ipairs(options.sorted_keys(found)) do
    words[i] = ("%s %.3g to %.3g"):format(name, table.unpack(found[name]))
  end
  return "with 95% confidence: " .. table.concat(words, ", ")
end

return intervals
