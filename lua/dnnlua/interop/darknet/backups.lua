-- The writer of a job's .weights files: numbered, last, best, averaged and final ones.
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local ranks = require "dnnlua.device.ranks"
local snapshot = require "dnnlua.run.state"
local weights = require "dnnlua.interop.darknet.weights"

---@class dnn.darknet.BackupOptions
---@field loop dnn.Loop
---@field folder dnn.JobFolder
---@field stem string
---@field batch integer the images in an iteration
---@field numbered_every integer iterations
---@field last_every integer
---@field average? dnn.darknet.Average

---@class dnn.darknet.Backups: dnn.Writer, dnn.darknet.BackupOptions
---@field package net dnn.darknet.Net
---@field package best? number
---@field package inherits_best boolean a _best.weights that is there counts as this job's
local Backups = {}
Backups.__index = Backups

---@param given dnn.darknet.BackupOptions
---@return dnn.darknet.Backups
function Backups.new(given)
  local self = setmetatable(given, Backups) --[[@as dnn.darknet.Backups]]
  self.net = given.loop.net --[[@as dnn.darknet.Net]]
  self.inherits_best = given.loop.step > 0
  return self
end

---A step counts as one iteration for each rank.
---@param step integer
---@param every integer iterations
---@return boolean
function Backups.has_passed(step, every) return step * ranks.count % every < ranks.count end

---@param suffix string|integer
---@return string
---@package
function Backups:path(suffix) return ("%s_%s.weights"):format(self.stem, suffix) end

---@param suffix string|integer
---@return boolean is_written
function Backups:save(suffix)
  local _ <close> = self.loop:pause()
  local path, seen = self:path(suffix), self.loop.step * ranks.count * self.batch
  io.stderr:write("Saving weights to ", path, "\n")
  return self.folder:save {
    path = path,
    save = function(draft) weights.save(self.net, draft, seen) end,
  }
end

---@param is_due boolean
function Backups:tend(is_due)
  if not is_due then return end
  local step, every = self.loop.step, self.numbered_every
  if Backups.has_passed(step, every) then self:save(step * ranks.count // every * every) end
  if Backups.has_passed(step, self.last_every) then self:save_now() end
end

function Backups:save_now()
  if self.average and self.average.is_started then
    local _ <close> = self.average:lend()
    self:save "ema"
  end
  self:save "last"
end

---@return string
function Backups:whereabouts() return self.folder:whereabouts() end

---A .weights file holds no score, so a job that goes on scores its earlier best weights again.
---@param rate fun(): number scores the net as it is
---@return number? score
---@package
function Backups:rate_earlier_best(rate)
  if not files.kind(self:path "best") then return nil end
  local trained, seen = snapshot.weights(self.net), self.net.seen
  local score = errors.try(weights.load, self.net, self:path "best") and rate() or nil
  snapshot.set_weights(self.net, trained)
  self.net.seen = seen
  return score
end

---Saves the net as the best, unless earlier weights have scored higher.
---@param score number
---@param rate fun(): number scores the net as it is
function Backups:keep_if_best(score, rate)
  if self.inherits_best then
    self.best, self.inherits_best = self:rate_earlier_best(rate), false
  end
  if score >= (self.best or 0) and self:save "best" then self.best = score end
end

return Backups
