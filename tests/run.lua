-- Runs the specs with busted, shared out among several processes, and sums up.
local core = require "dnnlua.core"
local lfs = require "lfs"

assert(lfs.chdir((arg[0]:match "^(.*/)" or "./") .. ".."))
package.path = lfs.currentdir() .. "/?.lua;" .. package.path

local journal = require "tests.runner.journal"
local shell = require "tests.runner.shell"
local summary = require "tests.runner.summary"

local USAGE = [[
Usage: dnnlua tests/run.lua [OPTIONS] [FILE...] [BUSTED'S OPTIONS]

  --jobs N            use N processes, each taking every Nth test (default: cores + 1, at most 16)
  --wrap COMMAND      run each process under a tool such as valgrind
  --may-skip REASONS  fail a skipped test unless its reason has one of these texts, joined by |
  --slowest N         list the N slowest tests
  FILE                a spec or a folder, relative to the project's root (default: tests)

Busted's --filter, --filter-out, --tags and --exclude-tags choose among the tests.
]]

local function wrong_usage(problem)
  io.stderr:write(problem, "\n\n", USAGE)
  os.exit(2, true)
end

local function read_options(words)
  -- One more than the cores, since some tests mostly wait.
  local options = { jobs = math.min(core.thread_count() + 1, 16), wrap = "", busted = {} }
  while words[1] do
    local word = table.remove(words, 1)
    if word == "--jobs" or word == "--slowest" then
      options[word:sub(3)] = tonumber((table.remove(words, 1) or ""):match "^[1-9]%d*$")
        or wrong_usage(word .. " needs a number from 1 up")
    elseif word == "--may-skip" then
      options.may_skip = table.remove(words, 1) or wrong_usage "--may-skip needs reasons"
    elseif word == "--wrap" then
      options.wrap = table.remove(words, 1) or wrong_usage "--wrap needs a command"
    elseif word == "--help" or word == "-h" then
      io.write(USAGE)
      os.exit(0, true)
    else
      table.insert(options.busted, word)
    end
  end
  return options
end

local function require_gpu()
  local cards, problem = core.list_gpus()
  if cards and #cards > 0 then return end
  error("the GPU tests need a GPU: " .. (problem or "the driver reports none"), 0)
end

-- The processes share the cores, but each keeps two threads, so that threading is still tested.
local function thread_settings(jobs)
  if jobs == 1 then return "" end
  local threads = os.getenv "OMP_NUM_THREADS" or math.max(2, core.thread_count() // jobs)
  return ("OMP_NUM_THREADS=%s OMP_WAIT_POLICY=passive"):format(shell.quote(threads))
end

-- Opened for writing, so that the process keeps our standard output.
local function start_worker(index, options)
  local path = os.tmpname()
  local worker = shell.quote(shell.dnnlua, "tests/runner/worker.lua", index, options.jobs, path)
  local command = ("%s exec %s %s %s"):format(
    thread_settings(options.jobs),
    options.wrap,
    worker,
    shell.quote(table.unpack(options.busted))
  )
  return { index = index, journal = path, pipe = assert(io.popen(command, "w")) }
end

local function wait_for(worker)
  worker.ok, worker.ending, worker.code = worker.pipe:close()
  worker.events = journal.read(worker.journal)
  os.remove(worker.journal)
end

local options = read_options { ... }
if os.getenv "DNNLUA_TEST_GPU" == "1" then require_gpu() end

local workers = {}
for index = 1, options.jobs do
  workers[index] = start_worker(index, options)
end
for _, worker in ipairs(workers) do
  wait_for(worker)
end
os.exit(summary.print(workers, options), true)
