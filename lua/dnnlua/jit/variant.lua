-- One trace of a compiled function, built into a program, and the work of running it.
local Observer = require "dnnlua.jit.observer"
local Variables = require "dnnlua.jit.variables"
local Writes = require "dnnlua.jit.writes"
local autograd = require "dnnlua.tensor.autograd"
local build = require "dnnlua.compile.build"
local checks = require "dnnlua.tensor.checks"
local core = require "dnnlua.core"
local errors = require "dnnlua.util.errors"
local map_nested = require "dnnlua.graph.nested"
local numbers = require "dnnlua.util.numbers"
local scope = require "dnnlua.util.scope"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

---@class dnn.Variant
---@field compiled dnn.Compiled
---@field trace dnn.Trace
---@field build dnn.Build
---@field inputs (dnn.Tensor|number)[] those of the call in progress
---@field input_slots table<integer, dnn.Tensor>
---@field changed_inputs table<integer, dnn.Tensor>
---@field captured table<dnn.Cell, boolean> the real tensors that it uses; true if it changes them
---@field results table what the function returned, with traced tensors
---@field slots table<dnn.Tensor, { memory: dnn.Tensor, is_cut: boolean }> by traced tensor
---@field writes dnn.Writes
---@field feed_buffer? dnn.Tensor
---@field fed? string what it holds
---@field seconds? number[] what each step took, in the last run that was profiled
---@field arguments table keeps alive the objects that the signature names
local Variant = {}
Variant.__index = Variant

---Whether an argument is passed anew on each call. Parameters are used where they are.
---@param argument any
---@return boolean
function Variant.is_input(argument)
  if type(argument) == "number" then return true end
  return state.is_tensor(argument) and not state.of(argument).is_parameter
end

---Replaces the inputs among the arguments by traced tensors.
---@param arguments table
---@return table traced
---@return table<integer, dnn.Cell> cells by the input's position
function Variant:stand_in(arguments)
  local device, cells, count, number_dtype = self.trace.device, {}, 0, "f32"
  for _, input in ipairs(self.inputs) do
    if state.is_tensor(input) and input.dtype == "f64" then number_dtype = "f64" end
  end
  local traced = map_nested(arguments, function(argument)
    if not Variant.is_input(argument) then return argument end
    count = count + 1
    local position = count
    if type(argument) == "number" then
      local function provide() return self.inputs[position] end
      local number = trace.feed(device, number_dtype, provide)
      self.trace.number_arguments[number] = true
      return state.wrap(number, device)
    end
    local like = state.of_traced(argument)
    local tensor = state.input(like.shape, like.dtype, device)
    if like.node and like.node.is_input then autograd.mark(state.of(tensor), true) end
    cells[position] = state.of(tensor).cell
    self.trace.stand_ins[tensor] = function() return self.inputs[position] end
    return tensor
  end)
  local function mark_copies(list)
    for _, item in next, list do
      if type(item) == "table" and not getmetatable(item) then
        self.trace.stand_ins[item] = true
        mark_copies(item)
      end
    end
  end
  mark_copies(traced)
  return traced, cells
end

