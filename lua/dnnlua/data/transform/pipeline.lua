-- A list of augmentation steps, sorted into the work of the host and that of the device.
--
-- Steps that move pixels go to C as `moves`, where they become one view for each sample. The others
-- are tensor ops, which read their random numbers from the columns of a raw batch's `draws`.
local augment = require "dnnlua.data.transform.augment"
local boxes = require "dnnlua.data.transform.boxes"
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local errors = require "dnnlua.util.errors"
local masks = require "dnnlua.data.transform.masks"
local options = require "dnnlua.util.options"
local resample = require "dnnlua.ops.resample"
local shapes = require "dnnlua.graph.shape"
local steps = require "dnnlua.data.transform.steps"

---@class dnn.AugmentList: { [integer]: dnn.AugmentStep|function }
---@field fill? number|"edge" for what padding, shifts and turns bring in; 0 by default
---@field mask_fill? number the same for masks: by default the first class, or 0
---@field antialias? boolean false resizes by plain bilinear interpolation
---@field filter? dnn.Filter by default the one that the set was opened with
---@field draft? boolean a streamed JPEG that is seen much smaller is decoded smaller, and sooner
---@field align_corners? boolean a resize keeps the centres of the corner pixels

---@class dnn.Pipeline
---@field shape dnn.Shape of one result
---@field steps dnn.AugmentStep[]
---@field moves dnn.Move[]
---@field draws number[] each is drawn from Beta(this, this), so 1 is uniform
---@field fill number
---@field mask_fill? number
---@field repeats_edges boolean in place of the fill
---@field antialias boolean
---@field filter dnn.Filter
---@field is_cubic boolean that filter is used, and is bicubic
---@field draft boolean
---@field align_corners boolean
---@field follow? fun(targets: dnn.Tensor, raw: dnn.RawImages, shape: dnn.Shape): dnn.Tensor
---@field is_empty boolean the host has nothing to plan
---@field has_function? boolean a step is the user's own
---@field needs_one_size boolean the result's size depends on the image's
---@field resamples boolean a result's pixels are not just some of the image's
---@field classes? string[]
---@field is_bgr? boolean
---@field package effects { step: dnn.AugmentStep, before: integer }[] with the draws before its own
local Pipeline = {}
Pipeline.__index = Pipeline

local OPTIONS = {
  fill = { "any", 0 },
  mask_fill = { "number" },
  antialias = { "boolean", true },
  filter = { decoding.FILTERS },
  draft = { "boolean", false },
  align_corners = { "boolean", false },
}

-- `flip` in place of `flip()` is a slip, and no step of the user's own.
local IS_MAKER = {}
for _, make in pairs(augment) do
  IS_MAKER[make] = true
end

local SETS_SIZE =
  { stretch = true, centre_crop = true, random_crop = true, resized_crop = true, letterbox = true }
local RESAMPLES = {
  stretch = true,
  scale = true,
  cover = true,
  resized_crop = true,
  rotate = true,
  distort = true,
  letterbox = true,
}
local SHOWS_ALL = { stretch = true, letterbox = true, pad = true }

---@package
function Pipeline:find_shape()
  local height, width, random_step = self.shape[2], self.shape[3], nil
  for _, move in ipairs(self.moves) do
    if SETS_SIZE[move.kind] then
      height, width, random_step, self.needs_one_size = move.height, move.width, nil, false
    elseif move.kind == "pad" then
      height, width = height + 2 * move.height, width + 2 * move.width
    elseif move.kind == "scale" then
      local side = math.min(height, width)
      height, width = height * move.low // side, width * move.low // side
      if move.low < move.high then
        random_step = "a resize to a random size needs a crop after it"
      end
    elseif move.kind == "cover" then
      local ratio = math.min(height / move.height, width / move.width)
      height, width = math.floor(height / ratio + 0.5), math.floor(width / ratio + 0.5)
    elseif move.kind == "jitter" then
      random_step = "jitter needs a resize or a letterbox after it"
    end
    self.resamples = self.resamples or RESAMPLES[move.kind] == true
  end
  if random_step then errors.raise("augment: %s", random_step) end
  self.shape = { self.shape[1], height, width }
end

