-- Fine-tunes a pretrained model on a folder, a list or an LMDB.
--
-- Copy this file to change the recipe. It uses only what is promised, so the copy will work with
-- every later release. Or call it from a script:
--
--   local finetune = require "dnnlua.finetune"
--   local score, model = finetune { model = "timm/resnet18.a1_in1k", data = "pets", epochs = 5 }
local dnn = require "dnnlua"
local arguments = require "dnnlua.cli.arguments"

local aug = dnn.data.augment

local OPTIONS = {
  arguments.MODEL,
  {
    "data",
    "string",
    required = true,
    help = "class folders, with or without train/ and val/; a list; an LMDB",
  },
  {
    "task",
    { "classify", "multilabel", "regress" },
    "classify",
    help = "one label, several, or numbers",
  },
  { "label_column", "words|string", help = "a CSV's columns of targets, joined by commas" },
  { "group_column", "string", help = "its column of patients or the like, which no split divides" },
  { "path_column", "string", help = "its column of images" },
  { "root", "string", help = "the folder of a list's images" },
  { "val", "string", excludes = "val_share", help = "the set that chooses the best weights" },
  { "test", "string", help = "a set that chooses nothing, and is scored at the end" },
  { "size", "size", help = "the input, as SIDE or WIDTHxHEIGHT (default: the model's)" },
  {
    "channels",
    "count",
    help = "of the images, such as 4 for colour and depth (default: the model's)",
  },
  { "epochs", "count", 10, help = "passes over the data" },
  {
    "metric",
    "string",
    help = "the figure that chooses the weights, such as auc (default: the task's)",
  },
  { "patience", "count", help = "stop after so many epochs without a better score" },
  { "batch_size", "count", 32, flag = "--batch", help = "images in a step" },
  { "lr", "positive", help = "AdamW's peak rate (default: a hundredth of the weights' size)" },
  { "head_lr_mult", "amount", 5, help = "the head's rate, in units of that" },
  { "layer_decay", "fraction", 1, help = "each block's rate, in units of the next block's" },
  { "weight_decay", "amount", 0.05, help = "of filters" },
  { "freeze", "words|string", help = "layers to leave alone: paths or globs, joined by commas" },
  { "head_only", "boolean", false, excludes = "freeze", help = "leave all alone but the head" },
  { "lora", "count", excludes = "head_only", help = "train adapters of this rank, and the head" },
  { "freeze_batch_norm", "boolean", false, help = "keep its statistics, as small batches need" },
  { "flip", "boolean", true, help = "never mirror images" },
  { "crop", "boolean", true, help = "stretch whole images" },
  { "balance", "boolean", false, help = "show rare classes as often as common ones" },
  { "val_share", "fraction", help = "held out if there is no val set (default: 0.15)" },
  { "encoding", "string", help = "of a list or of --classes, unless it is UTF-8" },
  { "skip_bad", "boolean", help = "leave out and count what cannot be read" },
  { "seed", "integer", 0, help = "of the head, the split and the order" },
  { "restart", "boolean", help = "start afresh, in place of the run that is in the folder" },
}

local VAL_SHARE = 0.15
local CROP_AREA = { 0.7, 1 } -- of an image in training
local CROP_SIDE = 0.875 -- of a held-out image's short side
local MOST_IMBALANCE = 2 -- of the commonest class over the rarest, for accuracy to be a fair score
-- stylua: ignore
local BETTER = { -- A task knows this of its own metric.
  accuracy = "higher", balanced_accuracy = "higher", top5 = "higher", auc = "higher",
  mean_ap = "higher", mean_auc = "higher", r2 = "higher", mae = "lower", rmse = "lower",
}
local RELATIVE_RATE = 0.01
local RENEWALS, MOST_MOMENTUM = 2, 0.7 -- of batch norm's statistics in an epoch
local WARM_UP, AVERAGED = 0.1, 0.03 -- parts of the run

---@param settings table
---@param format string
---@param ... any
local function say(settings, format, ...)
  if not settings.quiet then io.stderr:write("dnnlua: " .. format:format(...) .. "\n") end
end

---A model that is given by its name starts without the rates and the freezing of its last job.
---@param settings table
---@return dnn.Model
local function load_model(settings)
  if type(settings.model) == "table" then return settings.model end
  local model = dnn.models.load(settings.model, settings.weights, {
    stages = settings.stages,
    level = settings.level,
    dialect = settings.dialect,
    quiet = settings.quiet,
  })
  for _, name in ipairs(dnn.models.list()) do
    if name == settings.model and not settings.weights then
      local advice = "pretrained ones have names such as timm/resnet18.a1_in1k"
      say(settings, "%s starts from random weights; %s", name, advice)
    end
  end
  model:unfreeze():unfreeze_batch_norm():set_multipliers { lr_mult = 1, decay_mult = 1 }
  return model
