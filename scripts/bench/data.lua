-- Measures data loading. data.sh makes the sets and runs each measurement.
local dnn = require "dnnlua"
local aug = dnn.data.augment

local USAGE = "usage: dnnlua data.lua feeding|loader|finetuning|memory PATH..."
local LEVELS = { mean = { 123.7, 116.3, 103.5 }, std = { 58.4, 57.1, 57.4 } }
local BATCH, WARM_UP_STEPS = 256, 10

---@param path string
---@param is_resident? boolean
---@param classes? string[]|integer
---@return dnn.Dataset
local function open(path, is_resident, classes)
  local set = dnn.data.open(path, { resident = is_resident == true, classes = classes })
  return set:augment({ aug.random_resized_crop { size = 224 }, aug.flip() }):normalize(LEVELS)
end

---Starts the clocks. The result gives the seconds since, and the CPU seconds of all threads.
---@return fun(): (number, number)
local function stopwatch()
  dnn.synchronize()
  local start, used = dnn.clock(), os.clock()
  return function()
    dnn.synchronize()
    return dnn.clock() - start, os.clock() - used
  end
end

---@param net dnn.Module
---@return dnn.Optimizer
local function sgd(net)
  return dnn.optim.SGD(net, { lr = 1e-3, momentum = 0.9, weight_decay = 1e-4 })
end

---@param model string
---@param set dnn.Dataset
---@param batch integer
---@param steps integer
---@return number images_per_second
---@return number cores
local function train(model, set, batch, steps)
  local net, read, seconds, used = dnn.models.load(model, { classes = #set.classes }), nil, 0, 0
  local function step(solver)
    if solver.step == WARM_UP_STEPS then read = stopwatch() end
    if solver.step == WARM_UP_STEPS + steps then
      seconds, used = assert(read)()
    end
  end
  dnn
    .Solver({
      net = net,
      train = set,
      optimizer = sgd(net),
      batch_size = batch,
      steps = WARM_UP_STEPS + steps,
      callbacks = { step = step },
      quiet = true,
    })
    :run()
  return steps * batch / seconds, used / seconds
end

---The same step on one random batch that is already on the device.
---@param model string
---@param steps integer
---@return number images_per_second
local function train_synthetic(model, steps)
  local net = dnn.models.load(model, { classes = 1000 })
  local x, labels = dnn.randn(BATCH, 3, 224, 224), dnn.range(1, BATCH, 1, { dtype = "i32" })
  local optimizer = sgd(net)
  local step = dnn.compile(function()
    optimizer:backward(dnn.nn.cross_entropy(net(x), labels))
    optimizer:step()
  end)
  local function time(count)
    local read = stopwatch()
    for _ = 1, count do
      step()
    end
    return (read())
  end
  time(WARM_UP_STEPS)
  return steps * BATCH / time(steps)
end

---@param set dnn.Dataset
---@return fun(passes: integer) run prepares every batch on the device, and uses none
local function drainer(set)
  local total, epoch = dnn.zeros {}, 0
  local consume = dnn.compile(function(raw) total:add_(set:prepare(raw):sum()) end)
  return function(passes)
    for _ = 1, passes do
      epoch = epoch + 1
      for raw in set:feed { size = BATCH, shuffle = true, epoch = epoch } do
        consume(raw)
      end
    end
  end
end

---@return number mib that the process holds, without the files that it has mapped
local function own_memory()
  local status <close> = assert(io.open "/proc/self/status")
  return tonumber(status:read("a"):match "RssAnon:%s*(%d+)") / 1024
end

local measure = {}

---@param paths string[] LMDBs
function measure.feeding(paths)
  local steps = 80
  local synthetic = train_synthetic("resnet50", steps)
  print(("ResNet-50, synthetic: %.0f images a second"):format(synthetic))
  for _, path in ipairs(paths) do
    local speed, cores = train("resnet50", open(path, false, 1000), BATCH, steps)
    print(
      ("ResNet-50, %s: %.0f images a second, %.1f%%, %.2f cores"):format(
        path,
        speed,
        100 * speed / synthetic,
        cores
      )
    )
  end
end

---@param paths string[] class folders
function measure.loader(paths)
  for _, path in ipairs(paths) do
    local set, passes = open(path), 8
    local run = drainer(set)
    run(1)
    local read = stopwatch()
    run(passes)
    local seconds, used = read()
    print(
      ("dnnlua, %s: %.0f images a CPU-second, %.0f a second"):format(
        path,
        passes * #set / used,
        passes * #set / seconds
      )
    )
  end
end

---@param paths string[] raw LMDBs
function measure.finetuning(paths)
  for _, is_resident in ipairs { false, true } do
    local set = open(paths[1], is_resident)
    for _, batch in ipairs { 32, 128 } do
      local speed, cores = train("seresnext50_32x4d", set, batch, 7680 // batch)
      local line = "SE-ResNeXt-50, batch %d, %s: %.0f images a second, %.2f cores"
      print(line:format(batch, is_resident and "resident" or "streamed", speed, cores))
    end
  end
  local next_raw = open(paths[1]):feed { size = BATCH, shuffle = true }
  next_raw()
  os.execute "sleep 0.5"
  local read = stopwatch()
  os.execute "sleep 1"
  local seconds, used = read()
  print(("a loader with a full queue: %.4f cores"):format(used / seconds))
  next_raw()
end

---@param paths string[] one LMDB, since a process never starts afresh
function measure.memory(paths)
  local set = open(paths[1])
  local run, sizes = drainer(set), {}
  for i, passes in ipairs { 1, 4, 5 } do
    run(passes)
    sizes[i] = own_memory()
  end
  print(
    ("%d records: %.1f, %.1f and %.1f MiB after 1, 5 and 10 epochs"):format(
      #set,
      table.unpack(sizes)
    )
  )
end

assert(measure[arg[1]], USAGE) { table.unpack(arg, 2) }