---@param step dnn.AugmentStep
---@param source dnn.Source
---@package
function Pipeline:add(step, source)
  local kind, held = steps.KINDS[step.name], source.dtype .. " " .. shapes.format(source.shape)
  local is_picture = decoding.gives_levels(source)
    and (source.shape[1] == 1 or source.shape[1] == 3)
  if step.name == "function" then
    self.has_function = true
  elseif #source.shape ~= 3 or source.dtype ~= "u8" and source.dtype ~= "f32" then
    errors.raise("%s needs u8 or f32 images [C, H, W], and the set has %s", step.name, held)
  elseif kind.needs_colours and not is_picture then
    errors.raise("%s needs grey or colour bytes, and the set has %s", step.name, held)
  elseif kind.mixes and source.targets == "boxes" then
    errors.raise("%s cannot mix images that have boxes", step.name)
  elseif step.name == "cutmix" and masks.are_targets_of(source) then
    errors.raise "cutmix cannot mix images that have masks"
  end
  table.insert(self.steps, step)
  if kind.move then return table.insert(self.moves, steps.move_of(step)) end
  local draws = kind.draws(step)
  table.insert(self.effects, { step = step, before = #self.draws })
  table.move(draws, 1, #draws, #self.draws + 1, self.draws)
end

---How a source's targets follow the moves, if they lie in the image.
---@param source dnn.Source
---@return function?
---@package
function Pipeline:follower(source)
  if source.targets == "boxes" then
    -- A test must count the boxes that have become too small to find, or it would score too high.
    local keeps_all = #self.draws == 0
    for _, move in ipairs(self.moves) do
      keeps_all = keeps_all and SHOWS_ALL[move.kind]
    end
    return function(targets, raw, shape)
      return boxes.follow(targets, raw.framings, not keeps_all and shape or nil)
    end
  elseif masks.are_targets_of(source) then
    return masks.follower(source, self)
  end
  return nil
end

---@param list dnn.AugmentList
---@param source dnn.Source
---@param classes? string[]
---@return dnn.Pipeline
function Pipeline.new(list, source, classes)
  local named, count = {}, 0
  for key, value in pairs(options.check("augment", "its steps", list, "table")) do
    if math.type(key) == "integer" then
      count = math.max(count, key)
    else
      named[key] = value
    end
  end
  if named.name then errors.raise "augment takes a list of steps: set:augment { step }" end
  local self = setmetatable(options.read("augment", named, OPTIONS), Pipeline)
  self.shape, self.classes, self.is_bgr = source.shape, classes, source.is_bgr
  self.repeats_edges = self.fill == "edge"
  self.fill = self.repeats_edges and 0
    or options.check("augment", 'fill, unless it is "edge",', self.fill, "number")
  self.steps, self.moves, self.draws, self.effects = {}, {}, {}, {}
  self.needs_one_size, self.resamples = true, false
  for i = 1, count do
    local step = list[i]
    if type(step) == "function" and not IS_MAKER[step] then
      step = { name = "function", run = step }
    end
    if type(step) ~= "table" or not steps.KINDS[step.name] then
      local message = "augment: step %d is %s; make it with one of dnn.data.augment, such as flip()"
      errors.raise(message, i, errors.show(list[i]))
    end
    self:add(steps.read(step --[[@as table]]), source)
  end
  self.is_empty = #self.moves == 0 and #self.draws == 0
  if #self.moves > 0 then
    self:find_shape()
    self.follow = self:follower(source)
  end
  local is_read_cubic = source.stream and source.stream.decoding.is_cubic
  self.filter = self.filter or is_read_cubic and "bicubic" or "bilinear"
  self.is_cubic = self.filter == "bicubic" and self.antialias and self.resamples
  return self
end

---A function from a batch's spans to its raw form, for images that lie back to back on the device.
---@param sizes dnn.Tensor i32 [N, 2]
---@param pass dnn.Pass
---@param name_of fun(index: integer): string
---@return fun(spans: dnn.Spans): dnn.RawImages
function Pipeline:planner(sizes, pass, name_of)
  local planner = core.planner(self, sizes, self.shape[1], pass.size, pass.device)
  return function(spans)
    local raw, why, index = planner:plan(spans)
    if not raw then errors.raise("%s: %s", name_of(index), why) end
    return raw --[[@as dnn.RawImages]]
  end
end

---@param pixels dnn.Tensor
---@param raw dnn.RawImages
---@return dnn.Tensor images f32, in stored units
function Pipeline:resample(pixels, raw)
  local shape = raw.size and { self.shape[1], raw.size.height, raw.size.width } or self.shape
  return resample(pixels, raw.views, shape, { fill = self.fill })
end

---Runs the steps that work on stored values, or those that work on normalised ones.
---@param stage dnn.AugmentStage
---@param raw dnn.RawBatch
---@param x dnn.Tensor
---@param labels dnn.Tensor
---@return dnn.Tensor x
---@return dnn.Tensor labels
function Pipeline:apply(stage, raw, x, labels)
  if stage == "stored" and self.follow then
    labels = self.follow(labels, raw --[[@as dnn.RawImages]], x.shape)
  end
  for _, effect in ipairs(self.effects) do
    local kind = steps.KINDS[effect.step.name]
    if kind.stage == stage then
      local function draw(i) return raw.draws:select(2, effect.before + i):reshape(#x, 1, 1, 1) end
      x = x.dtype == "f32" and x or x:to "f32" -- a copy would be stored, if the effect slices it
      x, labels = kind.effect(effect.step, x, labels, draw, self)
    end
  end
  return x, labels
end

return Pipeline
