-- What a program must know to use an exported net: its labels, and how images become its input.
local caffe_messages = require "dnnlua.data.write.caffe_messages"
local choose_task = require "dnnlua.task.choose"
local data = require "dnnlua.model.data"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local json = require "dnnlua.util.json"
local npy = require "dnnlua.io.npy"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local yolo = require "dnnlua.task.detect.yolo"

local notes = {}

local VERSION = 1

---@param settings table with a `size` or a `short_side`, maybe
---@param ratios number[] for the height and the width
---@return table
local function scaled(settings, ratios)
  local size, side, result = settings.size, settings.short_side, options.merge(settings)
  local function round(number) return math.floor(number + 0.5) end
  size = size and options.pair(size)
  result.size = size and { round(size[1] * ratios[1]), round(size[2] * ratios[2]) }
  result.short_side = side and math.ceil(side * math.max(ratios[1], ratios[2]) - 1e-9)
  return result
end

---A net's preprocessing, with its sizes in proportion for another input.
---@param net dnn.Module
---@param shape dnn.Shape
---@return dnn.Preprocessing?
function notes.preprocessing_for(net, shape)
  local own, old = net.preprocessing or nil, net.input_shape
  if not (own and old) or #shape ~= 3 or shapes.equal(old, shape) then return own end
  if state.is_tensor(own.mean) or state.is_tensor(own.std) then
    local message = "the net's mean image is for inputs of %s, not %s"
    errors.raise(message, shapes.format(old), shapes.format(shape))
  end
  local ratios = { shape[2] / old[2], shape[3] / old[3] }
  local result = options.merge(scaled(own, ratios), { steps = {} })
  for i, step in ipairs(own.steps or {}) do
    -- An oblong input must be covered, where one short side would leave most of the image out.
    if step.short_side and ratios[1] ~= ratios[2] then
      step = { name = "resize", size = step.short_side, keep_aspect = true }
    end
    result.steps[i] = scaled(step, ratios)
  end
  return result
end

---@param job dnn.ExportJob
---@param name string "mean" or "std"
---@return string
local function image_path(job, name)
  return job.stem
    .. "."
    .. name
    .. (job.path:lower():find "%.caffemodel$" and ".binaryproto" or ".npy")
end

---@param job dnn.ExportJob
---@return table notes as JSON holds them, with a file's name for a mean image
function notes.of(job)
  local steps = job.stored.preprocessing and options.merge(job.stored.preprocessing)
  for _, name in ipairs { "mean", "std" } do
    if steps and state.is_tensor(steps[name]) then
      steps[name] = image_path(job, name):match "[^/]*$"
    end
  end
  local all = { version = VERSION, inputs = job.inputs, outputs = job.outputs }
  all.task = job.stored.task ~= "classify" and job.stored.task or nil
  all.task_of_loss = choose_task.hint_of(job.net)
  all.heads = yolo.has_heads(job.net) and yolo.heads(job.net) or nil
  return data.encode(options.merge(all, { classes = job.stored.classes, preprocessing = steps }))
end

---@param job dnn.ExportJob
---@param path string
---@param text string
function notes.write_file(job, path, text)
  job.aside:write_bytes(path, text)
  table.insert(job.written, path)
end

---A format without named inputs keeps those that another export of the same net has noted.
---@param job dnn.ExportJob
---@param path string
---@return string
local function info_text(job, path)
  local own = notes.of(job)
  if not own.inputs and files.kind(path) == "file" then
    local text = files.head(path)
    local earlier = json.decode(text) or {}
    local ports = { inputs = earlier.inputs, outputs = earlier.outputs }
    if json.encode(options.merge(own, ports)) .. "\n" == text then return text end
  end
  return json.encode(own) .. "\n"
end

-- The files of an export that go with its notes.
local COMPANIONS = { ".caffemodel", ".deploy.prototxt", ".onnx", ".mean.binaryproto", ".mean.npy" }

---Another model's export of this name goes aside with its notes, lest it be read with new ones.
---@param job dnn.ExportJob
---@param info string the path of the notes
local function move_other_models(job, info)
  local earlier = files.kind(info) == "file" and json.decode(files.head(info))
  if type(earlier) ~= "table" then return end
  local function facts(all)
    local task = all.task or all.task_of_loss
    return json.encode { task or false, all.classes or false, all.preprocessing or false }
  end
  if facts(earlier) == facts(json.decode(json.encode(notes.of(job)))) then return end
  local is_written = {}
  for _, path in ipairs(job.written) do
    is_written[path] = true
  end
  for _, ending in ipairs(COMPANIONS) do
    if not is_written[job.stem .. ending] then job.aside:move(job.stem .. ending) end
  end
end

---Notes that an earlier export has left, and that this net has no use for, are moved aside too.
---@param job dnn.ExportJob
function notes.write(job)
  local info, labels = job.stem .. ".info.json", job.stem .. ".labels.txt"
  move_other_models(job, info)
  notes.write_file(job, info, info_text(job, info))
  local lines, steps = {}, job.stored.preprocessing or {}
  for i, name in ipairs(job.stored.classes or {}) do
    lines[i] = tostring(name):gsub("[\r\n]", " ") .. "\n"
  end
  if lines[1] then
    notes.write_file(job, labels, table.concat(lines))
  else
    job.aside:move(labels)
  end
  for _, name in ipairs { "mean", "std" } do
    local image, path = steps[name], image_path(job, name)
    if not state.is_tensor(image) then
      job.aside:move(path)
    elseif path:find "%.npy$" then
      job.aside:write { path = path, save = function(draft) npy.save(draft, image:to "f32") end }
      table.insert(job.written, path)
    else
      notes.write_file(job, path, caffe_messages.blob(image:to "f32"))
    end
  end
end

return notes
