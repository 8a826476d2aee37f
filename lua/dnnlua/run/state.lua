-- A run's state between two steps, as tensors on the CPU and a table for JSON, and back again.
-- The data's order and the random numbers are not in it, since they follow from the step.
local bundle = require "dnnlua.run.bundle"
local options = require "dnnlua.util.options"

local snapshot = {}

---@class dnn.RunProgress: dnn.OptimizerProgress
---@field changed table<string, string|boolean> the settings that callbacks have changed
---@field epoch { batches: integer, loss: number } so far
---@field state? table the facts of the Solver's `state`
---@field variables? string those of the script that have changed, as JSON

local AVERAGE, STATE = "training/average/%s", "training/state/"

local copy_out, find = bundle.copy_out, bundle.find

---Raises unless the file has all of the net's tensors.
---@param net dnn.Module
---@param saved dnn.Checkpoint
function snapshot.check_weights(net, saved)
  local tensors, paths = net:tensors()
  for i, path in ipairs(paths) do
    find(saved, path, tensors[i])
  end
end

---@param net dnn.Module
---@return dnn.Tensors
function snapshot.weights(net)
  local weights, tensors, paths = {}, net:tensors()
  for i, path in ipairs(paths) do
    weights[path] = copy_out(tensors[i])
  end
  return weights
end

---@param net dnn.Module
---@param weights dnn.Tensors
function snapshot.set_weights(net, weights)
  local tensors, paths = net:tensors()
  for i, path in ipairs(paths) do
    tensors[i]:copy_(weights[path])
  end
end

---The path of the first parameter that is not finite throughout.
---@param net dnn.Module
---@param weights dnn.Tensors
---@return string?
function snapshot.unsound_parameter(net, weights)
  for _, path in ipairs(select(2, net:parameters())) do
    local sum = weights[path]:sum():item()
    if sum - sum ~= 0 then return path end
  end
end

---The net's parameters by path, and then the optimizer's others by number.
---@param solver dnn.SolverRun
---@return dnn.Tensor[] parameters
---@return string[] names
local function named_parameters(solver)
  local is_listed, parameters, names = {}, solver.net:parameters()
  for _, parameter in ipairs(parameters) do
    is_listed[parameter] = true
  end
  for i, parameter in ipairs(solver.optimizer:parameters()) do
    if not is_listed[parameter] then
      parameters[#parameters + 1], names[#names + 1] = parameter, "training/parameter/" .. i
    end
  end
  return parameters, names
end

---Calls `visit` for each setting that a callback may change.
---@param solver dnn.SolverRun
---@param visit fun(name: string, holder: any, key: string)
local function each_tunable(solver, visit)
  solver.optimizer:each_option(visit)
  local parameters, names = named_parameters(solver)
  for i, name in ipairs(names) do
    for _, key in ipairs { "requires_grad", "lr_mult", "decay_mult" } do
      visit(name .. ":" .. key, parameters[i], key)
    end
  end
  local layers, paths = solver.net:modules()
  for i, path in ipairs(paths) do
    visit(path .. ":training", layers[i], "training")
  end
end

---Numbers are text, so that they keep all their digits. Schedules are left out.
---@param solver dnn.SolverRun
---@return table<string, string|boolean>
function snapshot.tunables(solver)
  local tunables = {}
  each_tunable(solver, function(name, holder, key)
    local value = holder[key]
    if type(value) == "number" then tunables[name] = ("%.17g"):format(value) end
    if type(value) == "boolean" then tunables[name] = value end
  end)
  return tunables
end

---@param solver dnn.SolverRun
---@param first_tunables table<string, string|boolean> as they were before the run
---@return dnn.Tensors
---@return dnn.RunProgress
function snapshot.take(solver, first_tunables)
  local tensors, epoch = snapshot.weights(solver.net), solver.meter:read "epoch"
  local parameters, names = named_parameters(solver)
  local progress = bundle.take_optimizer(solver.optimizer, parameters, names, tensors)
  ---@cast progress dnn.RunProgress
  progress.changed, progress.epoch = {}, { batches = epoch.batches, loss = epoch.loss }
  for i, name in ipairs(names) do
    tensors[name] = tensors[name] or copy_out(parameters[i])
  end
  if solver.settings.state then
    progress.state = bundle.take(solver.settings.state, STATE, tensors, (solver.net:tensors()))
  end
  progress.variables = solver.variables:take(tensors)
  for path, average in pairs(solver.average.tensors) do
    tensors[AVERAGE:format(path)] = copy_out(average)
  end
  for name, value in pairs(snapshot.tunables(solver)) do
    if value ~= first_tunables[name] then progress.changed[name] = value end
  end
  return tensors, progress
end

---@param solver dnn.SolverRun
---@param saved dnn.Checkpoint
function snapshot.restore(solver, saved)
  local tensors = saved.tensors
  local progress = options.check(saved.path, "its progress", saved.training.progress, "table")
  ---@cast progress dnn.RunProgress
  snapshot.set_weights(solver.net, tensors)
  local parameters, names = named_parameters(solver)
  progress.iteration = progress.iteration or saved.training.step
  bundle.restore_optimizer(solver.optimizer, parameters, names, saved, progress)
  for i, name in ipairs(names) do
    if name:find "^training/" then parameters[i]:copy_(find(saved, name, parameters[i])) end
  end
  for path, average in pairs(solver.average.tensors) do
    average:copy_(find(saved, AVERAGE:format(path), average))
  end
  if solver.settings.state then
    bundle.restore(
      solver.settings.state,
      STATE,
      saved,
      progress.state or {},
      (solver.net:tensors())
    )
  end
  if progress.variables then
    solver.variables:restore(saved, progress.variables, solver.loop.device)
  end
  each_tunable(solver, function(name, holder, key)
    local value = progress.changed[name]
    if value ~= nil then holder[key] = tonumber(value) or value end
  end)
  solver.meter:resume_epoch(progress.epoch.batches, progress.epoch.loss)
end

return snapshot
