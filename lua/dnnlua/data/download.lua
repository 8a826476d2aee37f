-- Fetches a gzipped file with curl. It appears only once its contents have been checked.
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.data.files"

-- A transfer that has stalled for a minute is given up.
local CURL = "curl --fail --silent --show-error --location --globoff --connect-timeout 30 "
  .. "--speed-limit 1 --speed-time 60 --output %s --url %s"

---Runs a command in which each "%s" stands for one of the words.
---@param command string
---@param ... string
---@return string? output nil if it failed
---@return string? complaint
local function run(command, ...)
  local words = {}
  for i, word in ipairs { ... } do
    words[i] = "'" .. word:gsub("'", [['\'']]) .. "'"
  end
  local pipe = assert(io.popen(("{ %s; } 2>&1"):format(command:format(table.unpack(words)))))
  local output = pipe:read("a"):gsub("%s+$", "")
  if pipe:close() then return output end
  return nil, output
end

---@param url string
---@param path string
---@param sha256 string of the unpacked contents, which stay the same when a mirror packs them anew
return function(url, path, sha256)
  local advice = ("fetch it by other means, and put it at %s"):format(path)
  files.replace(path, function(draft)
    local done, complaint = run(CURL, draft, url)
    if not done then errors.raise("cannot download %s: %s; %s", url, complaint, advice) end
    local sum, why = run("gzip -dc <%s | sha256sum", draft)
    if not sum then errors.raise("cannot check %s: %s; %s", url, why, advice) end
    if sum ~= sha256 .. "  -" then
      errors.raise("%s arrived with the wrong checksum; try again, or %s", url, advice)
    end
  end)
end
