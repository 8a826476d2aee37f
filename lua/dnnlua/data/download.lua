-- Fetches a gzipped file with curl. It appears only once its contents have been checked.
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local shell = require "dnnlua.util.shell"

-- A transfer that has stalled for a minute is given up.
local CURL = "curl --fail --silent --show-error --location --globoff --connect-timeout 30 "
  .. "--speed-limit 1 --speed-time 60 --output %s --url %s"

---@param url string
---@param path string
---@param sha256 string of the unpacked contents, which stay the same when a mirror packs them anew
return function(url, path, sha256)
  local advice = ("fetch it by other means, and put it at %s"):format(path)
  files.replace(path, function(draft)
    local done, complaint = shell.run(shell.line(CURL, draft, url))
    if not done then errors.raise("cannot download %s: %s; %s", url, complaint, advice) end
    local sum, why = shell.run(shell.line("gzip -dc <%s | sha256sum", draft))
    if not sum then errors.raise("cannot check %s: %s; %s", url, why, advice) end
    if sum ~= sha256 .. "  -" then
      errors.raise("%s arrived with the wrong checksum; try again, or %s", url, advice)
    end
  end)
end
