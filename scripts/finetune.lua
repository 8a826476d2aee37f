-- Fine-tunes a pretrained model on a folder, a list or an LMDB.
--
-- Copy this file to change the recipe. It uses only what is promised, so the copy will work with
-- every later release. Or call it from a script:
--
--   local finetune = require "dnnlua.finetune"
--   local score, model = finetune { model = "timm/resnet18.a1_in1k", data = "pets", epochs = 5 }
local dnn = require "dnnlua"
local arguments = require "dnnlua.cli.arguments"
local output = require "dnnlua.cli.output"

local aug = dnn.data.augment

---@param text string
---@return string|integer|false column its heading or its number; "none" gives false
local function read_column(text) return text ~= "none" and (arguments.to.count(text) or text) end

---@param text string
---@return (number[]|string)? range
---@return string? problem
local function read_range(text)
  local low, high = text:match "^(.-),(.*)$"
  if tonumber(low or "") and tonumber(high) then return { tonumber(low), tonumber(high) } end
  if text == "auto" then return text end
  return nil, ('"%s" is not LOW,HIGH or auto'):format(text)
end

-- These go to dnn.models.open_data.
-- stylua: ignore
local READING = {
  { "val", "string", excludes = "val_share", help = "the set that chooses the best weights" },
  { "test", "string", help = "a set that chooses nothing, and is scored at the end" },
  { "label_column", "words|string|count", help = "a CSV's columns of targets, joined by commas" },
  { "group_column", "string|count|boolean", convert = read_column,
    help = "its column of patients or the like, which no split divides; or none, or folder" },
  { "path_column", "string|count", convert = read_column, help = "its column of images" },
  { "split_column", "string|count|boolean", convert = read_column,
    help = "its column that says train, val or test; or none" },
  { "root", "string", help = "the folder of a list's images" },
  { "labels", "string", help = "the labels' file, for a file of IDX images" },
  { "masks", "string", help = "their folder's name, or how their own names end, if there is a choice" },
  { "void", "string|whole|boolean", help = "the value in masks that does not count, or none (default: 255)" },
  { "encoding", "string", help = "of a list or of --classes, unless it is UTF-8" },
  { "skip_bad", "boolean", help = "leave out and count what cannot be read" },
  { "channels", "count", help = "of the images, such as 4 for colour and depth (default: the model's)" },
  { "short_side", "count", help = "scale images to this as they are read, so that large ones fit in memory" },
  { "range", "table|string|boolean", convert = read_range,
    help = "the 16-bit levels that become black and white, as LOW,HIGH (default: auto)" },
  { "alpha", { "white", "drop" }, help = "what becomes of transparency (default: white)" },
  { "exif", { "all", "jpeg" }, help = "the files that are turned upright (default: all)" },
  { "raw_order", { "rgb", "bgr" }, help = "of the colours in an LMDB's raw Datums" },
}

-- stylua: ignore
local OPTIONS = {
  { "data", "string", required = true,
    help = "class folders, a CSV or list, an LMDB, or images with masks or boxes" },
  { "task", "string|table", help = "classify, multilabel, regress, segment or detect (default: the data's)" },
  { "model", "string|table",
    help = "a name such as timm/resnet18.a1_in1k, a run's folder, a file or a prototxt (default: the task's)" },
  { table.unpack(arguments.MODEL, 2) },
  READING,
  { "stream", "boolean", help = "read the images in every epoch, even if they fit in memory" },
  { "val_share", "fraction", help = "held out if there is no val set (default: 0.15)" },
  { "folds", "count", excludes = "patience", help = "also cross-validate, over so many folds" },
  { "metric", "string", help = "the figure that chooses the weights, such as auc (default: the task's)" },
  { "patience", "count", help = "stop after so many epochs without a better score" },
  { "size", "size", help = "the input, as SIDE or WIDTHxHEIGHT (default: the model's)" },
  { "epochs", "count", help = "passes over the data (default: 10, or the task's)" },
  { "batch_size", "count", flag = "--batch", help = "images in a step (default: 32, or the task's)" },
  { "lr", "positive", help = "AdamW's peak rate (default: by the model's family and its weights' size)" },
  { "head_lr_mult", "amount", help = "the head's rate, in units of that (default: the family's)" },
  { "head_lr", "positive", excludes = "head_lr_mult",
    help = "the new layers' own peak rate (default for masks and boxes: 0.002)" },
  { "layer_decay", "fraction", help = "each block's rate, in units of the next block's (likewise)" },
  { "drop_path", "fraction", help = "how often the last block is skipped in training (likewise)" },
  { "weight_decay", "amount", help = "of filters (default: 0.05)" },
  { "freeze", "words|string", help = "layers to leave alone: paths or globs, joined by commas" },
  { "head_only", "boolean", false, excludes = "freeze", help = "leave all alone but the head" },
  { "lora", "count", excludes = "head_only", help = "train adapters of this rank, and the head" },
  { "freeze_batch_norm", "boolean", false, help = "keep its statistics, as small batches need" },
  { "flip", "boolean", true, help = "never mirror images" },
  { "crop", "boolean", true, help = "stretch whole images" },
  { "balance", "boolean", false, help = "show rare classes as often as common ones" },
  { "seed", "integer", 0, help = "of the head, the split and the order" },
  { "restart", "boolean", help = "start afresh, in place of the run that is in the folder" },
}

