-- The record of one function being traced. Besides values, it holds what the host has to do around
-- each run: the Lua state to check, the numbers to feed, the state to change.
--
-- Tracing computes nothing and changes no real tensor. All that a later run depends on must be in
-- the trace: a fact that shaped the graph as a guard, a number that changes as a feed, and an
-- effect on the host as an action `before` or `after` the run. Only one trace is `active`.
--
-- The functions below also work when nothing is traced, and then act eagerly. So code that uses
-- them needs no second path.
local Value = require "dnnlua.graph.value"
local core = require "dnnlua.core"
local scope = require "dnnlua.util.scope"

---@class dnn.Trace
---@field device dnn.Device
---@field precision dnn.Precision
---@field syncs_batch_norm? boolean
---@field is_tuned? boolean its kernels will be chosen by timing
---@field contents table<dnn.Cell, dnn.Value> of the real tensors that it has touched
---@field written dnn.Cell[]
---@field guards { expected: any, read: fun(): any }[]
---@field feeds { value: dnn.Value, format: string, provide: fun(): number }[]
---@field before fun()[]
---@field after fun()[]
---@field finishers fun()[] called when the function has returned, while still tracing
---@field variables? dnn.Variables what it has read and written in Lua, if it is to be replayed
---@field hides_nothing? boolean it takes no shortcut that hides a value from `dnn.grad`
---@field must_hide_nothing? boolean it must be traced again so, since such a value is wanted
---@field is_rule? boolean it only tries out an update rule, and will not run
---@field is_fp32? boolean it is within `dnn.in_fp32`
---@field number_arguments table<dnn.Value, true>
---@field stand_ins table<any, true|fun(): any> the tables and tensors that take the place of
---  its arguments; a tensor's function gives the real one during a run
---@field notes table<any, any> what other modules keep for the length of the trace

local trace = {}

---@type dnn.Trace?
trace.active = nil

---@alias dnn.Feed { format: string, provide: fun(): number }

---Feeds that share a buffer, so that one upload serves them all.
---@alias dnn.FeedGroup { device: dnn.Device, [integer]: dnn.Feed }

---Something that an eager op has done. It has one of these groups of fields.
---@class dnn.EagerEvent
---@field prepared? dnn.EagerProgram that ran on `buffers`
---@field buffers? dnn.Tensor[]
---@field feeds? dnn.FeedGroup whose numbers went to `buffer`
---@field verify? fun(buffer: dnn.Tensor) that checked the `buffer` which the last program made
---@field buffer? dnn.Tensor
---@field written? dnn.Tensor memory that it changed in place
---@field action? fun() that was given to `trace.after`

---While this is a list, it gains what eager ops do.
---@type dnn.EagerEvent[]?
trace.log = nil

---@param event dnn.EagerEvent
function trace.note(event)
  if trace.log and not trace.active then table.insert(trace.log, event) end
end

---@param device dnn.Device
---@param precision dnn.Precision
---@return dnn.Trace
function trace.new(device, precision)
  return {
    device = device,
    precision = precision,
    contents = {},
    written = {},
    guards = {},
    feeds = {},
    before = {},
    after = {},
    finishers = {},
    number_arguments = {},
    stand_ins = {},
    notes = {},
  }
end

---Calls `f` for real, even during a trace.
---@generic T
---@param f fun(...): T
---@param ... any
---@return T
function trace.outside(f, ...)
  local _ <close> = scope.set(trace, "active", nil)
  return f(...)
end

---Returns `read()`. The program is only reused while that gives the same.
---@generic T
---@param read fun(): T
---@return T
function trace.depend(read)
  local value = read()
  if trace.active then table.insert(trace.active.guards, { read = read, expected = value }) end
  return value
end

---Calls `action` after each run.
---@param action fun()
function trace.after(action)
  if trace.active then
    table.insert(trace.active.after, action)
  else
    trace.note { action = action }
    action()
  end
end

---Call this before reading or setting an object's fields. The program is only reused while they
---start as they did, and each run leaves them as the trace did.
---@param object table
---@param keys? any[] by default all that it has or may gain
---@param on_change? fun(key: any, value: any) told of each field that the trace has changed
function trace.watch(object, keys, on_change)
  local variables = trace.active and trace.active.variables
  if not variables then return end
  if keys then return variables:watch(object, keys, on_change) end
  variables:watch_all(object)
end

-- Every fed number has eight bytes. A random key uses them all.
trace.FEED_BYTES = 8
local FEED_FORMATS = { f32 = "fxxxx", f64 = "d", i32 = "i8" }
local GROUP_SIZE = 16
local GROUP_SHAPE = { GROUP_SIZE * trace.FEED_BYTES }

---@param feed dnn.Feed
---@return string
local function next_bytes(feed)
  if not trace.log then return feed.format:pack(feed.provide()) end
  -- A replay calls `provide` again, so what a user's schedule does must stay out of the log.
  local _ <close> = scope.set(trace, "log", nil)
  return next_bytes(feed)
end

---New memory that holds the next number of each feed.
---@param feeds dnn.FeedGroup
---@return dnn.Tensor
function trace.fed_buffer(feeds)
  local buffer, bytes = core.empty(feeds.device, "u8", GROUP_SHAPE), ""
  for i = 1, #feeds do
    bytes = bytes .. next_bytes(feeds[i])
  end
  core.write(buffer, bytes)
  return buffer
end

---Provides a feed's number now. It joins the group before it, if nothing has been logged since.
---@param device dnn.Device
---@param feed dnn.Feed
---@return dnn.Tensor buffer
---@return integer? offset in bytes
local function feed_eagerly(device, feed)
  local last = trace.log and trace.log[#trace.log] or {}
  if not last.feeds or last.feeds.device ~= device or #last.feeds == GROUP_SIZE then
    local feeds = { feed, device = device }
    local buffer = trace.fed_buffer(feeds)
    trace.note { feeds = feeds, buffer = buffer }
    return buffer, nil
  end
  local offset = #last.feeds * trace.FEED_BYTES
  local place = { buffer = last.buffer, dtype = "u8", offset = offset }
  place.shape, place.strides = { trace.FEED_BYTES }, { 1 }
  core.write(core.view(place), next_bytes(feed))
  table.insert(last.feeds, feed)
  return last.buffer, offset
end

---A scalar that the host provides anew for each run, without waiting for the device.
---@param device dnn.Device
---@param dtype "f32"|"f64"|"i32"
---@param provide fun(): number
---@return dnn.Value
function trace.feed(device, dtype, provide)
  local value = Value.new { kind = "buffer", shape = {}, dtype = dtype, device = device }
  local format = FEED_FORMATS[dtype]
  if trace.active then
    table.insert(trace.active.feeds, { value = value, format = format, provide = provide })
  else
    value.buffer, value.buffer_offset = feed_eagerly(device, { format = format, provide = provide })
  end
  return value
end

return trace
