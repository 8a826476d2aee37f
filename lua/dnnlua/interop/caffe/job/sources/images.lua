-- Data and ImageData layers: images with a label each, from a database or a list.
local augmentation = require "dnnlua.interop.caffe.job.augmentation"
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local devices = require "dnnlua.device"
local files = require "dnnlua.util.files"
local lists = require "dnnlua.interop.caffe.job.sources.lists"
local lmdb = require "dnnlua.data.read.lmdb"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local options = require "dnnlua.util.options"
local order = require "dnnlua.interop.caffe.job.sources.order"
local paths = require "dnnlua.interop.caffe.read.paths"
local pixels = require "dnnlua.interop.caffe.job.sources.pixels"
local record_sets = require "dnnlua.data.read.record_sets"
local survey = require "dnnlua.data.source.survey"
local transform = require "dnnlua.interop.caffe.job.transform"

local images = {}

local READING = options.merge(pixels.READING, { raw_labels = true, resident = false })

---Unless its channels are forced, an encoded image stays as it is stored: with its alpha, and not
---turned upright. Raw Datums are never forced.
---@param layer dnn.proto.Message
---@param records dnn.core.Records
---@param noted_channels? integer
---@return table settings
local function datum_reading(layer, records, noted_channels)
  local quirks = options.merge(READING.quirks, { is_unchanged = true })
  local native = options.merge(quirks, { keeps_alpha = true })
  local how = decoding.new(options.merge(READING, { quirks = native }), 0)
  local first = survey.row(survey.facts(records, how, core.permutation(1)), 1)
  local forced = layer.transform_param
  local telling = augmentation.telling_field(forced)
  if first.is_encoded == 0 and telling then
    message.reject(
      forced,
      telling,
      "%s needs encoded images, and these are raw; delete it",
      telling
    )
  end
  if first.is_encoded == 0 then return { channels = noted_channels } end
  if forced.force_color or layer.data_param.force_encoded_color then return { channels = 3 } end
  if forced.force_gray then return { channels = 1 } end
  if not noted_channels and (first.channels == 2 or first.channels == 4) then noted_channels = 4 end
  quirks.swaps_encoded = noted_channels == 4 or nil
  return { channels = noted_channels, quirks = quirks }
end

---The files tell the kind of database, whatever `backend` says.
---@param layer dnn.proto.Message
---@return dnn.Part
---@return table settings
---@return string[]? classes
local function database(layer)
  local path = files.trim(paths.find(layer.data_param, "source"))
  if not lmdb.recognises(path) then
    message.reject(layer.data_param, "source", '"%s" is not an LMDB or a LevelDB', path)
  end
  local records, notes = lmdb.records(path)
  local settings = datum_reading(layer, records, notes.channels)
  settings.short_side = notes.short_side
  return { name = path, records = records }, settings, notes.classes
end

---@param layer dnn.proto.Message that has a data_param
---@param size? integer[] to stretch to
---@return dnn.Dataset
function images.database_set(layer, size)
  local part, reading = database(layer)
  return (record_sets.open({ part }, options.merge(READING, reading, { size = size })))
end

---@param param dnn.proto.Message
---@return integer[]? size that a list's images are stretched to
function images.new_size(param)
  if (param.new_height > 0) ~= (param.new_width > 0) then
    message.reject(param, "new_height", "give both new_height and new_width, or neither")
  end
  return param.new_height > 0 and { param.new_height, param.new_width } or nil
end

