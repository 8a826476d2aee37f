-- Decides which computed values get memory. The others are recomputed inside each sweep that needs
-- them. Sweeps are bound by bandwidth, so the choice is by the bytes that move.
--
-- For batch norm and ReLU this finds by itself that the mask is free to recompute from the input,
-- which backward reads anyway; and that after a residual add it is cheaper to keep as one bit.
local attach = require "dnnlua.compile.attach"
local devices = require "dnnlua.device"
local epilogues = require "dnnlua.compile.epilogues"
local expressions = require "dnnlua.graph.expression"
local prologues = require "dnnlua.compile.prologues"
local shapes = require "dnnlua.graph.shape"
local switches = require "dnnlua.compile.switches"

local COMPUTED = expressions.COMPUTED

---@param graph dnn.Graph
---@param outputs dnn.Value[]
---@return dnn.InMemory
local function required(graph, outputs)
  local stored = {}
  local function store(value)
    if COMPUTED[value.kind] then stored[value] = value.dtype end
  end
  for _, output in ipairs(outputs) do
    store(output)
  end
  for _, value in ipairs(graph.values) do
    if value.pinned then store(value) end
    if value.base then store(value.base) end
    if value.kind == "view" or value.kind == "call" then
      for _, input in ipairs(value.inputs) do
        store(input)
      end
    end
  end
  return stored
end

---The first few stored values, folds and stores whose sweeps would evaluate `value`.
---@param graph dnn.Graph
---@param stored dnn.InMemory
---@param value dnn.Value
---@return dnn.Value[]
local function find_sinks(graph, stored, value)
  local ENOUGH = 12
  local queue, seen, sinks = { value }, {}, {}
  for i, node in ipairs(queue) do
    if #sinks >= ENOUGH or i > expressions.MOST_INSTRUCTIONS then break end
    for _, user in ipairs(graph.users[node]) do
      if not seen[user] then
        seen[user] = true
        if expressions.is_inline(user, stored) then
          table.insert(queue, user)
        elseif user.kind ~= "call" then
          table.insert(sinks, user)
        end
      end
    end
  end
  return sinks
end

---@param value dnn.Value
---@return string
local function sweep_key(value) return value.stage .. shapes.format(value.shape) end

---The sinks of each sweep that would evaluate `value`, apart from the one that would write it.
---@param graph dnn.Graph
---@param stored dnn.InMemory
---@param value dnn.Value
---@return table<string, dnn.Value[]>
local function find_readers(graph, stored, value)
  local sweeps, first = {}, nil
  for _, sink in ipairs(find_sinks(graph, stored, value)) do
    local key = sweep_key(expressions.top(sink))
    sweeps[key], first = sweeps[key] or {}, first or key
    table.insert(sweeps[key], sink)
  end
  -- One sweep evaluates it either way. A mask can be written by the forward sweep of its stage.
  local writer = sweep_key(value)
  if first and not (sweeps[writer] or value.is_mask) then writer = first end
  sweeps[writer] = nil
  return sweeps
end

---How many fewer bytes move if `bytes` are written once and read back, than by recomputing.
---@param graph dnn.Graph
---@param stored dnn.InMemory
---@param value dnn.Value
---@param bytes number
---@param is_free table<dnn.Value, true> what prologues read, which no sweep passes over on the way
---@return number
local function saving(graph, stored, value, bytes, is_free)
  local saved, loads = -bytes, nil
  for _, sinks in pairs(find_readers(graph, stored, value)) do
    local reads_anyway = {}
    for _, sink in ipairs(sinks) do
      for _, load in ipairs(expressions.of(sink, stored, value).loads) do
        reads_anyway[load] = true
      end
    end
    saved, loads = saved - bytes, loads or expressions.of(value, stored).loads
    for _, load in ipairs(loads) do
      if not (reads_anyway[load] or is_free[load]) then
        saved = saved + expressions.bytes(load, stored)
      end
    end
  end
  return saved
end

---@param graph dnn.Graph
---@param stored dnn.InMemory
---@param value dnn.Value
---@param bytes number
---@param device? dnn.Device
---@param is_free table<dnn.Value, true>
---@return boolean
local function pays(graph, stored, value, bytes, device, is_free)
  local saved = saving(graph, stored, value, bytes, is_free)
  if saved > 0 then return true end
  local may_attach = device ~= nil and attach.is_possible(device) and not value.is_mask
  return may_attach
    and saved + bytes / 2 > 0
    and epilogues.could_replace_product(device --[[@as dnn.Device]], graph, stored, value)
