-- Fine-tunes a pretrained model on a folder, a list or an LMDB.
--
-- Copy this file to change the recipe, or call it from a script:
--
--   local finetune = require "dnnlua.finetune"
--   local score, model = finetune { model = "timm/resnet18.a1_in1k", data = "pets", epochs = 5 }
local dnn = require "dnnlua"
local arguments = require "dnnlua.cli.arguments"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local flags = require "dnnlua.cli.flags"
local options = require "dnnlua.util.options"
local outputs = require "dnnlua.models.outputs"
local preprocessing = require "dnnlua.data.preprocessing"
local reader_for = require "dnnlua.data.readers"
local summarise = require "dnnlua.report.summary"
local tell = require "dnnlua.util.tell"
local yolo = require "dnnlua.detection.yolo"
local zoo = require "dnnlua.models.zoo"

local aug = dnn.data.augment

local OPTIONS = {
  model = { "string|table", required = true },
  weights = { "string" },
  stages = { "table" },
  level = { "integer" },
  dialect = { "string" },
  data = { "string", required = true },
  classes = { "table|string" },
  out = { "string" },
  size = { "counts" },
  epochs = { "count", 10 },
  batch_size = { "count", 32 },
  lr = { "positive" },
  head_lr_mult = { "amount", 5 },
  layer_decay = { "fraction", 1 },
  weight_decay = { "amount", 0.05 },
  freeze = { "string|table" },
  head_only = { "boolean", false },
  freeze_batch_norm = { "boolean", false },
  flip = { "boolean", true },
  crop = { "boolean", true },
  balance = { "boolean", false },
  val_share = { "fraction" },
  mean = { "number|table" },
  std = { "number|table" },
  skip_bad = { "boolean" },
  seed = { "integer", 0 },
  restart = { "boolean" },
  quiet = { "boolean", false },
}

local VAL_SHARE = 0.15
local CROP_AREA = { 0.7, 1 }
local RELATIVE_RATE = 0.01
local RENEWALS, MOST_MOMENTUM = 2, 0.7 -- of batch norm's statistics in an epoch
local WARM_UP, AVERAGED = 0.1, 0.03 -- parts of the run

---@param settings table
---@param format string
---@param ... any
local function say(settings, format, ...)
  if not settings.quiet then tell(format, ...) end
end

---A model that is given by its name starts without the rates and the freezing of its last job.
---@param settings table
---@return dnn.Model
local function load_model(settings)
  if type(settings.model) == "table" then return settings.model end
  local model = flags.load_model(settings)
  if zoo.has(settings.model) and not settings.weights then
    say(
      settings,
      "%s starts from random weights; pretrained ones have names such as timm/resnet18.a1_in1k",
      settings.model
    )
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

---The model's own colours and levels, at the size that is asked for.
---@param model dnn.Model
---@param settings table
---@return dnn.Preprocessing
local function choose_preprocessing(model, settings)
  local own, size =
    preprocessing.for_model(model, settings),
    options.pair(settings.size or { table.unpack(model.input_shape, 2) })
  return preprocessing.new {
    channels = own.channels,
    bgr = own.bgr,
    steps = settings.crop and preprocessing.centre(size, preprocessing.USUAL_CROP)
      or { { name = "resize", size = size } },
    mean = preprocessing.by_channel(own.mean),
    std = preprocessing.by_channel(own.std),
  }
end

