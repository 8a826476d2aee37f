-- A run goes on with the data that it began with, and release 0.1.0 read data by other rules. It
-- dropped alpha, kept the high byte of 16 bits, turned only JPEGs upright, had no bicubic filter,
-- rounded crops down, split an image's lines and copies, and counted every list's numbers from 0.
local Pipeline = require "dnnlua.data.transform.pipeline"
local classes = require "dnnlua.data.classes"
local errors = require "dnnlua.util.errors"
local folder = require "dnnlua.io.run_folder"
local json = require "dnnlua.util.json"
local options = require "dnnlua.util.options"
local ranks = require "dnnlua.device.ranks"
local safetensors = require "dnnlua.io.safetensors"
local sampling = require "dnnlua.data.sampling"

local first_release = {}

local VERSION = "0.1.0"
local DECODING = {
  drops_alpha = true,
  turns_only_jpeg = true,
  is_cubic = false,
  gives_floats = false,
  low = 0,
  high = 0,
}

---That release wrote no digest. The files that continue its runs name it in their recipe.
---@param out string
---@return table? recipe if that release began the run in the folder
local function stored_recipe(out)
  for _, path in ipairs { out .. "/" .. folder.MODEL, table.unpack(folder.checkpoints(out)) } do
    local is_read, metadata = errors.try(safetensors.metadata, path)
    local training = is_read and json.decode_figures(metadata.training or "")
    if training and type(training.recipe) == "table" then
      if training.digest and training.recipe.release ~= VERSION then return nil end
      return training.recipe
    end
  end
  return nil
end

---@param set dnn.Dataset
local function restore_split(set)
  local cut = set.cut
  if not cut then return end
  restore_split(cut.whole)
  local parts = { sampling.split(cut.whole:strata(), cut.share, cut.seed, {}) }
  set.members = sampling.indices(parts[cut.side])
end

---@param set dnn.Dataset
---@param is_finetune boolean whose crops took no account of an oblong size
---@return dnn.AugmentList
local function first_steps(set, is_finetune)
  local now = set.pipeline
  local list = { antialias = now.antialias, align_corners = now.align_corners, draft = true }
  list.fill = now.repeats_edges and "edge" or now.fill
  for i, step in ipairs(now.steps) do
    list[i] = options.merge(step)
    if step.name == "center_crop" then
      list[i].round = "down"
    elseif is_finetune and step.name == "random_resized_crop" then
      list[i].aspect = nil
    elseif is_finetune and step.keep_aspect then
      list[i] = { name = "resize", short_side = math.max(table.unpack(step.size)) }
    end
  end
  return list
end

---@param set dnn.Dataset
---@param names any those of the run's classes
local function restore_classes(set, names)
  if type(names) ~= "table" or not (set.classes and classes.are_numbers(set.classes)) then
    return
  end
  if #names <= #set.classes then return end
  local is_matched, relabelled = errors.try(set.with_classes, set, names, "the run")
  if is_matched then
    set.source, set.classes = relabelled.source, names
  end
end

---Gives sets the pixels, the split and the numbered classes that the run in a folder began with, if
---an earlier release had other rules for those. A Solver does this for its own sets, so call it
---only if your script needs their lengths, classes or statistics beforehand.
---@param out string the run's folder, which need not exist
---@param ... dnn.Dataset? with their augmentation
---@return boolean is_older whether an earlier release began that run
function first_release.match_run(out, ...)
  options.check("dnn.data.match_run", "the folder", out, "string")
  local own = ranks.rank == 0 and stored_recipe(out)
  local recipe = json.decode_figures(ranks.broadcast(own and json.encode(own) or ""))
  if not recipe then return false end
  local is_finetune = type(recipe.recipe) == "table" and recipe.recipe.size_of_weights ~= nil
  local reopened = {}
  for i = 1, select("#", ...) do
    local set = select(i, ...)
    if type(set) == "table" and set.source and not set.release then
      local source, steps = set.source, first_steps(set, is_finetune)
      if source.reopen then
        reopened[source] = reopened[source] or source.reopen(DECODING)
        set.source = reopened[source]
      end
      restore_split(set)
      restore_classes(set, type(recipe.train) == "table" and recipe.train.classes)
      set.pipeline, set.release = Pipeline.new(steps, set.source, set.classes), VERSION
      if set.balanced_groups then set:balance() end
    end
  end
  return true
end

---Fills in what that release did not store, or spelled in another way.
---@param recipe table the stored one
---@param own table the recipe of the run that is to go on
---@param settings dnn.SolverOptions
function first_release.update_recipe(recipe, own, settings)
  recipe.metric, recipe.better, recipe.operations = own.metric, own.better, nil
  recipe.release = own.release
  local shares_levels = settings.test
    and settings.test.normalization == settings.train.normalization
  if shares_levels and type(recipe.test) == "table" and own.test then
    recipe.test.mean, recipe.test.std = own.test.mean, own.test.std
  end
end

return first_release
