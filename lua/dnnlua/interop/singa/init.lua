-- Turns a SINGA job file into the plan of a Caffe job, whose update has the same form.
local caffe = require "dnnlua.interop.caffe.schema"
local data = require "dnnlua.data"
local errors = require "dnnlua.util.errors"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local order = require "dnnlua.interop.caffe.job.sources.order"
local rules = require "dnnlua.interop.singa.rules"
local schema = require "dnnlua.interop.singa.schema"
local syntax = require "dnnlua.util.protobuf.syntax"
local translate = require "dnnlua.interop.singa.layers"

local singa = {}

local need = message.need

---@type table<string, fun(rate: dnn.proto.Message, step: integer): number>
local RATES = {
  kFixed = function(rate) return rate.base_lr end,
  kStep = function(rate, step)
    return rate.base_lr * rate.step_conf.gamma ^ (step // need(rate.step_conf, "change_freq"))
  end,
  kLinear = function(rate, step)
    local part = step / need(rate.linear_conf, "change_freq")
    return (1 - part) * rate.base_lr + part * need(rate.linear_conf, "final_lr")
  end,
  kExponential = function(rate, step)
    return rate.base_lr / 2 ^ (step / need(rate.exponential_conf, "change_freq"))
  end,
  kInverse = function(rate, step)
    return rate.base_lr * (1 + rate.inverse_conf.gamma * step) ^ -rate.inverse_conf.pow
  end,
  kInverseT = function(rate, step)
    return rate.base_lr / (1 + step / need(rate.inverset_conf, "final_lr"))
  end,
}

function RATES.kFixedStep(rate, step)
  local conf, index = rate.fixedstep_conf, 1
  if #conf.step == 0 or #conf.step ~= #conf.step_lr then
    message.reject(conf, nil, "fixedstep_conf needs one step_lr for each step")
  end
  while step >= (conf.step[index + 1] or math.huge) do
    index = index + 1
  end
  return conf.step_lr[index]
end

---Opens --data at the first need, in the shape that the job declares.
---@param path string
---@return fun(conf: dnn.proto.Message): { train: dnn.Dataset, test: any, mean: any }
local function shared_sets(path)
  local sets
  return function(conf)
    if sets then return sets end
    local train, test = data.open(path)
    if #conf.shape == 3 and table.concat(conf.shape, "x") ~= log.shape(train.shape) then
      local problem = "the shape is %s, but %s has %s"
      message.reject(conf, "shape", problem, log.shape(conf.shape), path, log.shape(train.shape))
    end
    sets = { train = train, test = test, mean = conf.mean_file and train:mean_image() }
    return sets
  end
end

---Class folders are sorted, so training shuffles them. The mean image is the training set's.
---@param path string
---@return dnn.caffe.Opener
local function opener(path)
  local sets_for = shared_sets(path)
  return function(layer, phase, settings)
    local conf = layer.origin.store_conf
    local sets, size = sets_for(conf), conf.batchsize
    local set = sets[phase:lower()] or errors.raise("%s needs a train/ and a test/ folder", path)
    set:normalize { mean = conf.mean_file and sets.mean or conf.mean_value, std = conf.std_value }
    return {
      shapes = { { size, table.unpack(set.shape) }, { size } },
      records = #set,
      start = function(batches)
        local wanted =
          { size = size, shuffle = phase == "TRAIN", seed = settings.seed, wrap = true }
        return order.feed(set, wanted, phase, batches)
      end,
      prepare = function(raw)
        local x, labels = set:prepare(raw)
        return x, labels:to "f32" - 1
      end,
    }
  end
end

---@param job dnn.proto.Message
---@return dnn.proto.Message
local function solver_of(job)
  local updater = job.updater
  local method = need(updater, "type"):sub(2)
  local has_momentum = method == "SGD" or method == "Nesterov"
  return message.new(caffe.SOLVER, {
    max_iter = need(job, "train_steps"),
    display = job.disp_freq,
    snapshot = job.checkpoint_freq,
    test_iter = { job.test_steps },
    test_interval = job.test_freq,
    test_initialization = false,
    solver_mode = job.gpu[1] and "GPU",
    device_id = { job.gpu[1] },
    type = method,
    momentum = has_momentum and updater.momentum or 0,
    weight_decay = updater.weight_decay,
    delta = updater.delta,
    rms_decay = method == "RMSProp" and need(updater.rmsprop_conf, "rho") or nil,
  }, job)
end

---@param root dnn.proto.Node
---@return boolean
function singa.recognises(root)
  return (syntax.find(root, "neuralnet") or syntax.find(root, "train_steps")) ~= nil
end

---@param root dnn.proto.Node
---@param data_path? string what stands in for the job's record files
---@return dnn.caffe.Plan
function singa.plan(root, data_path)
  local job = message.read(root, schema)
  local net, rate = message.new(caffe.NET, { name = job.name }, job), job.updater.learning_rate
  if job.cluster.nworker_groups > 1 then
    local problem = "asynchronous worker groups are not supported; set nworker_groups to 1"
    message.reject(job.cluster, "nworker_groups", problem)
  elseif not data_path then
    local problem = "SINGA's record files cannot be read; give --data, a folder whose train/ and "
      .. "test/ have a folder of images for each class"
    message.reject(job, "neuralnet", problem)
  end
  local policy, has_test = RATES[need(rate, "type")], job.test_freq > 0 and job.test_steps > 0
  policy(rate, 0) -- finds what is missing, before any data is read
  return {
    solver = solver_of(job),
    train = { net = net, layers = translate(job, "kTrain"), phase = "TRAIN" },
    tests = { has_test and { net = net, layers = translate(job, "kTest"), phase = "TEST" } or nil },
    dialect = "bvlc",
    prefix = job.cluster.workspace .. "/checkpoint/" .. job.name:gsub("/", "_"),
    lr = function(step) return policy(rate, step) end,
    rules = rules,
    open = opener(data_path --[[@as string]]),
  }
end

return singa