end

---What a resumed run must have started from. Its files may have moved since, so no path is in it.
---@param model dnn.Model
---@param source string
---@return table
local function describe_origin(model, source)
  local size = 0
  for _, parameter in ipairs(model:parameters()) do
    size = size + parameter:detach():to("cpu"):norm():item()
  end
  return { model = source:match "([^/]*)/*$", size_of_weights = size }
end

---@param model dnn.Model
---@param path string
---@param settings table
---@param classes? string[]|string
---@return dnn.Dataset
---@return dnn.Dataset? held_out
local function open_set(model, path, settings, classes)
  return dnn.models.open_data(model, path, {
    resize = false,
    mean = settings.mean,
    std = settings.std,
    classes = classes,
    channels = settings.channels,
    encoding = settings.encoding,
    skip_bad = settings.skip_bad,
    task = settings.task,
    label_column = settings.label_column,
    path_column = settings.path_column,
    group_column = settings.group_column,
    root = settings.root,
  })
end

---Opens a set that is only scored. It must be one set, with the training set's classes.
---@param model dnn.Model
---@param path string
---@param settings table
---@param train dnn.Dataset
---@return dnn.Dataset
local function open_held_out(model, path, settings, train)
  local set, second = open_set(model, path, settings, train.classes or train.target_names)
  if second then error(path .. " holds two sets; name the one to score", 0) end
  return set
end

