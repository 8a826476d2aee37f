-- Times a model's whole training step.
local arguments = require "dnnlua.cli.arguments"
local dnn = require "dnnlua"
local lfs = require "lfs"
local output = require "dnnlua.cli.output"

local WARM_UP_STEPS = 2
local BOXES = 16 -- in each of a detector's images
local GROUPS, GROUP_STEPS = 7, 10
local GROUP_SECONDS = { least = 0.02, most = 2 } -- long enough to time, short enough to wait for

local OPTIONS = {
  {
    "model",
    "string",
    required = true,
    help = "a name, a run's folder, a model file, a prototxt, a cfg or a DIGITS job",
  },
  { "weights", "string", help = "with --batch: the model's; like Caffe, it reads none without" },
  { "batch", "count", excludes = "log_dir", help = "the images in a step" },
  { "classes", "count", help = "the model's outputs (default: its own)" },
  {
    "forward_only",
    "boolean",
    flag = "--forward-only --forward_only",
    help = "time inference, in eval mode",
  },
  { "recompute", "boolean", help = "save memory by computing activations twice" },
  { "deterministic", "boolean", help = "use only kernels that give the same bits in every run" },
  {
    "memory_limit",
    "positive",
    flag = "--memory-limit --memory_limit",
    help = "the most memory to use, in GiB",
  },
  { "trace", "string", help = "write the kernels' times to this file, for Perfetto" },
  { "plan", "boolean", excludes = "json", help = "print each kernel, with its bytes and its time" },
  {
    "candidates",
    "count",
    excludes = "json",
    help = "time every kernel that this step of the plan could have",
  },
  { "json", "boolean", help = "print one line of JSON" },
  { "iterations", "count", help = "the steps to time (default: enough; without --batch, 50)" },
  { "phase", { "TRAIN", "TEST" }, help = "without --batch: the net's (default: TRAIN)" },
  arguments.PROTOTXT,
}

---@param name string
---@param usage dnn.cli.Usage
local function check_name(name, usage)
  if name:find "[./]" or lfs.attributes(name) then return end
  local nearest = arguments.nearest(name, dnn.models.list())
  if nearest == name then return end
  usage:error(('--model must be a file or a name; the nearest in the zoo is "%s"'):format(nearest))
end

---@param request table
---@param usage dnn.cli.Usage
local function check_flags(request, usage)
  check_name(request.model, usage)
  local is_caffe = arguments.names_caffe_net(request)
  local needs_batch = request.json
    or request.classes
    or request.trace
    or request.plan
    or request.candidates
    or request.forward_only
    or request.recompute
    or request.deterministic
    or request.memory_limit
    or not is_caffe
  if needs_batch and not request.batch then usage:error "missing option '--batch'" end
  if request.batch and request.phase == "TEST" and not request.forward_only then
    usage:error "with --batch, --phase TEST needs --forward-only"
  end
  if request.forward_only then usage:refuse("recompute", "is for backward") end
  if not is_caffe then usage:refuse("stages level dialect", "is only for a prototxt") end
end

---@param request table
local function time_as_caffe(request)
  dnn.caffe.time(request.model, {
    phase = request.phase,
    iterations = request.iterations,
    stages = request.stages,
    level = request.level,
    dialect = request.dialect,
  })
end

---@param request table
---@return dnn.Model
local function load_classifier(request)
  if not arguments.names_caffe_net(request) then
    local net = dnn.models.load(request.model, request.weights, { classes = request.classes })
    return net:train() --[[@as dnn.Model]]
  end
  local settings = { dialect = request.dialect, stages = request.stages, level = request.level }
  local net = dnn.models.load(request.model, request.weights, settings)
  return net:replace_head(request.classes or net.class_count or 1) --[[@as dnn.Model]]
end