function Variant:allocate_feeds()
  local feeds = self.trace.feeds
  if #feeds == 0 then return end
  self.feed_buffer = core.empty(self.trace.device, "u8", { #feeds * trace.FEED_BYTES })
  for i, feed in ipairs(feeds) do
    feed.value.buffer, feed.value.buffer_offset = self.feed_buffer, (i - 1) * trace.FEED_BYTES
  end
end

---@param memory dnn.MemoryPlan that needs more than its limit
---@param device dnn.Device
local function refuse(memory, device)
  local room = memory.limit - memory.tensors - memory.workspace
  local text =
    "this needs %s, %s of it for tensors that exist already, and only %s can be used on %s"
  local shortage = text:format(
    numbers.bytes(memory.needed),
    numbers.bytes(memory.tensors),
    numbers.bytes(memory.limit),
    device
  )
  if room <= 0 then errors.raise("%s; use a smaller net, or free some memory", shortage) end
  local share = ("up to %d%% of this batch may fit"):format(math.max(100 * room // memory.arena, 1))
  local facts = { kind = "batch too large", shortage = shortage, share = share }
  errors.fail(facts, "%s; use a smaller batch (%s)", shortage, share)
end

---Builds the program, and finds where its inputs and outputs lie.
---@param results table
---@param cells table<integer, dnn.Cell>
---@param initial table<integer, dnn.Value> what the cells held at the start
function Variant:build_program(results, cells, initial)
  local outputs, effects, value_of = {}, {}, {}
  local function add_output(result)
    if not state.is_tensor(result) or value_of[result] then return end
    value_of[result] = state.value(result):dense()
    outputs[#outputs + 1] = value_of[result]
  end
  map_nested(results, add_output)
  for _, tensor in ipairs(self.writes.tensors) do
    add_output(tensor)
  end
  for position = 1, #self.inputs do
    if cells[position] and cells[position].is_private then
      table.insert(outputs, cells[position].value)
    end
  end
  for i, cell in ipairs(self.trace.written) do
    effects[i] = self.trace.contents[cell]
  end
  self:allocate_feeds()
  local built, memory = build.reusable(self.trace.device, outputs, effects, self.compiled.wishes)
  self.compiled.memory = memory
  if not built then return refuse(memory, self.trace.device) end
  self.build = built
  for position, cell in pairs(cells) do
    self.input_slots[position] = self.build.slot(initial[position])
    if cell.is_private then self.changed_inputs[position] = self.build.slot(cell.value) end
  end
  self.results = results
  for result, value in pairs(value_of) do
    local own = state.of(result)
    local is_cut = own.node ~= nil and own.node.backward ~= nil
    self.slots[result] = {
      memory = self.build.slot(value) --[[@as dnn.Tensor]],
      is_cut = is_cut,
    }
  end
end

---@param arguments table
---@return any[] items the keys and the leaves of its plain tables
local function flatten(arguments)
  local items = {}
  local function add(item) items[#items + 1] = item end
  map_nested(arguments, add, add)
  return items
end

---A function is traced with copies of the plain tables among its arguments.
---@param before any[]
---@param after any[]
local function check_unchanged(before, after)
  for i = 1, math.max(#before, #after) do
    if not rawequal(before[i], after[i]) then
      errors.raise(
        "a compiled function changes a table that is its argument, which its caller would not see; "
          .. "return the new values, or change the table's tensors with copy_"
      )
    end
  end
end

---Calls the function, and undoes what it did to Lua's variables.
---@param traced table its arguments
---@param era dnn.core.Era which began before those were made
---@return table results
function Variant:follow(traced, era)
  local f, record, given = self.compiled.f, self.trace, flatten(traced)
  record.variables = Variables.new()
  local observer = Observer.new(record, self.compiled.changes, era)
  local _ <close> = scope.defer(function() record.variables:undo_writes() end)
  local results = observer:call(f, traced)
  check_unchanged(given, flatten(traced))
  for _, finish in ipairs(record.finishers) do
    finish()
  end
  return map_nested(results, function(result) return result end)
end

---@param arguments table as from table.pack
---@return table results
---@return table<integer, dnn.Cell> cells of the inputs, by position
---@return table<integer, dnn.Value> initial what those held
function Variant:trace_call(arguments)
  local era <close> = core.begin_era()
  local traced, cells = self:stand_in(arguments)
  local initial = {}
  for position, cell in pairs(cells) do
    initial[position] = cell.value
  end
  local results = self:follow(traced, era)
  self.writes = Writes.new(self.trace.variables.writes, flatten(results), era)
  return results, cells, initial
end

---@param compiled dnn.Compiled
---@param arguments table as from table.pack
---@param inputs (dnn.Tensor|number)[]
---@param record dnn.Trace
---@return dnn.Variant? variant unless the trace asks to be made again
function Variant.new(compiled, arguments, inputs, record)
  local self = setmetatable({
    compiled = compiled,
    trace = record,
    inputs = inputs,
    input_slots = {},
    changed_inputs = {},
    captured = {},
    slots = {},
    arguments = map_nested(
      arguments,
      function(item) return not Variant.is_input(item) and item end
    ),
  }, Variant)
  local _ <close> = scope.set(trace, "active", record)
  local results, cells, initial = self:trace_call(arguments)
  if record.must_hide_nothing then return nil end
  record.variables:seal()
  self:build_program(results, cells, initial)
  for cell, value in pairs(record.contents) do
    self.captured[cell] = value.kind ~= "buffer"
  end
  self.inputs, record.contents, record.notes, record.finishers = {}, {}, {}, {}
  record.number_arguments, record.stand_ins = {}, {}
  return self
end

---Whether the Lua state that the trace depended on is still the same.
---@return boolean
---@return dnn.Variable? changed if it is a variable that is not
function Variant:is_valid()
  local changed = self.trace.variables:changed()
  if changed then return false, changed end
  for _, guard in ipairs(self.trace.guards) do
    if guard.read() ~= guard.expected then return false end
  end
  return true
end

---Arguments are copied in and out, so a write would not show under a tensor's other name.
---@param inputs (dnn.Tensor|number)[]
function Variant:check_aliases(inputs)
  local earlier = {}
  for position, input in ipairs(inputs) do
    if type(input) ~= "number" then
      local cell, is_changed = state.of(input).cell, self.changed_inputs[position] ~= nil
      local other_is_changed = earlier[cell] or self.captured[cell]
      local has_other = earlier[cell] ~= nil or self.captured[cell] ~= nil
      if other_is_changed or has_other and is_changed then
        errors.raise(
          "a compiled function changes a tensor that it also gets under another name; "
            .. "pass x:clone(), or use one name only"
        )
      end
      earlier[cell] = is_changed
    end
  end
end

---@param inputs (dnn.Tensor|number)[]
function Variant:load(inputs)
  for _, action in ipairs(self.trace.before) do
    action()
  end
  for position, slot in pairs(self.input_slots) do
    core.copy(slot, state.dense(inputs[position] --[[@as dnn.Tensor]]))
  end
  if not self.feed_buffer then return end
  local packed = {}
  for i, feed in ipairs(self.trace.feeds) do
    packed[i] = feed.format:pack(feed.provide())
  end
  local fed = table.concat(packed)
  if fed ~= self.fed then core.write(self.feed_buffer, fed) end
  self.fed = fed
end

---@param inputs (dnn.Tensor|number)[]
---@return any ...
function Variant:run(inputs)
  local _ <close> = scope.set(self, "inputs", inputs)
  self:check_aliases(inputs)
  self:load(inputs)
  if self.compiled.is_profiling then
    self.seconds = self.build.program:profile()
  else
    self.build.program:run()
  end
  for _, cell in ipairs(self.trace.written) do
    state.invalidate(cell)
  end
  -- Results leave the arena, which the next run of any program overwrites.
  local made = {}
  for traced, slot in pairs(self.slots) do
    made[traced] = state.transfer(slot.memory, self.trace.device)
    state.of(made[traced]).is_cut = slot.is_cut
  end
  local results = map_nested(
    self.results,
    function(result) return self.writes:remake(result, made) end
  )
  for position, slot in pairs(self.changed_inputs) do
    state.update(
      inputs[position] --[[@as dnn.Tensor]],
      function(old) return old:assign(state.value(slot)) end
    )
  end
  self.writes:apply(made)
  for _, action in ipairs(self.trace.after) do
    action()
  end
  checks.verify(true)
  return table.unpack(results, 1, results.n)
end

return Variant