---@param layer dnn.proto.Message
---@param is_read? table<string, true>
---@return dnn.Part
---@return table settings
local function image_list(layer, is_read)
  local param = layer.image_data_param
  local settings = { channels = param.is_color and 3 or 1, size = images.new_size(param) }
  if not settings.size and param.short_side > 0 then settings.short_side = param.short_side end
  local lines, listed = lists.read(param), {}
  for i, line in ipairs(lines) do
    listed[i] = line.path
  end
  local part = { name = param.source, records = files.records(listed) }
  if layer.type ~= "ImageData" then message.need(param, "multilabel_num") end
  local width, field = lists.width(param)
  if width then
    local shape = field == "multilabel_num" and { #lines, width, 1, 1 } or { #lines, width }
    part.labels = core.from_numbers("f32", shape, lists.rows(lines, param))
  else
    local labels = lists.labels(lines, is_read ~= nil and is_read[layer.top[2]] == true)
    part.labels = core.from_numbers("f32", { #labels }, labels)
  end
  return part, settings
end

---@param layer dnn.proto.Message
---@param set dnn.Dataset
---@param phase "TRAIN"|"TEST"
---@return boolean
local function wants_shuffle(layer, set, phase)
  local param = transform.source_of(layer)
  local shuffles = param.shuffle and (layer.type ~= "Data" or param.cache)
  if param.shuffle and not shuffles then
    log.warn("%s: as in NVCaffe, shuffle needs cache: true", message.place(param, "shuffle"))
  elseif not shuffles and phase == "TRAIN" and layer.top[2] and set:is_sorted() then
    local text = "%s: the data is sorted by class, and will train badly in that order; "
      .. "add shuffle: true%s"
    log.warn(text, message.place(param, "source"), layer.type == "Data" and " cache: true" or "")
  end
  return shuffles
end

---Caffe reshapes its net for each batch, unless the images are made to be alike. The loader cannot.
---@param stream dnn.Stream
---@param changes dnn.proto.Message
---@param size integer
---@return boolean
local function may_vary(stream, changes, size)
  if stream.decoding.height > 0 or transform.crop(changes) or changes.mean_file then
    return false
  end
  if augmentation.telling_field(changes) then return false end -- only the loader applies that
  return size == 1 or pixels.vary(stream.records, stream.decoding)
end

---Makes each batch on the host, at the size of its own images.
---@param stream dnn.Stream
---@param changes dnn.proto.Message
---@return fun(picks: dnn.caffe.Pick[]): dnn.Tensor[], function
local function at_own_sizes(stream, changes)
  local records, mean = stream.records, pixels.mean(transform.mean(changes, stream.shape))
  return function(picks)
    local indices = order.indices(picks)
    local samples = pixels.read(records, stream.decoding, indices)
    for i, image in ipairs(samples) do
      if changes.mirror and picks[i].draw(2) == 1 then image = image:flip(2) end
      samples[i] = (image:to "f32" - mean) * changes.scale
    end
    pixels.expect_one_size(samples, records, picks, stream.size_advice)
    local tops = { pixels.batch(samples), stream:labels_of(indices):to(devices.default()) }
    return tops, function(place) return (records:name(picks[place].index)) end
  end
end

---@param layer dnn.proto.Message
---@param phase "TRAIN"|"TEST"
---@param settings dnn.caffe.SourceOptions
---@return dnn.caffe.Source
function images.open(layer, phase, settings)
  local param, changes = transform.source_of(layer), transform.of(layer)
  local part, reading, classes = (layer.type == "Data" and database or image_list)(
    layer,
    settings.is_read
  )
  local set = record_sets.open({ part }, options.merge(READING, reading))
  local stream = assert(set.source.stream)
  local seed = changes.random_seed >= 0 and changes.random_seed or settings.seed
  local wanted = order.of(param, { seed = seed, shares = settings.shares })
  wanted.shuffle = wants_shuffle(layer, set, phase)
  local levels = { mean = transform.mean(changes, set.shape), std = 1 }
  set:augment(transform.steps(changes, phase)):normalize(levels)
  local label_shape = { wanted.size, table.unpack(part.labels and part.labels.shape or {}, 2) }
  local shapes = { { wanted.size, table.unpack(set.shape) }, layer.top[2] and label_shape }
  local source = { shapes = shapes, records = #set, classes = classes }
  stream.size_advice = layer.type == "Data" and "give a crop_size, or a batch_size of 1"
    or "give new_height and new_width"
  local telling = augmentation.telling_field(changes)
  if telling then stream.size_advice = "with " .. telling .. ", give a min_side and a crop_size" end
  if changes.mean_file then stream.size_advice = "with a mean_file, all must have its size" end
  if may_vary(stream, changes, wanted.size) then
    source.varies, source.prepare = pixels.vary(stream.records, stream.decoding), table.unpack
    source.start = order.starter(#set, wanted, phase, at_own_sizes(stream, changes))
    return source
  end
  function source.start(batches, labels)
    stream.class_count, stream.ignore = not part.labels and labels.classes or nil, labels.ignore
    local next_raw = order.feed(set, wanted, phase, batches)
    return function()
      local raw = assert(next_raw())
      pixels.warn_of_damage(stream.records)
      return raw, function(place) return (stream.records:name(raw.indices[place]:item())) end
    end
  end
  function source.prepare(raw)
    local x, labels = set:prepare(raw)
    return changes.scale == 1 and x or x * changes.scale, labels
  end
  return source
end

return images
