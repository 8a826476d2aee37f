-- A prototxt or a DIGITS job as a model: the net without its labels, losses and data.
local Net = require "dnnlua.interop.caffe.net"
local blobs = require "dnnlua.interop.caffe.blobs"
local definition = require "dnnlua.interop.caffe.read.definition"
local delimited = require "dnnlua.util.delimited"
local digits = require "dnnlua.interop.caffe.read.digits"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"
local labels = require "dnnlua.data.labels"
local layers = require "dnnlua.interop.caffe.layers"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local options = require "dnnlua.util.options"
local paths = require "dnnlua.interop.caffe.read.paths"
local preprocessing = require "dnnlua.data.transform.preprocessing"
local reading = require "dnnlua.interop.caffe.read.preprocessing"
local scope = require "dnnlua.util.scope"
local shapes = require "dnnlua.graph.shape"
local sources = require "dnnlua.interop.caffe.job.sources"
local ssd = require "dnnlua.interop.caffe.ssd.model"
local transform = require "dnnlua.interop.caffe.job.transform"
local weights = require "dnnlua.interop.caffe.weights"

local model = {}

local NOTES_VERSION = 1

local TASKS_OF_LOSSES = {
  SigmoidCrossEntropyLoss = "multilabel",
  MultiSigmoidCrossEntropyLoss = "multilabel",
  EuclideanLoss = "regress",
  WeightedEuclideanLoss = "regress",
  SmoothL1Loss = "regress",
}

model.OPTIONS = {
  classes = { "count" },
  dialect = { definition.DIALECTS },
  reinitialize = { "table" },
  stages = { "table" },
  level = { "integer" },
  quiet = { "boolean" },
}

---@param layer dnn.proto.Message
---@return boolean
local function reads_data(layer)
  return layers.find(layer).is_input == true and layer.type ~= "Input"
end

---@param layer dnn.proto.Message
---@return boolean
local function is_score(layer)
  return layers.find(layer).is_loss
    or layer.type == "HDF5Output"
    or layer.type:find "Accuracy$" ~= nil
end

---The blobs that the scored ones are made from. A data layer's other tops are labels.
---@param all dnn.proto.Message[]
---@return table<string, true>
local function find_sources_of_scores(all)
  local is_source = {}
  for i = #all, 1, -1 do
    local layer, leads_there = all[i], false
    for _, name in ipairs(layer.top) do
      leads_there = leads_there or is_source[name]
    end
    for j, name in ipairs(layer.bottom) do
      if leads_there or j == 1 and is_score(layer) then is_source[name] = true end
    end
  end
  return is_source
end

