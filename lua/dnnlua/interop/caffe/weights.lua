-- Moves a net's blobs to and from caffemodels. Layers are matched by name.
local blobs = require "dnnlua.interop.caffe.blobs"
local create = require "dnnlua.ops.create"
local errors = require "dnnlua.util.errors"
local log = require "dnnlua.interop.caffe.log"
local parameters = require "dnnlua.interop.caffe.parameters"

local weights = {}

---@class dnn.caffe.Loading One file on its way into a net.
---@field net dnn.caffe.Net
---@field path string
---@field stored dnn.caffe.StoredLayer[]
---@field used table<dnn.caffe.StoredLayer, true>
---@field lacks_factor? boolean

local NAMES_SHOWN = 12

---@param loading dnn.caffe.Loading
---@param step dnn.caffe.Step
---@param wanted string
---@param found string
local function mismatch(loading, step, wanted, found)
  local problem = 'layer "%s" has %s in the net but %s in %s; to start it afresh, rename it '
    .. "or name it in --reinitialize"
  errors.raise(problem, step.layer.name, wanted, found, loading.path)
end

---@param loading dnn.caffe.Loading
---@param step dnn.caffe.Step
---@param tensors dnn.Tensor[]
---@param sources dnn.Tensor[]
---@param by_count? boolean the shapes of a batch norm's blobs have varied between versions
local function copy(loading, step, tensors, sources, by_count)
  if #tensors ~= #sources then
    mismatch(loading, step, #tensors .. " blobs", #sources .. " blobs")
  end
  for i, tensor in ipairs(tensors) do
    if not sources[i] then mismatch(loading, step, "a blob " .. i - 1, "none") end
    local own, stored = tensor.shape, sources[i].shape
    if not (by_count and tensor:numel() == sources[i]:numel() or blobs.same_shape(own, stored)) then
      mismatch(loading, step, "a blob of " .. log.shape(own), log.shape(stored))
    end
    tensor:copy_(sources[i]:reshape(own))
  end
  step.is_loaded = true
end

---Reads any of the three layouts.
---@param loading dnn.caffe.Loading
---@param stored dnn.Tensor[] three or five
---@return dnn.Tensor[] statistics the mean and the variance
---@return number batches what they weigh
---@return dnn.Tensor[]? affine the scale and the bias
local function unpack_batch_norm(loading, stored)
  local first, second, third, fourth, fifth = table.unpack(stored)
  if fifth and third:numel() > 1 then return { third, fourth }, 1, { first, second } end
  if fifth then return { first, second }, 1, { fourth, fifth } end
  if first:abs():max():item() == 0 and second:abs():max():item() == 0 then
    return { first, second }, 0
  end
  local factor = third:flatten()[1]:item()
  if factor == 0 then
    loading.lacks_factor, factor = true, 1
  end
  return { first / factor, second / factor }, factor
end

---The blobs of a Scale layer that follows in the file, and that the net has no layer for.
---@param loading dnn.caffe.Loading
---@param index integer
---@return dnn.Tensor[]?
local function take_scale_after(loading, index)
  local scale = loading.stored[index + 1]
  if not scale or scale.type ~= "Scale" or loading.net[scale.name] then return nil end
  loading.used[scale] = true
  return { scale.blobs[1], scale.blobs[2] or scale.blobs[1] * 0 }
end

---The scale and bias may be in the layer or in a Scale after it, in the net and the file alike.
---@param loading dnn.caffe.Loading
---@param step dnn.caffe.Step
---@param index integer
local function load_batch_norm(loading, step, index)
  local norm, stored = loading.net[step.key], loading.stored[index].blobs
  local wanted, found = #parameters.of(norm) .. " blobs", #stored .. " blobs"
  if #stored ~= 3 and #stored ~= 5 then mismatch(loading, step, wanted, found) end
  local statistics, batches, affine = unpack_batch_norm(loading, stored)
  copy(loading, step, { norm.running_mean, norm.running_var }, statistics, true)
  norm.batches:fill_(norm.is_plain_average and 0 or batches)
  if norm.weight then
    affine = affine or take_scale_after(loading, index) or mismatch(loading, step, wanted, found)
    copy(loading, step, { norm.weight, norm.bias }, affine, true)
  elseif affine then
    if not step.scale then mismatch(loading, step, wanted .. " and no Scale after it", found) end
    copy(loading, step.scale, parameters.of(loading.net[step.scale.key]), affine, true)
  end
end

---@param net dnn.caffe.Net
---@param names string[]
---@return table<string, dnn.caffe.Step> steps by layer name, without those
local function steps_except(net, names)
  local steps, known = {}, {}
  for _, step in ipairs(net.graph.steps) do
    local name = step.layer.name
    if not steps[name] and #parameters.of(net[step.key]) > 0 then
      steps[name], known[#known + 1] = step, name
    end
  end
  for _, name in ipairs(names) do
    if not steps[name] then
      local meant = errors.likely(name, known)
      local hint = meant and ('; did you mean "%s"?'):format(meant) or ""
      errors.raise('there is no layer "%s" to reinitialize%s', name, hint)
    end
    steps[name] = nil
  end
  return steps
end

---Fills the gaps that an HDF5 file has for shared blobs, with those blobs as they are.
---@param net dnn.caffe.Net
---@param step dnn.caffe.Step
---@param layer dnn.caffe.StoredLayer
local function fill_gaps(net, step, layer)
  local own, given = parameters.of(net[step.key]), layer.blobs
  for i, spec in ipairs(step.layer.param) do
    if spec.name ~= "" then given[i] = given[i] or own[i] and own[i]:detach() end
  end
end

---@param net dnn.caffe.Net
---@param path string
---@param kept_out? string[] layers that keep their fillers
---@param only_new? boolean leaves alone the layers that already have their weights
---@return string[] unused the file's layers that were not taken
---@return integer used
function weights.read(net, path, kept_out, only_new)
  local loading = { net = net, path = path, stored = blobs.read_model(path), used = {} }
  local steps, unused = steps_except(net, kept_out or {}), {}
  for index, layer in ipairs(loading.stored) do
    local named = steps[layer.name]
    local step = named and not (only_new and named.is_loaded) and named
    if step and layer.omits_shared then fill_gaps(net, step, layer) end
    if step and net[step.key].batches then
      load_batch_norm(loading, step, index)
    elseif step then
      copy(loading, step, parameters.of(net[step.key]), layer.blobs)
    elseif not loading.used[layer] then
      unused[#unused + 1] = layer.name
    end
  end
  if loading.lacks_factor then
    log.warn("%s has batch-norm factors of 0, as old NVCaffe wrote them; taking them as 1", path)
  end
  return unused, #loading.stored - #unused
end

---@param heading string
---@param names string[]
---@param most? integer
local function report(heading, names, most)
  local shown = math.min(#names, most or #names)
  local text = table.concat(names, ", ", 1, shown) .. (shown < #names and ", ..." or "")
  log.info("%s (%d): %s", heading, #names, #names > 0 and text or "none")
end

---Loads files one after another, and says what became of each layer.
---@param net dnn.caffe.Net
---@param paths string[]
---@param kept_out? string[]
---@param quiet? boolean
function weights.load(net, paths, kept_out, quiet)
  local loaded, fresh, unused = {}, {}, {}
  for _, path in ipairs(paths) do
    if not quiet then log.info("Loading weights from %s", path) end
    local names, used = weights.read(net, path, kept_out)
    if used == 0 then
      local has = #names > 0 and ('its first is "%s"'):format(names[1]) or "it has no weights"
      errors.raise("no layer in %s has a name that the net has; %s", path, has)
    end
    table.move(names, 1, #names, #unused + 1, unused)
  end
  if quiet then return end
  for _, step in ipairs(net.graph.steps) do
    if #parameters.of(net[step.key]) > 0 then
      table.insert(step.is_loaded and loaded or fresh, step.layer.name)
    end
  end
  report("Layers loaded", loaded, NAMES_SHOWN)
  report("Layers newly initialized", fresh)
  report("Layers unused", unused)
end

---Batch norm's factor is always 1, so that a reader that ignores it is right too.
---@param net dnn.caffe.Net
---@param path string
---@param is_hdf5? boolean
function weights.save(net, path, is_hdf5)
  local stored, one = {}, create.ones({ 1 }, { device = "cpu" })
  for i, step in ipairs(net.graph.steps) do
    local layer, module = step.layer, net[step.key]
    local tensors = parameters.of(module)
    if module and module.batches then tensors[3] = one end
    stored[i] = {
      name = layer.name,
      type = layer.type,
      bottom = layer.bottom,
      top = layer.top,
      blobs = tensors,
    }
  end
  if is_hdf5 then return blobs.write_hdf5_model(path, stored) end
  blobs.write_model(path, net.graph.name, stored)
end

return weights