end

---@param mask dnn.Value
---@param packs_bits boolean
---@return "bit"|"u8"
local function mask_dtype(mask, packs_bits)
  local innermost = mask.shape[mask:lanes()] or 1
  return packs_bits and innermost % 8 == 0 and "bit" or "u8"
end

---Masks go first: they are so small that keeping one often makes a larger value unnecessary.
---@param graph dnn.Graph
---@param stored dnn.InMemory
---@param device? dnn.Device
---@param is_free table<dnn.Value, true>
local function store_what_pays(graph, stored, device, is_free)
  local packs_bits = device ~= nil and devices.is_gpu(device)
  for _, masks in ipairs { true, false } do
    for _, value in ipairs(graph.values) do
      local is_candidate = masks and value.is_mask or not masks and #graph.users[value] > 1
      local is_prologue = graph.users[value][1] and graph.users[value][1].kind == "call"
      if is_candidate and value.kind == "map" and not (stored[value] or is_prologue) then
        local dtype = value.is_mask and mask_dtype(value, packs_bits) or value.dtype
        local bytes = value:count() * shapes.BYTES[dtype]
        if value.is_free_to_store or pays(graph, stored, value, bytes, device, is_free) then
          stored[value] = dtype
        end
      end
    end
  end
end

---Arithmetic on i32 makes a whole sweep work in f64, which most GPUs do very slowly. So it is kept
---out of large sweeps over narrower numbers.
---@param graph dnn.Graph
---@param stored dnn.InMemory
local function store_integer_parts(graph, stored)
  local has_integers = {}
  for _, value in ipairs(graph.values) do
    if value.kind == "map" then
      local is_float = expressions.NARROW[value.dtype] and not value.is_mask
      local is_exact = not is_float and value.dtype ~= "f64" and expressions.needs_f64(value)
      for _, input in ipairs(value.inputs) do
        if has_integers[input] and is_float and value:count() >= switches.large then
          stored[input] = stored[input] or input.dtype
        elseif has_integers[input] and not stored[input] then
          is_exact = true
        end
      end
      has_integers[value] = is_exact
    end
  end
end

---Whether a store reads each element only to write that same element.
---@param overwriter dnn.Value
---@param read dnn.Value
---@return boolean
local function is_elementwise(overwriter, read)
  local target = overwriter.target
  if not target or not shapes.equal(target.shape, read.shape) then return false end
  local _, strides, offset = target:layout()
  local _, read_strides, read_offset = read:layout()
  return offset == read_offset and shapes.same_strides(read.shape, strides, read_strides)
end

---A value cannot be recomputed once an input of it has been overwritten.
---@param graph dnn.Graph
---@param stored dnn.InMemory
local function store_before_overwrites(graph, stored)
  local last_evaluated = {}
  for i = #graph.values, 1, -1 do
    local value = graph.values[i]
    local last = i
    if expressions.is_inline(value, stored) then
      for _, user in ipairs(graph.users[value]) do
        last = math.max(last, last_evaluated[user])
      end
      for _, input in ipairs(value.inputs) do
        local by = graph.overwriter[input:root()]
        local at = graph.position[by] or math.huge
        if last > at or last == at and not is_elementwise(by, input) then
          stored[value], last = value.dtype, i
        end
      end
    end
    last_evaluated[value] = last
  end
end

---@param graph dnn.Graph
---@param stored dnn.InMemory
local function split_large_expressions(graph, stored)
  for _, value in ipairs(graph.values) do
    for _, input in ipairs(value.inputs) do
      if value.kind == "map" and input.kind == "map" and not stored[input] then
        if expressions.fits_one_sweep(expressions.of(value, stored)) then break end
        stored[input] = input.dtype
      end
    end
  end
end

---@param graph dnn.Graph
---@param outputs dnn.Value[] values that must end up in memory
---@param device? dnn.Device that of a program to run many times, which is worth more trouble
---@return dnn.InMemory
return function(graph, outputs, device)
  local stored, sources = required(graph, outputs), {}
  if device and attach.is_possible(device) then
    sources = prologues.choose(device, graph, stored)
  end
  store_what_pays(graph, stored, device, sources)
  store_integer_parts(graph, stored)
  store_before_overwrites(graph, stored)
  split_large_expressions(graph, stored)
  return stored
end
