local bounded = require "dnnlua.util.bounded"

describe("a bounded table", function()
  it("forgets its keys when one too many comes, and counts a key once", function()
    local known = bounded(2)
    known.a, known.b = 1, false
    known.b = 2
    assert.same({ a = 1, b = 2 }, known)
    known.c = 3
    known.d = 4
    assert.same({ c = 3, d = 4 }, known)
  end)
end)
