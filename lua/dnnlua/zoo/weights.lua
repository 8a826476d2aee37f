-- Copies a file's tensors into a net by their paths, and says what became of each layer.
local console = require "dnnlua.util.console"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local shapes = require "dnnlua.graph.shape"

local weights = {}

---Layers' paths.
---@class dnn.LoadReport
---@field loaded string[]
---@field new string[] the net's, which keep what they had
---@field unused string[] the file's

local NAMES_SHOWN = 8

-- What is no weight: counters and tables that PyTorch's layers keep, a checkpoint's state, and a
-- mean image.
-- stylua: ignore
local IGNORED = {
  "*num_batches_tracked", "*relative_position_index", "*.attn_mask", "*position_ids", "training/*",
  "preprocessing",
}

---@param paths string[] of tensors
---@return string[] layers that hold them, each once
local function layers_of(paths)
  local layers, is_listed = {}, {}
  for _, path in ipairs(paths) do
    local layer = path:match "^(.+)%." or path
    if not is_listed[layer] then
      layers[#layers + 1], is_listed[layer] = layer, true
    end
  end
  return layers
end

---Leaves out the prefix that PyTorch's DataParallel or compiler gives to every name.
---@param stored table<string, dnn.Tensor>
---@return table<string, dnn.Tensor>
function weights.plain_names(stored)
  local plain = {}
  for name, tensor in pairs(stored) do
    local rest = name:match "^module%.(.+)" or name:match "^_orig_mod%.(.+)"
    if not rest then return stored end
    plain[rest] = tensor
  end
  return next(plain) and weights.plain_names(plain) or plain
end

---@param stored table<string, dnn.Tensor>
---@return table<string, dnn.Tensor> tensors under their plain names, and only the model's own
function weights.of_model(stored)
  local own = {}
  for name, tensor in pairs(stored) do
    if not options.matches_glob(name, IGNORED) then own[name] = tensor end
  end
  own = weights.plain_names(own)
  -- A Lightning module holds its net as `model`, maybe beside a loss that has tensors too.
  local inner, majority = {}, 0
  for name, tensor in pairs(own) do
    local rest = name:match "^model%.(.+)"
    if rest then inner[rest] = tensor end
    majority = majority + (rest and 1 or -1)
  end
  return majority > 0 and weights.plain_names(inner) or own
end

---@param net dnn.Module
---@param globs string[]
local function check_globs(net, globs)
  for _, glob in ipairs(globs) do
    if #net:tensors(glob) == 0 then
      local nearest = errors.nearest(glob, select(2, net:modules()))
      errors.raise('there is no layer "%s" to reinitialize; did you mean "%s"?', glob, nearest)
    end
  end
end

---@param path string of the tensor
---@param own dnn.Shape
---@param found dnn.Shape
---@param source string
local function check_shape(path, own, found, source)
  if shapes.equal(own, found) then return end
  local message = '"%s" is %s in the net but %s in %s; check that the file is for this net, '
    .. 'or start the layer afresh with { reinitialize = { "%s" } }'
  errors.raise(
    message,
    path,
    shapes.format(own),
    shapes.format(found),
    source,
    layers_of({ path })[1]
  )
end

---The net is changed only if all that matches by name fits.
---@param net dnn.Module
---@param stored table<string, dnn.Tensor>
---@param source string the file, for messages
---@param kept_out? string[] layers that are not loaded
---@return dnn.LoadReport
function weights.copy(net, stored, source, kept_out)
  check_globs(net, kept_out or {})
  local loaded, new, unused, targets = {}, {}, {}, {}
  local tensors, paths = net:tensors()
  for i, path in ipairs(paths) do
    if
      stored[path]
      and not options.matches_glob(path, kept_out or {})
      and not options.matches_glob(path, IGNORED)
    then
      check_shape(path, tensors[i].shape, stored[path].shape, source)
      loaded[#loaded + 1], targets[path] = path, tensors[i]
    elseif not options.matches_glob(path, IGNORED) then
      new[#new + 1] = path
    end
  end
  for _, name in ipairs(options.sorted_keys(stored)) do
    if not targets[name] and not options.matches_glob(name, IGNORED) then
      unused[#unused + 1] = name
    end
  end
  if #loaded == 0 then
    local message = "no tensor in %s has a name that the net has; the file has %s, and the net %s"
    errors.raise(message, source, errors.show(unused[1] or "none"), errors.show(paths[1] or "none"))
  end
  for _, path in ipairs(loaded) do
    targets[path]:copy_(stored[path]:to(targets[path].device))
  end
  return { loaded = layers_of(loaded), new = layers_of(new), unused = layers_of(unused) }
end

---@param names string[]
---@return string
local function list(names)
  if #names == 0 then return "none" end
  local shown = table.concat(names, ", ", 1, math.min(#names, NAMES_SHOWN))
  return #names > NAMES_SHOWN and ("%s and %d more"):format(shown, #names - NAMES_SHOWN) or shown
end

---@param report dnn.LoadReport
---@param source string
function weights.print(report, source)
  local line = "loaded %d layers from %s; new: %s; unused: %s"
  console.tell(line, #report.loaded, source, list(report.new), list(report.unused))
end

return weights