-- What is used where the user, the task and the model's family all say nothing.
local DEFAULTS = {
  epochs = 10,
  batch_size = 32,
  relative_rate = 0.01,
  head_lr_mult = 5,
  layer_decay = 1,
  weight_decay = 0.05,
}
local DEFAULT_MODEL = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"

local VAL_SHARE = 0.15
local CROP_AREA = { 0.7, 1 } -- of an image in training
local CROP_SIDE = 0.875 -- of a held-out image's short side
local MOST_IMBALANCE = 2 -- of the commonest class over the rarest, for accuracy to be a fair score
local RENEWALS, MOST_MOMENTUM = 2, 0.7 -- of batch norm's statistics in an epoch
local WARM_UP, AVERAGED = 0.1, 0.03 -- parts of the run

---@param settings table
---@param format string
---@param ... any
local function say(settings, format, ...)
  if not settings.quiet then io.stderr:write("dnnlua: " .. format:format(...) .. "\n") end
end

---Fills in what the user has left out. A task that cannot bear crops or flips turns them off.
---@param settings table
---@param defaults table
local function fill_in(settings, defaults)
  for name, value in pairs(defaults) do
    if settings[name] == nil or value == false then settings[name] = value end
  end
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

---@param settings table
---@return dnn.Task
local function choose_task(settings)
  if settings.task or settings.masks then return dnn.task.get(settings.task or "segment") end
  return dnn.task.of_data(settings.data, {
    root = settings.root,
    encoding = settings.encoding,
    classes = settings.classes,
    path_column = settings.path_column,
    label_column = settings.label_column,
    split_column = settings.split_column,
    group_column = settings.group_column,
  })
end

---Release 0.1.0 had one recipe for all families, and let a test folder choose the weights. Its runs
---go on as they began.
---@param settings table
---@param ... dnn.Dataset? which get that release's pixels and split
---@return boolean
local function resumes_first_release(settings, ...)
  return settings.out ~= nil and not settings.restart and dnn.data.match_run(settings.out, ...)
end

