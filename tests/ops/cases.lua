-- The table of op cases, which drives every check of the ops. case.lua explains how to add one.
local cases = {}

for _, group in ipairs {
  "pointwise",
  "rearrange",
  "order",
  "indexing",
  "reduce",
  "products",
  "windows",
  "norms",
  "losses",
  "blocks",
  "tiles",
} do
  local members = require("tests.ops.cases." .. group)
  table.move(members, 1, #members, #cases + 1, cases)
end

return cases
