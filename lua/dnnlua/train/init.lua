-- dnn.Solver as scripts and their callbacks see it: some fields to read, `run` and `stop`.
local arity = require "dnnlua.util.arity"
local errors = require "dnnlua.util.errors"
local new_run = require "dnnlua.train.solver"
local options = require "dnnlua.util.options"

---@class dnn.Solver The fields are read only.
---@field net dnn.Module
---@field optimizer dnn.Optimizer
---@field device dnn.Device
---@field precision dnn.Precision
---@field step integer the updates done
---@field steps integer
---@field epoch integer the one that the last update was in
---@field epochs integer
---@field step_size integer the samples in an update
local Solver = {}

local READABLE = options.set "net optimizer device precision step steps epoch epochs step_size"

---@type table<dnn.Solver, dnn.SolverRun>
local runs = setmetatable({}, { __mode = "k" })

---Trains to the last step, or until a callback calls `stop`. Calling it again goes on from there.
---With `out`, it first takes up the run that is in that folder.
---@return dnn.Result
function Solver:run()
  local listener = {}
  for event, callback in pairs(runs[self].settings.callbacks) do
    listener[event] = function(_, ...) callback(self, ...) end
  end
  return runs[self]:run(listener)
end

---Ends the run after the current step, with a last test. For callbacks.
function Solver:stop() runs[self].loop:stop() end

Solver.run = arity.method("run", Solver.run)
arity.need_colon(Solver, "solver", { "run", "stop" })

local metatable = { __name = "dnn.Solver" }

---@param key any
---@return any
function metatable:__index(key)
  if READABLE[key] then return runs[self].loop[key] end
  return Solver[key]
end

---@param key any
function metatable.__newindex(_, key)
  errors.raise("a Solver's fields are read only; %s cannot be set", errors.show(key))
end

---@return string
function metatable:__tostring() return ("Solver at step %d of %d"):format(self.step, self.steps) end

---Sets up a training run, which `run` starts.
---@param given dnn.SolverOptions
---@return dnn.Solver
return function(given)
  local solver = setmetatable({}, metatable)
  runs[solver] = new_run(given)
  return solver
end
