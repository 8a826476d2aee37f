-- Runs dnnlua with little memory and CPU time, so that a huge allocation or a hang fails a test.
local shell = require "tests.runner.shell"

-- A sanitizer reserves terabytes of addresses, and is slow.
local is_sanitized = (os.getenv "ASAN_OPTIONS" or os.getenv "TSAN_OPTIONS") ~= nil

return function(box, seconds, ...)
  local limits = is_sanitized and ("ulimit -t %d"):format(10 * seconds)
    or ("ulimit -t %d && ulimit -v 1000000"):format(seconds)
  local script = limits .. ' && exec "$0" --cpu "$@"'
  local sanitizer = ("ASAN_OPTIONS=%s:max_allocation_size_mb=500"):format(
    os.getenv "ASAN_OPTIONS" or ""
  )
  local terminal = "TERM=dumb" -- for any other, libtinfo leaks a few bytes with each line editor
  return box:run { "OMP_NUM_THREADS=1", terminal, sanitizer, "sh", "-c", script, shell.dnnlua, ... }
end