---@param model dnn.Model
---@param settings table
---@return dnn.Dataset train
---@return dnn.Dataset val
local function open_data(model, settings)
  local train, val = open_set(model, settings.data, settings, settings.classes)
  if settings.val and val then
    error(
      settings.data .. " has a val set of its own; leave out --val, or name its training set",
      0
    )
  end
  if settings.val then val = open_held_out(model, settings.val, settings, train) end
  if train.target_names then
    say(settings, "the targets are %s", table.concat(train.target_names, ", "))
  elseif #train.classes < 2 then
    error(settings.data .. " has one class, and a classifier needs two", 0)
  end
  if val and settings.val_share then
    say(settings, "%s has a val set of its own, so no share is held out", settings.data)
  elseif not val then
    train, val = train:split { share = settings.val_share or VAL_SHARE, seed = settings.seed }
    say(settings, "%s has no val set, so %d of its images are held out", settings.data, #val)
  end
  return settings.balance and train:balance() or train, val
end

---@param size integer[] { height, width }
---@param settings table
---@return table
local function training_steps(size, settings)
  local flip = settings.flip and aug.flip() or nil
  if not settings.crop then return { aug.resize { size = size }, flip } end
  local aspect = { size[2] / size[1] * 3 / 4, size[2] / size[1] * 4 / 3 }
  local patch = aug.random_resized_crop { size = size, area = CROP_AREA, aspect = aspect }
  return { patch, flip }
end

---@param size integer[] { height, width }
---@param settings table
---@return table
local function scoring_steps(size, settings)
  if not settings.crop then return { aug.resize { size = size } } end
  local height, width = math.floor(size[1] / CROP_SIDE), math.floor(size[2] / CROP_SIDE)
  local resize = height == width and aug.resize { short_side = height }
    or aug.resize { size = { height, width }, keep_aspect = true }
  return { resize, aug.center_crop { size = size } }
end

---Chooses which layers learn, and how fast.
---@param model dnn.Model
---@param head string its path
---@param settings table
local function set_rates(model, head, settings)
  model
    :set_multipliers { only = head, lr_mult = settings.head_lr_mult }
    :decay_rates(settings.layer_decay)
  for _, parameter in ipairs(model:parameters()) do
    local is_filter = parameter:dim() == 2 or parameter:dim() == 4 -- not a bias, a norm or a token
    if not is_filter then parameter.decay_mult = 0 end
  end
  local frozen = settings.head_only and { except = head }
    or settings.freeze and { only = settings.freeze }
  if frozen then model:freeze(frozen):freeze_batch_norm(frozen) end
  if settings.freeze_batch_norm then model:freeze_batch_norm() end
end

---Adam moves a weight by about its rate, whatever its size, and sizes differ tenfold between one
---pretraining and another. So the default goes with the middle one of the layers' sizes.
---@param model dnn.Model
---@return number
local function default_rate(model)
  local sizes = {}
  for _, parameter in ipairs(model:parameters()) do
    local weights = parameter:dim() > 1 and parameter:detach():to "cpu"
    sizes[#sizes + 1] = weights and weights:norm():item() / math.sqrt(weights:numel()) or nil
  end
  table.sort(sizes)
  local rate = tonumber(("%.1e"):format(RELATIVE_RATE * sizes[#sizes // 2 + 1])) or 0
  if rate <= 0 then error("most of the model's weights are 0; give it --weights", 0) end
  return rate
end

---Where classes are unequal, accuracy would choose the weights that neglect the rare ones.
---@param val dnn.Dataset
---@param settings table
---@return string? metric unless it is the task's own
local function choose_metric(val, settings)
  if settings.metric or val.targets ~= "label" then return settings.metric end
  local counts, least, most = {}, math.huge, 0
  for _, label in ipairs(val:labels():totable()) do
    counts[label] = (counts[label] or 0) + 1
  end
  for _, count in pairs(counts) do
    least, most = math.min(least, count), math.max(most, count)
  end
  if most <= MOST_IMBALANCE * least then return nil end
  say(settings, "the classes are unequal, so their mean recall chooses the best weights")
  return "balanced_accuracy"
end

---@param model dnn.Model
---@param train dnn.Dataset
---@param val dnn.Dataset
---@param settings table
---@param origin? table
---@return dnn.Score score of the best weights
local function train_model(model, train, val, settings, origin)
  local batch = math.min(settings.batch_size, #train)
  local steps = #train // batch * settings.epochs
  -- At their usual pace, the statistics would still be the old images' when a short epoch ends.
  model:hasten_batch_norm(math.min(RENEWALS / (#train // batch), MOST_MOMENTUM))
  local rate =
    dnn.schedule.warmup(dnn.schedule.cosine(settings.lr), { steps = math.ceil(WARM_UP * steps) })
  local metric = choose_metric(val, settings)
  local solver = dnn.Solver {
    net = model,
    train = train,
    test = val,
    batch_size = batch,
    epochs = settings.epochs,
    optimizer = dnn.optim.AdamW(model, { lr = rate, weight_decay = settings.weight_decay }),
    average = 1 - 1 / math.max(AVERAGED * steps, 2),
    keep = "best",
    metric = metric,
    better = BETTER[metric],
    patience = settings.patience,
    seed = settings.seed,
    out = settings.out,
    recipe = origin,
    restart = settings.restart,
    quiet = settings.quiet,
  }
  solver:run()
  return dnn.evaluate(model, val, { batch_size = batch })
end

---@param given table
---@return dnn.Score score of the weights that were kept, on the held-out set
---@return dnn.Model model
---@return dnn.Score? test_score
local function finetune(given)
  local settings =
    arguments.check("finetune", given, { OPTIONS, { "out", "string" }, { "quiet", "boolean" } })
  if arguments.same_file(settings.data, settings.out) then
    error("--out is the data's folder; give the run one of its own", 0)
  end
  if settings.task == "regress" then -- A number may be a size or a place, which these would change.
    settings.flip, settings.crop = false, false
  end
  dnn.seed(settings.seed)
  local model = load_model(settings)
  local origin = type(settings.model) == "string" and describe_origin(model, settings.model) or nil
  local train, val = open_data(model, settings)
  local test = settings.test and open_held_out(model, settings.test, settings, train)
  local size = settings.size or { table.unpack(model.input_shape, 2) }
  train:augment(training_steps(size, settings))
  val:augment(scoring_steps(size, settings))
  if test then test:augment(scoring_steps(size, settings)) end
  if settings.out and not settings.restart then
    dnn.data.match_run(settings.out, train, val, test)
  end
  local head = dnn.models.adapt(model, val, { task = settings.task, train = train })
  settings.lr = settings.lr or default_rate(model)
  if settings.lora then dnn.models.add_lora(model, settings.lora) end
  set_rates(model, head, settings)
  local score = train_model(model, train, val, settings, origin)
  return score,
    model,
    test and dnn.evaluate(model, test, { batch_size = settings.batch_size, trained_on = train })
end

-- `require` passes a module its name and its file.
if select(2, ...) == debug.getinfo(1, "S").source:sub(2) then return finetune end

return arguments.main({
  name = "finetune",
  description = "Gives a model a new head, and trains it on your images.",
  options = {
    { "out", "string", required = true, help = "the run's folder; a run that was stopped goes on" },
    OPTIONS,
  },
  run = function(flags)
    local score, _, test_score = finetune(flags)
    print(score)
    if test_score then print(("the test set, which chose nothing:\n%s"):format(test_score)) end
  end,
}, ...)
