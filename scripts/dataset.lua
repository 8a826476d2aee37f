-- Makes an LMDB from images, computes a set's mean, or describes a set.
local arguments = require "dnnlua.cli.arguments"
local dnn = require "dnnlua"
local output = require "dnnlua.cli.output"

local SHEET_STEPS = "random_resized_crop { size = 96 }, flip()"

local SOURCE = {
  "source",
  "string",
  argument = "1",
  help = "class folders, a list or CSV file, an LMDB or LevelDB, or HDF5, IDX or CIFAR files",
}

-- These go to dnn.data.open as they are.
local OPEN = {
  { "size", "size", help = "stretch images to SIDE or WIDTHxHEIGHT" },
  { "short_side", "count", excludes = "size", help = "scale images to this, keeping their aspect" },
  { "channels", "count", help = "1 for grey, 3 for colour, 4 for colour and alpha" },
  { "classes", "string", help = "a file with a class's name on each line" },
  { "root", "string", help = "the folder that a list's paths start from" },
  { "path_column", "count|string", help = "a list's column of paths, by heading or number" },
  { "label_column", "count|string", help = "and its column of labels" },
  { "split_column", "count|string", help = "and the one that says train, val or test" },
  { "encoding", "string", help = "of a list or of --classes, unless it is UTF-8" },
}

local SKIP_BAD = { "skip_bad", "boolean", help = "leave out and count what cannot be read" }

local CREATE = {
  SOURCE,
  { "lmdb", "string", argument = "1", help = "the folder to make" },
  OPEN,
  { "encode", { "raw", "jpeg", "png", "original" }, "raw", help = "how to store images" },
  { "quality", "count", 95, help = "of JPEGs, up to 100" },
  { "shuffle", "boolean", true, excludes = "seed", help = "keep the source's order" },
  { "seed", "whole", 0, help = "of the order" },
  SKIP_BAD,
}

local MEAN = {
  SOURCE,
  { "out", "string", argument = "?", help = "the mean image, as .binaryproto (BGR) or .npy" },
  OPEN,
  SKIP_BAD,
}

local INFO = {
  SOURCE,
  OPEN,
  { "sheet", "string", help = "save a PNG of 64 augmented samples" },
  { "augment", "string", SHEET_STEPS, needs = "sheet", help = "the sheet's steps" },
  { "seed", "whole", 0, needs = "sheet", help = "of the sheet" },
}

---@param flags table
---@return table options for dnn.data.open
local function open_options(flags)
  local settings = { skip_bad = flags.skip_bad }
  for _, option in ipairs(OPEN) do
    settings[option[1]] = flags[option[1]]
  end
  return settings
end

---@param flags table
---@param usage dnn.cli.Usage
local function create(flags, usage)
  if flags.encode ~= "jpeg" then usage:refuse("quality", "goes with --encode jpeg") end
  dnn.use "cpu"
  local train, val = dnn.data.create_lmdb(flags.source, flags.lmdb, {
    open = open_options(flags),
    encode = flags.encode,
    quality = flags.quality,
    shuffle = flags.shuffle,
    seed = flags.seed,
  })
  local function show(path, set)
    local line = "%s: %s records in %s classes"
    print(line:format(path, output.commas(#set), output.commas(#set.classes)))
  end
  if not val then return show(flags.lmdb, train) end
  show(flags.lmdb .. "/train", train)
  show(flags.lmdb .. "/val", val)
end

---@param flags table
---@param usage dnn.cli.Usage
local function mean(flags, usage)
  local out = flags.out
  local is_caffe = out and out:find "%.binaryproto$" ~= nil
  if out and not is_caffe and not out:find "%.npy$" then
    usage:error "the mean image must be a .binaryproto or .npy"
  end
  dnn.use "cpu"
  local levels = dnn.data.mean(flags.source, { open = open_options(flags), bgr = is_caffe })
  for _, name in ipairs { "mean", "std" } do
    local text = (" %.3f"):rep(#levels[name]):format(table.unpack(levels[name]))
    print(name .. (#levels[name] == 3 and " (" .. levels.order .. "):" or ":") .. text)
  end
  if out then levels:save_image(out) end
end

---@param _ table
---@param name string
---@return function
local function find_step(_, name)
  if dnn.data.augment[name] then return dnn.data.augment[name] end
  local names = {}
  for known in pairs(dnn.data.augment) do
    table.insert(names, known)
  end
  table.sort(names)
  error(
    ('there is no step "%s"; did you mean "%s"?'):format(name, arguments.nearest(name, names)),
    2
  )
end

---@param flags table
---@param usage dnn.cli.Usage
local function info(flags, usage)
  dnn.use "cpu"
  local environment = setmetatable({}, { __index = find_step })
  local chunk, why = load("return { " .. flags.augment .. " }", "=--augment", "t", environment)
  if not chunk then return usage:error(tostring(why)) end
  local is_valid, steps = pcall(chunk)
  if not is_valid then return usage:error(steps) end
  local settings = { open = open_options(flags), sheet = flags.sheet and steps, seed = flags.seed }
  local description, pixels = dnn.data.describe(flags.source, settings)
  print(description)
  if pixels then dnn.image.save(flags.sheet, pixels) end
end

return arguments.main({
  name = "dataset",
  description = "Makes and inspects data sets.",
  commands = {
    {
      name = "create",
      description = "Writes a set as an LMDB of Caffe's Datums.",
      options = CREATE,
      run = create,
    },
    {
      name = "mean",
      description = "Prints each channel's mean and deviation.",
      options = MEAN,
      run = mean,
    },
    {
      name = "info",
      description = "Counts classes and sizes, and lists what cannot be read.",
      options = INFO,
      run = info,
    },
  },
}, ...)
