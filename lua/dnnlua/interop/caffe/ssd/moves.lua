-- What an AnnotatedData layer does to an image's geometry, as steps of the loader: it expands the
-- image, takes one of the crops that its samplers propose, and resizes that.
local augment = require "dnnlua.data.transform.augment"
local message = require "dnnlua.util.protobuf.message"
local options = require "dnnlua.util.options"

local moves = {}

local MOST_SAMPLERS, MOST_TRIALS, LARGEST_EXPANSION = 24, 1 << 16, 16

-- The fork heeds only the first of these kinds that a constraint has.
local OVERLAPS = {
  { "jaccard_overlap", "union" },
  { "sample_coverage", "crop" },
  { "object_coverage", "object" },
}

local CONSTRAINT = {}
for _, kind in ipairs(OVERLAPS) do
  CONSTRAINT["min_" .. kind[1]], CONSTRAINT["max_" .. kind[1]] = message.number(), message.number()
end

moves.SAMPLER = {
  use_original_image = true,
  sampler = { min_scale = 1, max_scale = 1, min_aspect_ratio = 1, max_aspect_ratio = 1 },
  sample_constraint = CONSTRAINT,
  max_sample = message.whole(MOST_TRIALS),
  max_trials = message.whole(100),
}

---@param fields table of a move in core/loader/pipeline.h
---@return dnn.AugmentStep
local function move(fields) return { name = "move", move = fields } end

---@param constraint dnn.proto.Message
---@return table fields of a move
local function overlap_of(constraint)
  for _, kind in ipairs(OVERLAPS) do
    local least, most = constraint["min_" .. kind[1]], constraint["max_" .. kind[1]]
    if least or most then
      return { overlap = kind[2], least_overlap = least or 0, most_overlap = most or 1 }
    end
  end
  return { overlap = "any", least_overlap = 0, most_overlap = 1 }
end

---@param given dnn.proto.Message a batch_sampler
---@return dnn.AugmentStep
local function proposal(given)
  local sampler = given.sampler
  if
    not (
      sampler.min_scale > 0
      and sampler.min_scale <= sampler.max_scale
      and sampler.max_scale <= 1
    )
  then
    message.reject(sampler, "min_scale", "it needs 0 < min_scale <= max_scale <= 1")
  elseif
    not (sampler.min_aspect_ratio > 0 and sampler.min_aspect_ratio <= sampler.max_aspect_ratio)
  then
    message.reject(sampler, "min_aspect_ratio", "it needs 0 < min_aspect_ratio <= max_aspect_ratio")
  elseif given.max_trials > MOST_TRIALS then
    message.reject(given, "max_trials", "max_trials is over the limit of %d", MOST_TRIALS)
  end
  return move(options.merge(overlap_of(given.sample_constraint), {
    kind = "propose",
    low = sampler.min_scale,
    high = sampler.max_scale,
    narrowest = sampler.min_aspect_ratio,
    widest = sampler.max_aspect_ratio,
    most = math.min(given.max_sample, MOST_TRIALS),
    trials = given.max_trials,
  }))
end

---@param changes dnn.proto.Message a transform_param
---@return dnn.AugmentStep? resize if it has a resize_param
function moves.resize(changes)
  local param = message.given(changes, "resize_param")
  if not param then return nil end
  if param.resize_mode == "FIT_SMALL_SIZE" then
    message.reject(param, "resize_mode", "FIT_SMALL_SIZE is not supported; use WARP")
  elseif param.height == 0 or param.width == 0 then
    message.reject(param, nil, "resize_param needs a height and a width")
  end
  local fit = param.resize_mode == "WARP" and augment.resize or augment.letterbox
  return fit { size = { param.height, param.width } }
end

---@param layer dnn.proto.Message
---@param changes dnn.proto.Message its transform_param
---@return dnn.AugmentStep[]
function moves.of(layer, changes)
  local steps, param, expansion = {}, layer.annotated_data_param, changes.expand_param
  if expansion.max_expand_ratio > LARGEST_EXPANSION then
    local problem = "max_expand_ratio is over the limit of %d"
    message.reject(expansion, "max_expand_ratio", problem, LARGEST_EXPANSION)
  elseif expansion.max_expand_ratio > 1 then
    steps[1] = move {
      kind = "expand",
      low = expansion.prob,
      narrowest = 1,
      widest = expansion.max_expand_ratio,
    }
  end
  if #param.batch_sampler > MOST_SAMPLERS then
    message.reject(param, "batch_sampler", "there may be at most %d batch_samplers", MOST_SAMPLERS)
  end
  for _, sampler in ipairs(param.batch_sampler) do
    if sampler.use_original_image then table.insert(steps, proposal(sampler)) end
  end
  if param.batch_sampler[1] then table.insert(steps, move { kind = "choose" }) end
  local resize = moves.resize(changes)
  if steps[1] and not resize then
    message.reject(
      changes,
      nil,
      "samplers and expand_param give many sizes, so they need a resize_param"
    )
  end
  steps[#steps + 1] = resize
  return steps
end

return moves
