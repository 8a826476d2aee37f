-- The commands of Caffe's own tool, as functions.
local Job = require "dnnlua.interop.caffe.job"
local Phase = require "dnnlua.interop.caffe.job.phase"
local definition = require "dnnlua.interop.caffe.read.definition"
local devices = require "dnnlua.device"
local digits = require "dnnlua.interop.caffe.read.digits"
local errors = require "dnnlua.util.errors"
local hdf5_output = require "dnnlua.interop.caffe.layers.hdf5_output"
local health = require "dnnlua.interop.caffe.job.health"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local options = require "dnnlua.util.options"
local ranks = require "dnnlua.device.ranks"
local read_plan = require "dnnlua.interop.caffe.read.solver"
local singa = require "dnnlua.interop.singa"
local syntax = require "dnnlua.util.protobuf.syntax"
local time_passes = require "dnnlua.interop.caffe.job.timing"
local weights = require "dnnlua.interop.caffe.weights"

local tool = {}

local EFFECTS = { "stop", "snapshot", "none" }

local NET = { stages = { "words" }, level = { "integer" }, dialect = { definition.DIALECTS } }
local TEST = options.merge(NET, { weights = { "words" }, iterations = { "count", 50 } })
local TIME =
  options.merge(NET, { phase = { { "TRAIN", "TEST" }, "TRAIN" }, iterations = TEST.iterations })
local TRAIN = options.merge(NET, {
  weights = { "words" },
  snapshot = { "string" },
  reinitialize = { "words" },
  data = { "string" },
  sigint_effect = { EFFECTS, "stop" },
  sighup_effect = { EFFECTS, "snapshot" },
})

---Settles the device, before anything is made on it. The user's choice beats the solver's.
---@param solver? dnn.proto.Message
local function use_device(solver)
  if devices.is_chosen() then return end
  local mode = solver and solver.solver_mode
  if mode == "CPU" then return devices.use "cpu" end
  local cards, why = devices.gpus()
  if #cards > 0 and ranks.count > 1 then
    devices.default()
  elseif #cards > 0 then
    devices.use("cuda:" .. (solver and solver.device_id[1] or 0))
  else
    local say = mode and log.warn or log.info
    say("%sUsing the CPU, because %s", mode and "solver_mode is GPU. " or "", why)
    devices.use "cpu"
  end
end

---@param path string
---@param settings table
---@return dnn.caffe.Plan
local function read_job(path, settings)
  local is_digits = digits.is_job(path)
  local root = syntax.read(is_digits and digits.file(path, "solver.prototxt") or path)
  if singa.recognises(root) then return singa.plan(root, settings.data) end
  if settings.data then
    errors.misuse("%s is for SINGA jobs; a Caffe net names its own data", errors.option "data")
  end
  return read_plan(root, {
    level = settings.level,
    stage = settings.stages,
    dialect = settings.dialect,
    is_digits = is_digits,
  })
end

---@param solver string
---@param given? dnn.caffe.TrainOptions
function tool.train(solver, given)
  local settings = options.read("dnn.caffe.train", given, TRAIN)
  if settings.weights and settings.snapshot then
    errors.misuse("%s does not go with %s", errors.option "weights", errors.option "snapshot")
  end
  local plan = read_job(options.check("dnn.caffe.train", "the solver", solver, "string"), settings)
  local takes_weights = not settings.snapshot and (settings.weights or plan.solver.weights[1])
  if settings.reinitialize and not takes_weights then
    errors.misuse("%s goes with %s", errors.option "reinitialize", errors.option "weights")
  end
  use_device(plan.solver)
  local ids = plan.solver.device_id
  if #ids > ranks.count and #ids > 1 then
    local note = "%s: device_id lists %d GPUs, but the job runs on %d; --gpu %s uses them all"
    local place = message.place(plan.solver, "device_id")
    log.warn(note, place, #ids, ranks.count, table.concat(ids, ","))
  end
  Job.new(plan, {
    weights = settings.weights,
    reinitialize = settings.reinitialize,
    snapshot = settings.snapshot,
    effects = { SIGINT = settings.sigint_effect, SIGHUP = settings.sighup_effect },
  }):run()
end

---@param path string a prototxt or a DIGITS job
---@param phase "TRAIN"|"TEST"
---@param settings table
---@return dnn.caffe.Definition
---@return dnn.caffe.Dialect
local function read_net(path, phase, settings)
  if digits.is_job(path) then path = digits.file(path, "train_val.prototxt", "deploy.prototxt") end
  local net = definition.read(path)
  local state = { phase = phase, level = settings.level, stage = settings.stages }
  return definition.select(net, { net.state, state }), settings.dialect or definition.dialect(net)
end

---@param phase dnn.caffe.Phase
---@param iterations integer
---@return table<string, number[]> means
local function score(phase, iterations)
  local means, mean_loss = {}, 0
  log.info("Running for %d iterations.", iterations)
  hdf5_output.start(phase.net.graph)
  for batch = 0, iterations - 1 do
    phase:clear()
    phase:forward()
    local readings, loss = phase:read()
    mean_loss = mean_loss + loss / iterations
    for i, reading in ipairs(readings) do
      log.info("Batch %d, %s = %s", batch, reading.name, log.number(reading.value))
      reading.value = reading.value / iterations + (means[i] and means[i].value or 0)
      means[i] = reading
    end
  end
  hdf5_output.write(phase.net.graph)
  phase:add_precisions(means, { ap_version = "11point", show_per_class_result = true })
  log.info("Loss: %s", log.number(mean_loss))
  local by_name = {}
  for _, mean in ipairs(means) do
    log.info("%s", Phase.describe(mean))
    by_name[mean.name] = by_name[mean.name] or {}
    table.insert(by_name[mean.name], mean.value)
  end
  return by_name
end

---@param model string
---@param given? dnn.caffe.TestOptions
---@return table<string, number[]> means
function tool.test(model, given)
  local settings = options.read("dnn.caffe.test", given, TEST)
  options.check("dnn.caffe.test", "the model", model, "string")
  if not (settings.weights or digits.is_job(model)) then
    errors.misuse("%s has no weights of its own; give %s", model, errors.option "weights")
  end
  local net, dialect = read_net(model, "TEST", settings)
  use_device()
  local phase = Phase.new(net, { dialect = dialect })
  health.summarize(phase, dialect)
  weights.load(phase.net, settings.weights or { digits.latest_weights(model) })
  health.warn_of_coverage(phase, settings.iterations)
  return score(phase, settings.iterations)
end

---@param model string
---@param given? dnn.caffe.TimeOptions
function tool.time(model, given)
  local settings = options.read("dnn.caffe.time", given, TIME)
  options.check("dnn.caffe.time", "the model", model, "string")
  local net, dialect = read_net(model, settings.phase, settings)
  use_device()
  time_passes(net, dialect, settings.iterations)
end

return tool