---@param net dnn.Model
---@param request table
---@return dnn.Compiled
local function compile_step(net, request)
  local x = dnn.randn(request.batch, table.unpack(net.input_shape))
  local settings = {
    deterministic = request.deterministic,
    recompute = request.recompute,
    memory_limit = request.memory_limit and request.memory_limit * 2 ^ 30,
  }
  if request.forward_only then
    net:eval():freeze()
    return dnn.compile(function() return net(x) end, settings)
  end
  local classes = {}
  for i = 1, request.batch do
    classes[i] = i % (net.class_count or 1) + 1
  end
  local labels = dnn.tensor(classes, { dtype = "i32" })
  local loss = dnn.nn.cross_entropy
  if dnn.task.of(net).name == "detect" then
    local boxes = dnn.rand(request.batch, BOXES, 4) * 0.9 + 0.05
    labels = dnn.cat({ labels:reshape(-1, 1, 1):expand(request.batch, BOXES, 1), boxes }, 3)
    loss = dnn.detection.loss(net)
  end
  local optimizer = dnn.optim.SGD(net, { lr = 1e-3, momentum = 0.9, weight_decay = 1e-4 })
  return dnn.compile(function()
    local outputs = { net(x) }
    optimizer:backward(loss(loss == dnn.nn.cross_entropy and outputs[1] or outputs, labels))
    optimizer:step()
  end, settings)
end

---@param step dnn.Compiled
---@param repeats integer
---@return number seconds for each
local function time(step, repeats)
  dnn.synchronize()
  local start = dnn.clock()
  for _ = 1, repeats do
    step()
  end
  dnn.synchronize()
  return (dnn.clock() - start) / repeats
end

---@param step dnn.Compiled
---@param repeats integer
---@return number seconds
local function mean_time(step, repeats)
  time(step, WARM_UP_STEPS)
  return time(step, repeats)
end

---@param step dnn.Compiled
---@return number seconds
local function median_time(step)
  local estimate = time(step, WARM_UP_STEPS)
  local repeats = math.max(GROUP_STEPS, math.ceil(GROUP_SECONDS.least / estimate))
  local is_slow = repeats * estimate > GROUP_SECONDS.most
  local times = {}
  for i = 1, GROUPS do
    times[i] = time(step, is_slow and 1 or repeats)
  end
  table.sort(times)
  return times[(GROUPS + 1) // 2]
end

---@param number number
---@param decimals integer
---@return number?
local function round(number, decimals) return tonumber(("%." .. decimals .. "f"):format(number)) end

---@param request table
---@param usage dnn.cli.Usage
local function run(request, usage)
  check_flags(request, usage)
  if not request.batch then return time_as_caffe(request) end
  local net = load_classifier(request)
  local step = compile_step(net, request)
  time(step, 1)
  local first_step = dnn.clock()
  local seconds = request.iterations and mean_time(step, request.iterations) or median_time(step)

  local device = dnn.device()
  local figures = {
    { "model", request.model },
    { "batch", request.batch },
    { "device", device:description() },
    { "precision", step.precision },
    { "ms", round(seconds * 1e3, 3) },
    { "img_s", round(request.batch / seconds, 1) },
    { "peak_gib", round(device:memory().peak / 2 ^ 30, 3) },
    { "first_step_s", round(first_step, 2) },
  }

  local names, values = {}, {}
  for i, figure in ipairs(figures) do
    names[i], values[figure[1]] = figure[1], figure[2]
  end
  local profile = (request.trace or not request.json) and step:profile() or {}
  if request.trace then output.write(request.trace, output.trace_events(net, profile)) end
  if request.json then
    print(output.json(values))
  else
    if request.plan or request.candidates then
      print(step:plan(request.candidates) .. "\n")
    else
      print(output.layer_times(net, profile) .. "\n")
    end
    for _, name in ipairs(names) do
      print(("%-13s %s"):format(name, values[name]))
    end
  end
end

return arguments.main({
  name = "time",
  description = "With --batch, times forward, backward and update on random data. "
    .. "Without it, times a Caffe net as `caffe time` does.",
  style = "caffe",
  options = OPTIONS,
  run = run,
}, ...)
