-- Feeds mutated files to the readers. A reader must accept a file, or refuse it in words of its own
-- that name it. After a crash, the culprit is still in the reader's folder.
local lfs = require "lfs"

package.path = lfs.currentdir() .. "/?.lua;" .. package.path

local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local mutate = require "tests.fuzz.mutate"
local readers = require "tests.fuzz.readers"
local scope = require "dnnlua.util.scope"
local verdict = require "tests.fuzz.verdict"

local parser = require "argparse"("mutation.lua", "Fuzzes the readers, from the project's root.")
parser:argument("folder", "for inputs and findings")
parser:argument("readers", "which, by default all"):args "*"
parser:option("--seed", "", "1"):convert(tonumber)
parser:option("--runs", "inputs for each reader", "1e9"):convert(tonumber)
parser:option("--seconds", "of CPU time for each reader", "1e9"):convert(tonumber)
parser:flag("--seeds-only", "write each reader's seeds to its folder seeds, for libFuzzer")
local request = parser:parse()

local SILENCE = assert(io.open("/dev/null", "w")) -- for warnings

local function quietly(action, ...)
  local _ <close> = scope.set(io, "stderr", SILENCE)
  return action(...)
end

local function write(path, bytes)
  os.remove(path) -- an LMDB may still be mapped
  local file <close> = assert(io.open(path, "wb"))
  assert(file:write(bytes))
end

local function attempt(reader, contents)
  write(reader.file, reader.encode and reader.encode(contents) or contents)
  local ok, message = pcall(quietly, reader.read, reader.file)
  local holds_addresses = reader.has_threads or reader.file:find "%.mdb$"
  if holds_addresses or tostring(message):find "memory" then collectgarbage() end
  return ok, message
end

-- Text that is cut off may still be sound. Bytes never are.
local function check_refusals(reader, seed)
  for _, contents in ipairs { "", seed:sub(1, #seed // 2 - 1), "<!DOCTYPE html>\n" } do
    local ok, message = attempt(reader, contents)
    local fault = ok and "it is accepted" or verdict(message, reader.blames or reader.file)
    assert(not fault, ("%s, with %d bytes: %s"):format(reader.name, #contents, fault))
  end
end

-- Returns how many kinds of fault it found. Messages that differ only in numbers are one kind.
local function fuzz(reader, seeds)
  for _, seed in ipairs(seeds) do
    assert(attempt(reader, seed))
    if not reader.is_text then check_refusals(reader, seed) end
  end
  local seen, faults, runs, refused, deadline = {}, 0, 0, 0, os.clock() + request.seconds
  while runs < request.runs / (reader.is_slow and 5 or 1) and os.clock() < deadline do
    math.randomseed(request.seed, runs)
    local ok, message = attempt(reader, mutate(seeds[runs % #seeds + 1], reader.is_text))
    local is_too_large = reader.is_net and not ok and tostring(message):find "^cpu is out of memory"
    local fault = not ok and not is_too_large and verdict(message, reader.blames or reader.file)
    runs, refused = runs + 1, refused + (ok and 0 or 1)
    if fault and not seen[fault:gsub("%d+", "")] then
      seen[fault:gsub("%d+", "")], faults = true, faults + 1
      local kept = runs .. "-" .. reader.file:match "[^/]*$"
      assert(os.rename(reader.file, kept))
      print(("FAULT %s/%s: %s"):format(lfs.currentdir(), kept, fault))
    end
  end
  print(("%s: %d inputs, %d refused, %d faults"):format(reader.name, runs, refused, faults))
  return faults
end

local function write_seeds(seeds)
  files.make_folder "seeds"
  for i, seed in ipairs(seeds) do
    write("seeds/" .. i, seed)
  end
  return 0
end

local function chosen_readers()
  local by_name, chosen = {}, {}
  for _, reader in ipairs(readers) do
    by_name[reader.name] = reader
  end
  for i, name in ipairs(request.readers) do
    chosen[i] = by_name[name] or parser:error("there is no reader " .. name)
  end
  return chosen[1] and chosen or readers
end

dnn.use "cpu"
io.stdout:setvbuf "line"
local home, faults = lfs.currentdir(), 0
for _, reader in ipairs(chosen_readers()) do
  local folder = request.folder .. "/" .. reader.name
  files.make_folder(folder)
  assert(lfs.chdir(folder))
  local seeds = quietly(reader.seeds)
  faults = faults + (request.seeds_only and write_seeds(seeds) or fuzz(reader, seeds))
  assert(lfs.chdir(home))
end
os.exit(faults == 0, true)
