-- Sums up tensors in a few numbers, and compares such summaries. Integers get checksums. Floats get
-- sketches, which are compared with a tolerance, because another device rounds the same random
-- numbers differently.
local core = require "dnnlua.core"
local devices = require "dnnlua.device"
local random = require "dnnlua.ops.random"
local scope = require "dnnlua.util.scope"
local source_digest = require("dnnlua.run.digest.source").digest
local state = require "dnnlua.tensor.state"

local summaries = {}

---@alias dnn.Sketch [number, number] a projection on a fixed random direction, and the norm
---@alias dnn.Summary string|dnn.Sketch|dnn.Summary[]

local TOLERANCE = 2e-6

---@param crc integer
---@return string
function summaries.checksum(crc) return ("#%08x"):format(crc) end

---@param tensor dnn.Tensor
---@return dnn.Summary
function summaries.of(tensor)
  local cpu, is_whole = devices.get "cpu", tensor.dtype == "u8" or tensor.dtype == "i32"
  local numbers = tensor.device == cpu and tensor or state.transfer(tensor, cpu)
  if not is_whole and tensor.dtype ~= "f32" then numbers = numbers:detach():to "f32" end
  local projection, norm = core.sketch(state.dense(numbers))
  if is_whole then return summaries.checksum(core.crc32(("<dd"):pack(projection, norm))) end
  return { projection, norm }
end

---@param a any
---@param b any
---@return boolean
function summaries.are_alike(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then return a == b end
  if #a ~= #b then return false end
  for i = 1, #a do
    if type(a[i]) == "number" and type(b[i]) == "number" and type(a[#a]) == "number" then
      if math.abs(a[i] - b[i]) > TOLERANCE * a[#a] then return false end
    elseif not summaries.are_alike(a[i], b[i]) then
      return false
    end
  end
  return true
end

---One summary for several of the same kind, in their order.
---@param list dnn.Summary[]
---@return dnn.Summary
function summaries.join(list)
  if type(list[1]) == "string" then
    return summaries.checksum(core.crc32(table.concat(list, " ")))
  end
  local projection, squares = 0, 0
  for i, sketch in ipairs(list) do
    projection, squares = projection + math.sin(i) * sketch[1], squares + sketch[2] ^ 2
  end
  return { projection, math.sqrt(squares) }
end

---Sums up functions of the user's by their code, their variables and their tensors.
---@param root function|function[]
---@return dnn.Summary
function summaries.of_code(root)
  local crc, tensors = source_digest(root)
  local all = { summaries.checksum(crc) } ---@type dnn.Summary[]
  for i, tensor in ipairs(tensors) do
    all[i + 1] = summaries.of(tensor)
  end
  return all
end

---Lua code may draw random numbers of its own. What it gives twice alike can be compared.
---@param make fun(): table<string, dnn.Summary>
---@return table<string, dnn.Summary>
function summaries.repeatable(make)
  local function attempt()
    local _ <close> = scope.set(random, "next_key", random.stream(0))
    return make()
  end
  local first, second = attempt(), attempt()
  for name, summary in pairs(first) do
    if not summaries.are_alike(summary, second[name]) then first[name] = nil end
  end
  return first
end

return summaries
