-- Ends a run whose updates keep being skipped. To find where the NaN or infinity first arises, it
-- runs the last batch again with a check at every layer.
local compile = require "dnnlua.jit"
local errors = require "dnnlua.util.errors"
local options = require "dnnlua.util.options"
local scope = require "dnnlua.util.scope"
local snapshot = require "dnnlua.run.state"
local state = require "dnnlua.tensor.state"

local divergence = {}

-- A loss scale falls from its largest to 1 in 24 skipped updates, so more are no mere overflow.
local MOST_SKIPS = 30

-- So many at a run's end, with a loss that is not finite, are no single bad batch.
local MOST_LAST_SKIPS = 3

---Each check's place, and a tensor that is 0 if it fails. They are in the order of the step's work.
---@alias dnn.FiniteChecks { places: string[], [integer]: dnn.Tensor }

---@param findings dnn.FiniteChecks
---@param place string
---@param ... any
---@return any ... the same
local function check(findings, place, ...)
  for _, item in ipairs { ... } do
    if state.is_tensor(item) and item.dtype:find "f" then
      table.insert(findings, item:detach():isfinite():min())
      table.insert(findings.places, place)
    end
  end
  return ...
end

---Checks what goes into and comes out of each layer, until the result is closed.
---@param net dnn.Module
---@param findings dnn.FiniteChecks
---@return table
local function watch_layers(net, findings)
  local own_forwards, layers, paths = {}, net:modules()
  for i, layer in ipairs(layers) do
    local forward, name = layer.forward, i == 1 and "the net" or ('layer "%s"'):format(paths[i])
    own_forwards[i] = rawget(layer, "forward")
    rawset(layer, "forward", function(self, ...)
      check(findings, i == 1 and "the data" or "the input of " .. name, ...)
      return check(
        findings,
        ("the output of %s, a %s"):format(name, layer.kind),
        forward(self, ...)
      )
    end)
  end
  local function restore()
    for i, layer in ipairs(layers) do
      rawset(layer, "forward", own_forwards[i])
    end
  end
  return scope.defer(restore)
end

---@param plan dnn.RunPlan
---@param raw any
---@return string?
local function first_fault(plan, raw)
  local findings = { places = {} }
  local _ <close> = watch_layers(plan.net, findings)
  local alone = options.merge(plan.compile, { sync_batch_norm = false })
  local passed = compile(function(given)
    local loss = plan.loss(plan.prepare(given))
    check(findings, "the loss", loss)
    plan.optimizer:backward(loss)
    local parameters, paths = plan.net:parameters()
    for i = #parameters, 1, -1 do
      check(findings, ('the gradient of "%s"'):format(paths[i]), parameters[i].grad)
    end
    plan.optimizer:zero_grad()
    return { table.unpack(findings) }
  end, alone)(raw)
  for i, place in ipairs(findings.places) do
    if passed[i]:item() == 0 then return place end
  end
end

---Leaves the net as it was.
---@param plan dnn.RunPlan
---@param raw any a batch that failed
---@return string? place such as 'the output of layer "fc", a Linear'; nil if none is found
local function origin(plan, raw)
  local weights = snapshot.weights(plan.net)
  local unsound = snapshot.unsound_parameter(plan.net, weights)
  if unsound then return ('the parameter "%s"'):format(unsound) end
  local ok, place = pcall(first_fault, plan, raw) -- the checks may not fit in memory
  snapshot.set_weights(plan.net, weights)
  return ok and place or nil
end

---@param loop dnn.Loop
---@param sign string
function divergence.raise(loop, sign)
  local text = "training has diverged: %s; lower the rate, or look for such numbers in the data"
  loop:emit("failure", text:format(sign))
  errors.raise(text .. "%s", sign, loop.writer and "; " .. loop.writer:whereabouts() or "")
end

---@param loop dnn.Loop
---@param last_loss? number the mean of the last steps, if the run ends here
---@return boolean went_ahead whether the last updates did
function divergence.check(loop, last_loss)
  local skips, step = 0, loop.step
  for _, optimizer in ipairs(loop.optimizers) do
    skips = math.max(skips, optimizer:status().skipped_in_a_row)
  end
  local ends_badly = last_loss ~= nil and last_loss - last_loss ~= 0
  if skips > MOST_SKIPS or ends_badly and skips >= math.min(MOST_LAST_SKIPS, step) then
    local place = loop.raw and loop.plan.loss and origin(loop.plan, loop.raw)
    local first = math.max(step - skips + 1, 1)
    local sign = ("every gradient since step %d has been NaN or infinite"):format(first)
    divergence.raise(loop, place and ("%s, beginning with %s"):format(sign, place) or sign)
  end
  return skips == 0
end

---A listener for a loop whose logs may be far apart. It waits for the device only at the first step
---at which there can have been too many skips.
---@param loop dnn.Loop
---@return dnn.Listener
function divergence.watch(loop)
  local due = loop.step + MOST_SKIPS + 1
  local function step()
    if loop.step < due then return end
    divergence.check(loop)
    due = loop.step + MOST_SKIPS + 1 - loop.optimizer:status().skipped_in_a_row
  end
  return { step = step }
end

return divergence