---Leaves out whatever scores the net, and the inputs that only that needs.
---@param all dnn.proto.Message[]
---@return dnn.proto.Message[]
local function for_inference(all)
  local kept, is_gone, is_read = {}, {}, {}
  local is_source = find_sources_of_scores(all)
  for _, layer in ipairs(all) do
    local goes = is_score(layer)
    for _, name in ipairs(layer.bottom) do
      goes = goes or is_gone[name]
    end
    for i, name in ipairs(layer.top) do
      local is_label = i > 1 and (transform.reads_images(layer) or not is_source[name])
      is_gone[name] = goes or reads_data(layer) and is_label
    end
    if not goes then
      for _, name in ipairs(layer.bottom) do
        is_read[name] = true
      end
    end
    if not goes then kept[#kept + 1] = layer end
  end
  for i = #kept, 1, -1 do
    local layer = kept[i]
    if reads_data(layer) then
      layer.all_tops, layer.top, layer.loss_weight = layer.top, {}, {}
      for _, name in ipairs(layer.all_tops) do
        if is_read[name] then table.insert(layer.top, name) end
      end
      if not layer.top[1] then table.remove(kept, i) end
    end
  end
  return kept
end

---@param net dnn.caffe.Net
---@param all dnn.proto.Message[] its layers, with the losses
---@return string|false task that the loss on its one output shows
local function task_of_loss(net, all)
  local output = net.graph.outputs[1]
  if not output or net.graph.outputs[2] then return false end
  if shapes.count(output.blob.shape, 2) ~= net.class_count then return false end
  for _, layer in ipairs(all) do
    local scores_it = layer.bottom[1] == output.name or layer.bottom[2] == output.name
    if scores_it and layers.find(layer).is_loss then return TASKS_OF_LOSSES[layer.type] or false end
  end
  return false
end

---@param layer dnn.proto.Message
---@return dnn.Shape[] shapes of the tops that it has kept
local function shapes_of_data(layer)
  local kept, by_name, found = layer.top, {}, {}
  local _ <close> = scope.set(layer, "top", layer.all_tops)
  for i, shape in ipairs(sources.open(layer, "TEST", {}).shapes) do
    by_name[layer.all_tops[i] or i] = shape
  end
  for i, name in ipairs(kept) do
    found[i] = by_name[name]
  end
  return found
end

---The data itself is not needed if the layer crops it.
---@param layer dnn.proto.Message
---@return dnn.Shape[]
local function input_shapes(layer)
  if layer.type == "Input" or layer.type == "MemoryData" then
    return sources.declared_shapes(layer)
  end
  if layer.type == "AnnotatedData" then return ssd.input_shapes(layer) or shapes_of_data(layer) end
  if not transform.reads_images(layer) then return shapes_of_data(layer) end
  local param, changes = transform.source_of(layer), transform.of(layer)
  local crop = transform.crop(changes)
  if not crop or paths.search(message.need(param, "source"), paths.home(param)) then
    return sources.open(layer, "TEST", {}).shapes
  end
  local is_gray = changes.force_gray or param.is_color == false
  return { { param.batch_size or 1, is_gray and 1 or 3, crop[1], crop[2] } }
end

---@param folder string
---@return dnn.proto.Message? layer the first of a job's training net, which reads the data
local function training_layer(folder)
  if not files.kind(folder .. "/train_val.prototxt") then return nil end
  local net = definition.read(folder .. "/train_val.prototxt")
  return definition.select(net, { { phase = "TRAIN" } }).layers[1]
end

---DIGITS keeps the labels and the mean with the data set, and puts copies into a downloaded model.
---@param folder string
---@param name string
---@return string?
local function job_file(folder, name)
  if files.kind(folder .. "/" .. name) then return folder .. "/" .. name end
  local layer = training_layer(folder)
  local source = layer and layer.data_param.source
  return source and paths.search(files.parent(source) .. "/" .. name, { folder = folder })
end

---@param net dnn.caffe.Net
---@param folder string
local function add_job_files(net, folder)
  local names, mean = job_file(folder, "labels.txt"), job_file(folder, "mean.binaryproto")
  local resizing = digits.resizing(folder, job_file(folder, "train_db") or mean)
  net.classes = names and delimited.names(names)
  if net.classes and #net.classes ~= net.class_count then
    log.warn("%s has %d labels, but the net has %s outputs", names, #net.classes, net.class_count)
  end
  net.preprocessing =
    reading.of_job(net, mean and blobs.read_mean(mean), training_layer(folder), resizing)
end

---Takes the classes and the preprocessing that an export has left beside its deploy file.
---@param net dnn.caffe.Net
---@param path string of the prototxt
local function add_export_notes(net, path)
  local file, is_export = path:gsub("%.deploy%.prototxt$", ".info.json")
  if is_export == 0 or not files.kind(file) then return end
  local notes = json.decode(files.head(file)) or {}
  errors.refuse_later(file, notes.version, NOTES_VERSION)
  if notes.version ~= NOTES_VERSION then
    errors.raise("%s is damaged; export again, or remove it", file)
  end
  net.classes = notes.classes
    and labels.names(file, options.check(file, "classes", notes.classes, "table"), 0)
  if type(notes.task) == "string" and net.task == nil then net.task = notes.task end
  if type(notes.task_of_loss) == "string" then net.task_of_loss = notes.task_of_loss end
  if not notes.preprocessing then return end
  local how = options.check(file, "preprocessing", notes.preprocessing, "table")
  for _, name in ipairs { "mean", "std" } do
    if type(how[name]) == "string" then
      how[name] = blobs.read_mean(files.parent(file) .. "/" .. how[name])
    end
  end
  net.preprocessing = preprocessing.new(how)
end

---@param path string
---@return boolean
function model.recognises(path) return path:find "%.prototxt$" ~= nil or files.kind(path) ~= nil end

---@param path string a prototxt, or a DIGITS job folder
---@param weights_path? string
---@param settings table as read with `model.OPTIONS`
---@return dnn.caffe.Net
function model.load(path, weights_path, settings)
  local folder = digits.is_job(path) and path
  if folder then
    path = digits.file(folder, "deploy.prototxt", "train_val.prototxt")
    weights_path = weights_path or digits.latest_weights(folder)
  end
  local text = definition.read(path)
  local state = { phase = "TEST", stage = settings.stages, level = settings.level }
  local selected = definition.select(text, { text.state, state })
  local all = selected.layers
  selected = options.merge(selected, { layers = for_inference(all) })
  if #selected.layers == 0 then message.reject(text, nil, "the net has only data and losses") end
  local net = Net(selected, settings.dialect or definition.dialect(text), input_shapes)
  if weights_path then
    weights.load(net, { weights_path }, settings.reinitialize, settings.quiet)
  end
  ssd.complete(net)
  net.task_of_loss = task_of_loss(net, all)
  if folder then
    add_job_files(net, folder)
  elseif transform.reads_images(selected.layers[1]) then
    net.preprocessing = reading.of_layer(net, selected.layers[1])
  else
    add_export_notes(net, path)
  end
  return settings.classes and net:replace_head(settings.classes) or net
end

return model
