local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"

local ENOENT = 2

describe("an error", function()
  local function caught(...) return select(2, pcall(...)) end

  it("is a string to the user, and a value to the library", function()
    local problem = caught(files.write, "/proc/none/file", "")
    assert.matches("^cannot write /proc/none/file: .* %(.*errors_spec.lua:%d+%)$", problem)
    local failure = errors.failure(problem)
    assert.same(
      { "write", "/proc/none/file", ENOENT },
      { failure.kind, failure.path, failure.errno }
    )
    assert.equal(problem, failure.text .. failure.place)
  end)

  it("keeps its facts through other errors, and when it is reworded", function()
    local first = caught(errors.fail, { kind = "first" }, "it ends in (a.lua:1)")
    caught(errors.raise, "another")
    local failure = errors.failure(caught(errors.reword, first, "%s!", errors.without_place(first)))
    assert.same({ "first", "it ends in (a.lua:1)!" }, { failure.kind, failure.text })
  end)

  it(
    "is foreign if the library did not raise it",
    function()
      assert.same(
        { kind = "foreign", text = "x", place = "" },
        errors.failure(caught(error, "x", 0))
      )
    end
  )
end)
