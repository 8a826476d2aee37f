-- The words in which the op cases are written.
--
-- An input is a shape. Its numbers are uniform from `low` to `high`, by default -1 to 1; it has the
-- activations' dtype; and its gradient is checked. The functions below make other kinds.
--
-- A case's traits:
--   at_once   also runs uncompiled on the GPU
--   product   holds a convolution or matrix product, so it also runs in tf32
--   kernels   our families for tensor cores that it also runs on, whatever its size
--   no_fp32   a sum in it cancels too much to be held to fp32's tolerance
--   method    the name and settings of a pointwise method, whose layer and exports are checked too
--   depth     how many roundings add up in it; scales the tolerance (1 by default)
--   kinks     how many ReLUs or maxima act on rounded results, where a gradient can be rerouted
local merge = require("dnnlua.util.options").merge

local case = {}

-- Stays in f32 when activations have 16 bits. Products of it keep the size of their other operand.
function case.weight(shape)
  local fan_in = 1
  for dim = 2, #shape do
    fan_in = fan_in * shape[dim]
  end
  local bound = math.sqrt(3 / fan_in)
  return merge({ is_weight = true, low = -bound, high = bound }, shape)
end

function case.positive(shape) return merge(shape, { low = 0.5, high = 2 }) end

-- At least `gap` from 0.
function case.away_from_zero(shape, gap) return merge(shape, { gap = gap }) end

-- Has no gradient.
function case.constant(shape) return merge(shape, { is_constant = true }) end

function case.integers(shape, low, high, dtype)
  return merge(shape, { is_constant = true, low = low, high = high, dtype = dtype or "i32" })
end

function case.spell(list) return "[" .. table.concat(list, ", ") .. "]" end

-- Returns an empty list of cases, and a function that adds one.
function case.list(shared_traits)
  local cases = {}
  local function add(name, inputs, f, traits)
    local own = { name = name, inputs = inputs, f = f }
    cases[#cases + 1] = merge({ depth = 1, kinks = 0 }, shared_traits or {}, traits or {}, own)
  end
  return cases, add
end

return case
