local plan = require "dnnlua.compile.plan"

-- The lowest offset at which a block meets none of the earlier ones, by trying every byte.
local function first_fit(blocks, index)
  local block, offset = blocks[index], 0
  local function meets(other)
    local is_alive = other.first <= block.last and block.first <= other.last
    return is_alive and other.offset < offset + block.bytes and offset < other.offset + other.bytes
  end
  local i = 1
  while i < index do
    if meets(blocks[i]) then
      offset, i = offset + 1, 0
    end
    i = i + 1
  end
  return offset
end

describe("the arena's plan", function()
  it("gives each block the lowest bytes that are free during its life", function()
    math.randomseed(7)
    for _ = 1, 100 do
      local blocks, latest, finish = {}, math.random(0, 40), 0
      for id = 1, math.random(60) do
        local first = math.random(0, latest)
        local last = math.min(first + math.random(0, math.random(0, latest)), latest)
        blocks[id] = { home = { id = id }, bytes = math.random(6), first = first, last = last }
      end
      local size = plan.pack(blocks)
      for index, block in ipairs(blocks) do
        assert.equal(first_fit(blocks, index), block.offset)
        finish = math.max(finish, block.offset + block.bytes)
      end
      assert.equal(finish, size)
    end
  end)
end)