---@param model dnn.Model
---@param settings table
---@return { train: dnn.Dataset, val: dnn.Dataset, test: dnn.Dataset?, whole: dnn.Dataset } sets
local function open_data(model, settings)
  local reading = {
    resize = false,
    task = settings.task,
    classes = settings.classes,
    mean = settings.mean,
    std = settings.std,
    spare_test = not resumes_first_release(settings),
  }
  for _, option in ipairs(READING) do
    reading[option[1]] = settings[option[1]]
  end
  if settings.stream then fill_in(reading, { resident = false }) end
  local whole, val, test = dnn.models.open_data(model, settings.data, reading)
  if whole.targets == "label" and #whole.classes < 2 then
    error(settings.data .. " has one class, and a classifier needs two", 0)
  end
  local sets = { train = whole, val = val, test = test, whole = whole }
  if val and settings.val_share then
    say(settings, "%s has a val set of its own, so no share is held out", settings.data)
  elseif not val then
    sets.train, sets.val =
      whole:split { share = settings.val_share or VAL_SHARE, seed = settings.seed }
    say(settings, "%s has no val set, so %d of its images are held out", settings.data, #sets.val)
  end
  return sets
end

---@param sets table
---@param settings table
local function tell_what_was_understood(sets, settings)
  local names = sets.train.classes or sets.train.target_names
  local listed = table.concat(names, ", ", 1, math.min(#names, 10)) .. (names[11] and ", ..." or "")
  local kind = sets.train.classes and "classes" or "targets"
  say(settings, "the task is %s, and the %s are %s (%d)", settings.task.name, kind, listed, #names)
  local trained, held_out = output.commas(#sets.train), output.commas(#sets.val)
  local tested = sets.test and (", and %s test them"):format(output.commas(#sets.test)) or ""
  say(settings, "%s images train, %s choose the weights%s", trained, held_out, tested)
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

---@param sets table its `train`, `val` and `test` get their steps
---@param settings table
local function augment(sets, settings)
  local size = settings.size
  local training, scoring = training_steps(size, settings), scoring_steps(size, settings)
  if settings.task.augment then
    training, scoring = settings.task.augment(size, settings, sets.train)
  end
  if settings.balance then sets.train:balance() end
  sets.train:augment(training)
  sets.val:augment(scoring)
  if sets.test then sets.test:augment(scoring) end
end

---Chooses which layers learn, and how fast.
---@param model dnn.Model
---@param head string|string[] its paths
---@param settings table
local function set_rates(model, head, settings)
  model:set_multipliers { only = head, lr_mult = settings.head_lr_mult }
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
---@param share number of that size
---@return number
local function default_rate(model, share)
  local sizes = {}
  for _, parameter in ipairs(model:parameters()) do
    if parameter:dim() > 1 then
      table.insert(sizes, parameter:detach():to("cpu"):norm():item() / math.sqrt(parameter:numel()))
    end
  end
  table.sort(sizes)
  local rate = tonumber(("%.1e"):format(share * sizes[#sizes // 2 + 1])) or 0
  if rate <= 0 then error("most of the model's weights are 0; give it --weights", 0) end
  return rate
end

---Where classes are unequal, accuracy would choose the weights that neglect the rare ones.
---@param val dnn.Dataset
---@param settings table
---@return string? metric unless it is the task's own
local function choose_metric(val, settings)
  local known = settings.task.metrics
  if settings.metric and not (known[settings.metric] or settings.metric == "loss") then
    local names = { "loss" }
    for name in pairs(known) do
      table.insert(names, name)
    end
    table.sort(names)
    local message = 'the task %s has no metric "%s"; choose among %s'
    error(message:format(settings.task.name, settings.metric, table.concat(names, ", ")), 0)
  end
  if settings.metric or not (val.targets == "label" and known.balanced_accuracy) then
    return settings.metric
  end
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

---@param backbone dnn.Model
---@param sets table
---@param settings table
---@return dnn.Model model with its new head and its rates
local function adapt(backbone, sets, settings)
  if settings.drop_path then dnn.models.set_drop_path(backbone, settings.drop_path) end
  backbone:decay_rates(settings.layer_decay)
  local head, model =
    dnn.models.adapt(backbone, sets.val, { task = settings.task, train = sets.train })
  settings.lr = settings.lr or default_rate(model, settings.relative_rate)
  if settings.head_lr then settings.head_lr_mult = settings.head_lr / settings.lr end
  if settings.lora then dnn.models.add_lora(model, settings.lora):unfreeze { only = head } end
  set_rates(model, head, settings)
  return model
end

---@param model dnn.Model
---@param sets table
---@param settings table
---@param run table the Solver's options that differ between the run and its folds
local function train(model, sets, settings, run)
  local batch = math.min(settings.batch_size, #sets.train)
  local epoch_steps = #sets.train // batch
  local steps = epoch_steps * settings.epochs
  -- At their usual pace, the statistics would still be the old images' when a short epoch ends.
  model:hasten_batch_norm(math.min(RENEWALS / epoch_steps, MOST_MOMENTUM))
  local rate =
    dnn.schedule.warmup(dnn.schedule.cosine(settings.lr), { steps = math.ceil(WARM_UP * steps) })
  local cached = settings.head_only
    and dnn.models.cache_features(model, sets.train, sets.val, { batch_size = batch })
  if cached then
    say(settings, "only the head learns, so the features have been computed once")
  elseif settings.head_only and settings.crop and not settings.task.build then
    say(settings, "with --no-crop, the frozen features would be computed only once")
  end
  fill_in(run, cached or { train = sets.train, test = sets.val })
  fill_in(run, {
    net = model,
    task = settings.task,
    batch_size = batch,
    epochs = settings.epochs,
    optimizer = dnn.optim.AdamW(model, { lr = rate, weight_decay = settings.weight_decay }),
    average = 1 - 1 / math.max(AVERAGED * steps, 2),
    metric = settings.metric,
    better = settings.task.metrics[settings.metric],
    seed = settings.seed,
    restart = settings.restart,
    quiet = settings.quiet,
  })
  dnn.Solver(run):run()
end

---@param settings table
---@param name string
---@param score dnn.Score|dnn.PooledScore
local function save_per_image(settings, name, score)
  if settings.out and score.per_image and dnn.ranks.rank == 0 then
    local path = ("%s/%s-predictions.csv"):format(settings.out, name)
    output.write(path, output.csv(score.per_image), true)
  end
end

---Trains a copy of the backbone for each fold. A fold keeps its last weights, so that the images
---which it holds out choose nothing.
---@param backbone dnn.Model
---@param folds table[]
---@param settings table
---@param origin? table
---@return dnn.PooledScore
local function cross_validate(backbone, folds, settings, origin)
  local scores = {}
  for i, sets in ipairs(folds) do
    say(settings, "fold %d of %d holds out %s images", i, #folds, output.commas(#sets.val))
    dnn.seed(settings.seed + i)
    augment(sets, settings)
    local model = adapt(backbone:clone() --[[@as dnn.Model]], sets, settings)
    local out = settings.out and ("%s/fold-%d"):format(settings.out, i)
    train(model, sets, settings, { keep = "last", out = out, checkpoints = 1, recipe = origin })
    scores[i] =
      dnn.evaluate(model, sets.val, { batch_size = settings.batch_size, per_image = true })
  end
  return dnn.task.pool(settings.task, scores)
end

---@param given table
---@return table settings with the task and the model
local function read_settings(given)
  local settings =
    arguments.check("finetune", given, { OPTIONS, { "out", "string" }, { "quiet", "boolean" } })
  if arguments.same_file(settings.data, settings.out) then
    error("--out is the data's folder; give the run one of its own", 0)
  elseif settings.weights and not settings.model then
    error("--weights needs the --model that they are for", 0)
  end
  if settings.group_column == nil then settings.group_column = true end
  settings.task = choose_task(settings)
  if not settings.model then
    settings.model = settings.task.default_model or DEFAULT_MODEL
    say(settings, "the model is %s; --model names another", settings.model)
  end
  return settings
end

---Gives the sets their augmentation, and the settings their defaults.
---@param backbone dnn.Model
---@param sets table
---@param settings table
local function settle_recipe(backbone, sets, settings)
  local recipe = settings.task.recipe or {}
  fill_in(settings, type(recipe) == "function" and recipe(sets.train, backbone) or recipe)
  if settings.head_lr_mult then settings.head_lr = nil end
  fill_in(settings, { size = { table.unpack(backbone.input_shape, 2) } })
  augment(sets, settings)
  local is_older = resumes_first_release(settings, sets.train, sets.val, sets.test)
  local family = is_older and {} or dnn.models.recipe(backbone)
  if settings.head_only or settings.lora then family = {} end
  fill_in(settings, family)
  fill_in(settings, DEFAULTS)
  settings.metric = choose_metric(sets.val, settings)
end

---@param given table
---@return dnn.Score score of the weights that were kept, on the held-out set
---@return dnn.Model model
---@return dnn.Score? test_score
---@return dnn.PooledScore? folds_score
local function finetune(given)
  local settings = read_settings(given)
  dnn.seed(settings.seed)
  local backbone = load_model(settings)
  local origin = type(settings.model) == "string" and describe_origin(backbone, settings.model)
    or nil
  local sets = open_data(backbone, settings)
  local folds = settings.folds
    and dnn.task.folds(sets.whole, settings.folds, { seed = settings.seed })
  local untrained = folds and backbone:clone() --[[@as dnn.Model]]
  tell_what_was_understood(sets, settings)
  settle_recipe(backbone, sets, settings)
  local model = adapt(backbone, sets, settings)
  local run = { keep = "best", patience = settings.patience, out = settings.out, recipe = origin }
  train(model, sets, settings, run)

  local scores = {}
  for _, name in ipairs { "val", sets.test and "test" or nil } do
    scores[name] = dnn.evaluate(model, sets[name], {
      batch_size = math.min(settings.batch_size, #sets.train),
      trained_on = name == "test" and sets.train or nil,
      thresholds_from = scores.val,
      intervals = true,
      per_image = true,
    })
    save_per_image(settings, name, scores[name])
  end
  if folds then
    scores.folds = cross_validate(untrained, folds, settings, origin)
    save_per_image(settings, "folds", scores.folds)
  end
  return scores.val, model, scores.test, scores.folds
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
    local score, _, test_score, folds_score = finetune(flags)
    print(score)
    if folds_score then print(folds_score) end
    if test_score then print(("the test set, which chose nothing:\n%s"):format(test_score)) end
  end,
}, ...)