---@param how dnn.Preprocessing
---@param settings table
---@return dnn.Dataset train
---@return dnn.Dataset val
local function open_data(how, settings)
  local train, val = preprocessing.open(
    how,
    settings.data,
    { skip_bad = settings.skip_bad, classes = settings.classes }
  )
  if #train.classes < 2 then
    errors.raise("%s has one class, and a classifier needs two", settings.data)
  end
  if val and settings.val_share then
    say(settings, "%s has a val set of its own, so no share is held out", settings.data)
  elseif not val then
    train, val = train:split { share = settings.val_share or VAL_SHARE, seed = settings.seed }
    preprocessing.apply(how, val)
    say(settings, "%s has no val set, so %d of its images are held out", settings.data, #val)
  end
  local size = { val.shape[2], val.shape[3] }
  train:augment {
    settings.crop and aug.random_resized_crop { size = size, area = CROP_AREA }
      or aug.resize { size = size },
    settings.flip and aug.flip() or nil,
  }
  return settings.balance and train:balance() or train, val
end

---@param model dnn.Model
---@param val dnn.Dataset
local function set_input(model, val)
  local own = model.input_shape
  model.input_shape, model.preprocessing = val.shape, preprocessing.of(val)
  if own[2] == val.shape[2] and own[3] == val.shape[3] then return end
  local fits, problem = errors.try(outputs.are_probabilities, model) -- which tries the shapes
  if fits then return end
  local message = "the model is made for %dx%d, and does not take %dx%d; leave out --size: %s"
  errors.raise(message, own[3], own[2], val.shape[3], val.shape[2], errors.without_place(problem))
end

---@param model dnn.Model
---@param classes string[]
---@param settings table
local function adapt_model(model, classes, settings)
  model:train()
  local knows_classes = table.concat(model.classes or {}, "\0") == table.concat(classes, "\0")
  if not knows_classes then model:replace_head(#classes) end
  outputs.remove_softmax(model)
  local head = outputs.head(model)
  model.classes = classes
  model
    :set_multipliers { only = head, lr_mult = settings.head_lr_mult }
    :decay_rates(settings.layer_decay)
  for _, parameter in ipairs(model:parameters()) do
    if parameter:dim() < 2 then parameter.decay_mult = 0 end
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
  if rate <= 0 then errors.raise "most of the model's weights are 0; give it --weights" end
  return rate
end

---At their usual pace, batch norm's statistics would still be the old images' when a short epoch
---ends.
---@param model dnn.Model
---@param steps integer in an epoch
local function hasten_statistics(model, steps)
  for _, layer in ipairs(model:modules()) do
    local own = layer.running_mean and layer.options
    if own then own.momentum = math.max(own.momentum, math.min(RENEWALS / steps, MOST_MOMENTUM)) end
  end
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
  hasten_statistics(model, #train // batch)
  local rate = dnn.schedule.warmup(
    dnn.schedule.cosine(settings.lr or default_rate(model)),
    { steps = math.ceil(WARM_UP * steps) }
  )
  local solver = dnn.Solver {
    net = model,
    train = train,
    test = val,
    batch_size = batch,
    epochs = settings.epochs,
    optimizer = dnn.optim.AdamW(model, { lr = rate, weight_decay = settings.weight_decay }),
    average = 1 - 1 / math.max(AVERAGED * steps, 2),
    keep = "best",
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
local function finetune(given)
  local settings = options.read("finetune", given, OPTIONS)
  if files.are_same(settings.data, settings.out) then
    errors.raise "--out is the data's folder; give the run one of its own"
  end
  if type(settings.classes) == "string" then
    settings.classes = flags.read_classes(settings.classes)
  end
  dnn.seed(settings.seed)
  local reader, model = reader_for(settings.data), load_model(settings)
  if yolo.is_detector(model) then
    errors.raise "the model is a detector; `dnnlua detector train` fine-tunes those"
  end
  local origin = type(settings.model) == "string" and describe_origin(model, settings.model) or nil
  -- Image files are read with any model's channels, but IDX and CIFAR files have their own.
  if not reader.has_records then model:set_input_channels(reader.open(settings.data).shape[1]) end
  local train, val = open_data(choose_preprocessing(model, settings), settings)
  set_input(model, val)
  adapt_model(model, train.classes, settings)

  return train_model(model, train, val, settings, origin), model
end

---@return table settings
local function parse_arguments()
  local parser =
    arguments.parser("finetune", "Gives a model a new head, and trains it on your images.")
  local function option(name, help, convert, key)
    key = key or name:gsub("-", "_")
    local default = OPTIONS[key][2]
    parser
      :option("--" .. name, default and ("%s (default: %g)"):format(help, default) or help)
      :convert(convert)
      :target(key)
  end
  flags.add_model(parser)
  parser
    :option("--data", "class folders, with or without train/ and val/; a list; an LMDB")
    :count(1)
  parser:option("--out", "the run's folder; a run that was stopped goes on"):count(1)
  option("size", "the input, as SIDE or WIDTHxHEIGHT (default: the model's)", flags.size)
  option("epochs", "passes over the data", flags.count)
  option("batch", "images in a step", flags.count, "batch_size")
  option("lr", "AdamW's peak rate (default: a hundredth of the weights' size)", flags.positive)
  option("head-lr-mult", "the head's rate, in units of that", flags.amount)
  option("layer-decay", "each block's rate, in units of the next block's", flags.fraction)
  option("weight-decay", "of filters", flags.amount)
  parser:mutex(
    parser
      :option("--freeze", "layers to leave alone: paths or globs, joined by commas")
      :convert(flags.words),
    parser:flag("--head-only", "leave all alone but the head")
  )
  parser:flag("--freeze-batch-norm", "keep batch norm's statistics, as small batches need")
  parser:flag("--no-flip --no-mirror", "never mirror images"):target("flip"):action "store_false"
  parser:flag("--no-crop", "stretch whole images"):target("crop"):action "store_false"
  parser:flag("--balance", "show rare classes as often as common ones")
  option(
    "val-share",
    ("held out if there is no val set (default: %g)"):format(VAL_SHARE),
    flags.fraction
  )
  parser:flag("--skip-bad", "leave out and count what cannot be read")
  option("seed", "of the head, the split and the order", flags.whole)
  parser:flag("--restart", "start afresh, in place of the run that is in the folder")
  return parser:parse()
end

-- `require` passes a module its name and its file.
if select(2, ...) == debug.getinfo(1, "S").source:sub(2) then return finetune end

flags.explaining(function(settings)
  flags.register_layers(settings.layers)
  settings.stages, settings.stage, settings.layers = settings.stage, nil, nil
  print(summarise((finetune(settings))))
end, parse_arguments())
