-- The memory of a Darknet job's largest size, in each precision. With --plan no card is needed:
-- the step is compiled for an H100, and the figures are those of its plan.
local Data = require "dnnlua.formats.darknet.data"
local Job = require "dnnlua.formats.darknet.job"
local arguments = require "dnnlua.cli.arguments"
local core = require "dnnlua.core"
local dnn = require "dnnlua"

local MIB, ITERATIONS = 1 << 20, 10 -- a run starts with so many at its largest size

local parser = arguments.parser("scripts/bench/darknet_memory.lua", "Prints a job's memory in MiB.")
parser:argument "data"
parser:argument "cfg"
parser:flag("--plan", "compile without a card")
local flags = parser:parse()

local device = dnn.use(flags.plan and assert(core.open_device "dry:90") or dnn.device())
local net = dnn.models.load(flags.cfg)
local job =
  Job.new(net, Data.read(flags.data), { show = function() end, save_every = math.maxinteger })
local solver, largest = job:solver(), { needed = 0 }
solver.settings.callbacks.step = function()
  local plan = solver.trainer.heavy.memory
  largest = plan.needed > largest.needed and plan or largest
  if solver.step == ITERATIONS then solver:stop() end
end
solver:run()

local line =
  "%s: %.0f MiB planned (tensors %.0f, arena %.0f, workspace %.0f), %.0f MiB held at the peak"
print(
  line:format(
    solver.precision,
    largest.needed / MIB,
    largest.tensors / MIB,
    largest.arena / MIB,
    largest.workspace / MIB,
    device:memory().peak / MIB
  )
)
