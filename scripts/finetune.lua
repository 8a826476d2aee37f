-- Fine-tunes a pretrained model on a folder, a list or an LMDB.
--
-- Copy this file to change the recipe. It uses only what is promised, so the copy will work with
-- every later release. Or call it from a script:
--
--   local finetune = require "dnnlua.finetune"
--   local score, model = finetune { model = "timm/resnet18.a1_in1k", data = "pets", epochs = 5 }
local dnn = require "dnnlua"
local arguments = require "dnnlua.cli.arguments"

local aug, to = dnn.data.augment, arguments.to

local OPTIONS = {
  model = { "string|table", required = true },
  weights = { "string" },
  stages = { "table" },
  level = { "integer" },
  dialect = { "string" },
  data = { "string", required = true },
  classes = { "table|string" },
  out = { "string" },
  size = { "size" },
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
local CROP_AREA = { 0.7, 1 } -- of an image in training
local CROP_SIDE = 0.875 -- of a held-out image's short side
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
---@param settings table
---@return dnn.Dataset train
---@return dnn.Dataset val
local function open_data(model, settings)
  local train, val = dnn.models.open_data(model, settings.data, {
    resize = false,
    mean = settings.mean,
    std = settings.std,
    classes = settings.classes,
    skip_bad = settings.skip_bad,
  })
  if #train.classes < 2 then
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

---@param train dnn.Dataset
---@param val dnn.Dataset
---@param size integer[] { height, width }
---@param settings table
local function augment(train, val, size, settings)
  local flip = settings.flip and aug.flip() or nil
  if settings.crop then
    local short_side = math.floor(math.max(size[1], size[2]) / CROP_SIDE)
    train:augment { aug.random_resized_crop { size = size, area = CROP_AREA }, flip }
    val:augment { aug.resize { short_side = short_side }, aug.center_crop { size = size } }
  else
    train:augment { aug.resize { size = size }, flip }
    val:augment { aug.resize { size = size } }
  end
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
  if rate <= 0 then error("most of the model's weights are 0; give it --weights", 0) end
  return rate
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
  local settings = arguments.check("finetune", given, OPTIONS)
  if arguments.same_file(settings.data, settings.out) then
    error("--out is the data's folder; give the run one of its own", 0)
  end
  dnn.seed(settings.seed)
  local model = load_model(settings)
  local origin = type(settings.model) == "string" and describe_origin(model, settings.model) or nil
  local train, val = open_data(model, settings)
  augment(train, val, settings.size or { table.unpack(model.input_shape, 2) }, settings)
  local head = dnn.models.adapt(model, val)
  set_rates(model, head, settings)
  return train_model(model, train, val, settings, origin), model
end

---@return any parser whose flags give the options
local function new_parser()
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
  arguments.add_model(parser)
  parser
    :option("--data", "class folders, with or without train/ and val/; a list; an LMDB")
    :count(1)
  parser:option("--out", "the run's folder; a run that was stopped goes on"):count(1)
  option("size", "the input, as SIDE or WIDTHxHEIGHT (default: the model's)", to.size)
  option("epochs", "passes over the data", to.count)
  option("batch", "images in a step", to.count, "batch_size")
  option("lr", "AdamW's peak rate (default: a hundredth of the weights' size)", to.positive)
  option("head-lr-mult", "the head's rate, in units of that", to.amount)
  option("layer-decay", "each block's rate, in units of the next block's", to.fraction)
  option("weight-decay", "of filters", to.amount)
  parser:mutex(
    parser
      :option("--freeze", "layers to leave alone: paths or globs, joined by commas")
      :convert(to.words),
    parser:flag("--head-only", "leave all alone but the head")
  )
  parser:flag("--freeze-batch-norm", "keep batch norm's statistics, as small batches need")
  parser:flag("--no-flip --no-mirror", "never mirror images"):target("flip"):action "store_false"
  parser:flag("--no-crop", "stretch whole images"):target("crop"):action "store_false"
  parser:flag("--balance", "show rare classes as often as common ones")
  option(
    "val-share",
    ("held out if there is no val set (default: %g)"):format(VAL_SHARE),
    to.fraction
  )
  parser:flag("--skip-bad", "leave out and count what cannot be read")
  option("seed", "of the head, the split and the order", to.whole)
  parser:flag("--restart", "start afresh, in place of the run that is in the folder")
  return parser
end

-- `require` passes a module its name and its file.
if select(2, ...) == debug.getinfo(1, "S").source:sub(2) then return finetune end

arguments.run(new_parser(), function(flags) print((finetune(flags))) end)
