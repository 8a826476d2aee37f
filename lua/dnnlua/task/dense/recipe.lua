-- What `dnnlua finetune` does alike for masks and for boxes: the defaults and augmentation.
local augment = require "dnnlua.data.transform.augment"
local host = require "dnnlua.tensor.host"
local survey = require "dnnlua.data.source.survey"

local recipe = {}

local EPOCHS, MOST_EPOCHS, LEAST_STEPS, BATCH_SIZE, HEAD_RATE = 30, 100, 300, 8, 2e-3
local SIZES_SAMPLED = 64
local STRIDE, LEAST_SIDE = 32, 64 -- of a backbone's coarsest features

---@param set dnn.Dataset
---@return integer height, integer width the medians of its images'
local function usual_size(set)
  local stream = set.source.stream
  if not stream then return set.source.shape[2], set.source.shape[3] end
  local some = set:indices(survey.spread(#set, SIZES_SAMPLED))
  local facts = survey.facts(stream.records, stream.decoding, some)
  local function median(name)
    local sides = host.numbers(survey.column(facts, name))
    table.sort(sides)
    return sides[#sides // 2 + 1]
  end
  return median "height", median "width"
end

---The images' own size, if it has no more pixels than a square of `side`.
---@param set dnn.Dataset
---@param side integer
---@return integer[] size { height, width }
local function input_size(set, side)
  local height, width = usual_size(set)
  local scale = math.min(side / math.sqrt(height * width), 1)
  local function rounded(length)
    return math.max(math.floor(length * scale / STRIDE + 0.5) * STRIDE, LEAST_SIDE)
  end
  return { rounded(height), rounded(width) }
end

---A decoder learns from nothing, so a small set gets more epochs, to have enough steps.
---@param train dnn.Dataset
---@param side integer of the largest input
---@param is_trained boolean the model is for this task already, and keeps the size that it knows
---@return table defaults
function recipe.defaults(train, side, is_trained)
  local epochs = math.ceil(LEAST_STEPS / math.max(#train // BATCH_SIZE, 1))
  return {
    size = not is_trained and input_size(train, side) or nil,
    epochs = math.min(math.max(epochs, EPOCHS), MOST_EPOCHS),
    batch_size = BATCH_SIZE,
    head_lr = HEAD_RATE,
  }
end

---A test sees the whole image. Training sees it a little larger or smaller, and off its centre.
---@param size integer[]
---@param settings { crop: boolean, flip: boolean }
---@param train dnn.Dataset
---@return table training_steps
---@return table scoring_steps
function recipe.augment(size, settings, train)
  local steps, channels = {}, train.source.shape[1]
  if settings.crop then
    table.insert(steps, augment.jitter { share = 0.15, scale = { 0.75, 1.25 } })
  end
  table.insert(steps, augment.resize { size = size })
  if settings.flip then table.insert(steps, augment.flip()) end
  if channels == 1 or channels == 3 then
    table.insert(steps, augment.color_jitter { brightness = 0.2, contrast = 0.2 })
  end
  return steps, { augment.resize { size = size } }
end

return recipe
