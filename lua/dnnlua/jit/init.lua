-- dnn.compile: traces a function once for each kind of call, and replays the program.
local Changes = require "dnnlua.jit.changes"
local Variant = require "dnnlua.jit.variant"
local arity = require "dnnlua.util.arity"
local autograd = require "dnnlua.tensor.autograd"
local builds = require "dnnlua.compile.build"
local describe = require "dnnlua.compile.describe"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local map_nested = require "dnnlua.graph.nested"
local options = require "dnnlua.util.options"
local precision = require "dnnlua.device.precision"
local profile = require "dnnlua.jit.profile"
local scope = require "dnnlua.util.scope"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"
local trace = require "dnnlua.graph.trace"

---@class dnn.CompileOptions: dnn.MemoryWishes
---@field precision? dnn.Precision
---@field sync_batch_norm? boolean take batch norm's statistics over the batches of all ranks
---@field deterministic? boolean on a GPU, choose kernels so that every run gives the same bits
---@field tune? boolean false times no kernels, so that a GPU starts sooner and runs more slowly
---@field eager? boolean do not compile, but call the function as it is

local OPTIONS = {
  precision = { precision.NAMES },
  memory_limit = { "positive" },
  recompute = { "boolean" },
  sync_batch_norm = { "boolean" },
  deterministic = { "boolean" },
  tune = { "boolean" },
  eager = { "boolean" },
}

---Call it like the function that it was made from.
---@class dnn.Compiled
---@field memory? dnn.MemoryPlan of the last trace, even if it did not fit
---@field precision? dnn.Precision in which the last call ran
---@field f function internal
---@field wishes dnn.CompileOptions internal
---@field package wanted_precision? dnn.Precision
---@field package variants table<string, dnn.Variant[]> by signature
---@field changes dnn.Changes internal
---@field package calls integer
---@field is_profiling? boolean internal
---@field latest? dnn.Variant the one that ran last; internal
---@overload fun(...: any): ...
local Compiled = { __name = "dnn.Compiled" }
Compiled.__index = Compiled

---@param argument any
---@return string
local function signature_of(argument)
  if type(argument) == "number" then return "number" end
  if not Variant.is_input(argument) then
    local is_plain = argument == nil or type(argument) == "boolean" or type(argument) == "string"
    return (is_plain and "%q" or "%p"):format(argument)
  end
  local own = state.of(argument)
  if own.node and autograd.enabled and not own.node.is_input then
    errors.raise(
      "gradients cannot flow out of a compiled function into its argument; "
        .. "compute the argument inside it, or pass x:detach()"
    )
  end
  local signature = own.signature or own.device:name() .. own.dtype .. shapes.format(own.shape)
  own.signature = signature
  return own.node and own.node.is_input and signature .. " with a gradient" or signature
end

---@param arguments table
---@return string signature what must be the same for a trace to be reused
---@return (dnn.Tensor|number)[] inputs
---@return dnn.Device? device of the first tensor
local function read_call(arguments)
  local words, inputs, device = { tostring(autograd.enabled) }, {}, nil
  map_nested(arguments, function(argument)
    words[#words + 1] = signature_of(argument)
    if Variant.is_input(argument) then inputs[#inputs + 1] = argument end
    device = device or state.is_tensor(argument) and state.of(argument).device or nil
  end, function(key, depth) words[#words + 1] = depth .. ":" .. tostring(key) end)
  return table.concat(words, " "), inputs, device
end

-- The traces that are kept for one kind of call.
local MOST_VARIANTS = 16

---The trace that suits the present Lua state, if there is one. The list is kept in order of use.
---@param variants dnn.Variant[]
---@return dnn.Variant?
---@return dnn.Variable[] causes a changed variable for each trace that has one
local function choose(variants)
  local causes = {}
  for i, variant in ipairs(variants) do
    local is_valid, changed = variant:is_valid()
    if is_valid then
      if i > 1 then table.insert(variants, 1, table.remove(variants, i)) end
      return variant, causes
    end
    causes[#causes + 1] = changed
  end
  return nil, causes
end

---@param ... any
---@return any ...
function Compiled:__call(...)
  if trace.active or self.wishes.eager then return self.f(...) end
  local arguments = table.pack(...)
  local signature, inputs, device = read_call(arguments)
  local variants = self.variants[signature] or {}
  local found, causes = choose(variants)
  self.calls = self.calls + 1
  if not found then
    if #variants > 0 then self.changes:note(causes, self.calls) end
    device = device or devices.default()
    local function attempt(hides_nothing)
      local record = trace.new(device, precision.choose(self.wanted_precision, device))
      record.syncs_batch_norm, record.hides_nothing = self.wishes.sync_batch_norm, hides_nothing
      record.is_tuned = builds.is_tuned(self.wishes)
      return Variant.new(self, arguments, inputs, record)
    end
    found = attempt(false) or attempt(true) --[[@as dnn.Variant]]
    table.insert(variants, 1, found)
    self.variants[signature], variants[MOST_VARIANTS + 1] = variants, nil
  end
  self.latest, self.precision = found, found.trace.precision
  return found:run(inputs)
end

---Calls the function once, and says where the time and the memory went. On a GPU, timing a kernel
---adds a few microseconds to it.
---@param ... any
---@return dnn.KernelProfile[]
function Compiled:profile(...)
  if self.wishes.eager then errors.raise "a function that runs eagerly has no profile" end
  local _ <close> = scope.set(self, "is_profiling", true)
  self(...)
  return profile(self.latest.build, self.latest.seconds)
end

---The steps of the program that ran last, one on each line, with their times after `profile`. Given
---a step's position, it times each kernel that the device has for that step instead.
---@param position? integer
---@return string
function Compiled:plan(position)
  if not self.latest then
    errors.raise "a compiled function has no plan until it has been called"
  end
  local build = self.latest.build
  if position == nil then return describe.plan(build, self.latest.seconds) end
  position = options.check("plan", "the position", position, "count")
  if position > #build.steps then
    errors.raise("plan: the program has %d steps, and so no step %d", #build.steps, position)
  end
  return describe.candidates(build, position)
end

arity.need_colon(Compiled --[[@as table]], "step", { "plan", "profile" })

---Makes a fast version of `f`, which itself runs only to be traced.
---
---Tensor and number arguments are inputs, and it is traced again when a shape changes, or a Lua
---variable that it has read. It runs on the device of its first tensor argument, or else on the
---default one.
---@param f function
---@param settings? dnn.CompileOptions
---@return dnn.Compiled
return function(f, settings)
  settings = options.read("dnn.compile", settings, OPTIONS)
  if not (getmetatable(f) or {}).__call then
    options.check("dnn.compile", "its first argument", f, "function")
  end
  local compiled =
    { f = f, wishes = settings, wanted_precision = settings.precision, variants = {} }
  compiled.changes, compiled.calls = Changes.new(), 0
  return setmetatable(compiled, Compiled --[[@as table]])
end
