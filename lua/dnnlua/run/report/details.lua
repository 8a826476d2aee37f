-- The part of a page that needs the net or the data: what details.json holds.
local json = require "dnnlua.util.json"
local map_nested = require "dnnlua.graph.nested"
local options = require "dnnlua.util.options"
local pictures = require "dnnlua.run.report.pictures"
local records = require "dnnlua.run.records"

local details = {}

local MOST_DRAWN = 12 -- examples that show their truth and their prediction
local NOT_TABLES = { worst = true, curves = true }

---@param confusion integer[][]
---@return integer[][] rows each is a predicted class and its count, then the next, and so on
local function packed(confusion)
  local rows = {}
  for label, counts in ipairs(confusion) do
    local row = {}
    for _, class in ipairs(options.sorted_keys(counts)) do
      row[#row + 1], row[#row + 2] = class, counts[class]
    end
    rows[label] = row
  end
  return rows
end

---@param mistakes { index: integer, draw: function? }[]
---@param set dnn.Dataset
---@return table[]
local function illustrated(mistakes, set)
  local places, shown = {}, {}
  for i, mistake in ipairs(mistakes) do
    places[i] = mistake.index
  end
  local is_drawn = mistakes[1] and mistakes[1].draw and #set.shape == 3 and set.source
  if is_drawn then mistakes = { table.unpack(mistakes, 1, math.min(#mistakes, MOST_DRAWN)) } end
  local urls = is_drawn and pictures.comparisons(set, mistakes) or pictures.examples(set, places)
  for i, mistake in ipairs(mistakes) do
    shown[i] =
      options.merge(mistake, { picture = urls[i], is_comparison = is_drawn and true or nil })
  end
  return shown
end

---A score's lists of named rows, such as one for each label, with their figures alone.
---@param score dnn.Score
---@return table<string, table[]>
local function tables_of(score)
  local tables = {}
  for title, list in pairs(score) do
    if
      not NOT_TABLES[title]
      and type(list) == "table"
      and type(list[1]) == "table"
      and list[1].name
    then
      tables[title] = {}
      for i, row in ipairs(list) do
        tables[title][i] = options.merge(records.figures_of(row), { name = tostring(row.name) })
      end
    end
  end
  return tables
end

---@param curves? dnn.Curve[]
---@return dnn.Curve[]? curves with only the digits that a chart can show
local function rounded(curves)
  local function round(item) return math.type(item) == "float" and json.rounded(item) or item end
  return map_nested(table.pack(curves), round)[1]
end

---@param score dnn.Score
---@param step integer at which it was taken
---@param set dnn.Dataset
---@return table?
function details.of_test(score, step, set)
  if score.confusion then
    return {
      step = step,
      classes = score.classes,
      confusion = packed(score.confusion),
      mistakes = illustrated(score.mistakes, set),
      curves = rounded(score.curves),
      auc = score.auc,
      threshold = score.threshold,
    }
  end
  local tables = tables_of(score)
  if not (next(tables) or score.worst or score.curves) then return nil end
  return {
    step = step,
    tables = tables,
    curves = rounded(score.curves),
    worst = score.worst and illustrated(score.worst, set),
  }
end

---@param net dnn.Module
---@param step integer
---@param set? dnn.Dataset
---@param test? table from `details.of_test`
---@return table
function details.new(net, step, set, test)
  return {
    format = records.FORMATS[records.DETAILS],
    version = records.VERSION,
    step = step,
    filters = pictures.filters(net, set),
    test = test,
  }
end

return details
