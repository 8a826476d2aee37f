local Sandbox = require "tests.runner.sandbox"
local gpu = require "tests.support.gpu"
local shell = require "tests.runner.shell"

describe("the prompt on a pipe", function()
  local box

  before_each(function() box = Sandbox.new() end)
  after_each(function() box:remove() end)

  local function converse(input, ...)
    local outcome = box:run { shell.dnnlua, "--cpu", "-i", input = input, ... }
    assert.equal(0, outcome.status, outcome.err)
    return outcome
  end

  local function answers(wanted, ...)
    assert.same({ status = 0, out = wanted, err = "" }, converse(...))
  end

  it(
    "prints values and nothing else, and keeps the last in _",
    function() answers("21\tnil\n42\ntext\n5\n", "x = 20\nx + 1, nil\n\n_ * 2\n'text'\n5;\n_") end
  )

  it(
    "reads on until an entry is complete",
    function()
      answers("1\n2\n3\na\nb\n", "for i = 1, 2 do\nprint(i)\nend\n1 + -- one\n2\n[[a\nb]]\n")
    end
  )

  it(
    "reads what a Windows editor saved",
    function() answers("3\n", "\239\187\191local s = [[a\r\nb]]\r\n#s\r\n") end
  )

  it("takes lua's =, and help and exit unless they are variables", function()
    answers("3\n7\n", "= 1 + 2\nquit = 7\nquit\nexit()\n'not reached'\n")
    assert.equal(converse("?").out, converse("help").out)
  end)

  describe("keeps locals", function()
    it("as one file would", function()
      local input = [[
        local n, limit <const> = 0, 5
        local function count() n = n + 1 return n end
        count() n = n + 10
        count(), n, limit
        local n = "new"
        count(), n, _G.n]]
      answers("12\t12\t5\n13\tnew\tnil\n", input)
    end)

    it(
      "but not those of inner blocks",
      function() answers("nil\tnil\n", "do local a = 1 end for b = 1, 2 do end\na, b") end
    )

    it(
      "of an entry that fails",
      function()
        assert.equal("1\tnil\n", converse("local a = 1 for i = 1, 2 do error() end\na, i").out)
      end
    )

    it("of the script and of -e, whatever it returns", function()
      box:write("a.lua", "#!/usr/bin/env dnnlua\nlocal a, b = ... -- return\nreturn a, b")
      answers("x\ty\t3\n", "a, b, c", "-e", "local c = 3", "a.lua", "x", "y")
    end)

    it("of a script that fails", function()
      box:write("a.lua", "local a = 1\nerror 'oops'")
      assert.same(
        { status = 0, out = "1\n", err = "dnnlua: a.lua:2: oops\n" },
        converse("a", "a.lua")
      )
    end)
  end)

  it("prints tables as they are typed, with a line for each tensor or layer", function()
    local input = [[
      { 1, "a\n", { b = true }, [5] = print }
      t = { x = dnn.zeros(2, 3), loss = dnn.tensor(0.25), layer = nn.Linear(20, 30), ["a b"] = {} }
      t.t = t
      t]]
    answers(
      [[
{ 1, "a\n", { b = true }, [5] = <function> }
{
  ["a b"] = {},
  layer = <Linear(20, 30)>,
  loss = <tensor f32 []: 0.25>,
  t = <cycle>,
  x = <tensor f32 [2, 3]>,
}
]],
      input
    )
  end)

  it("prints tensors and nets whole, and huge tables in part", function()
    local out = converse("dnn.ones(2), nn.Linear(2, 1)\ndnn.range(1, 5000):totable()\n_G").out
    assert.matches("^tensor f32 %[2%] on cpu\n%[1, 1%]\nLinear%(2, 1%) +3\n3 parameters\n", out)
    assert.matches(" 100.0, ... 4900 more,\n}\n", out)
    assert.is_true(#out < 10000)
  end)

  it("survives any error, and quotes the line", function()
    local input = [[
local function f(x)
  local y = x:reshape(7)
end
f(dnn.ones(2))
x = = 1
dnn.zeros(1 << 23, 1 << 23)
local function r() return 1 + r() end r()
error(setmetatable({}, { __tostring = function() return {} end }))
setmetatable({}, { __tostring = error })
dnn.ones(1):item()
if true then]]
    local outcome = converse(input)
    assert.equal("1.0\n", outcome.out)
    for _, text in ipairs {
      "dnnlua: reshape cannot turn [2] into [7] (stdin:2)\n  2 |   local y = x:reshape(7)\n",
      "dnnlua: stdin:5: unexpected symbol near '='\n  5 | x = = 1\n",
      "dnnlua: cpu is out of memory",
      "  6 | dnn.zeros(1 << 23, 1 << 23)\n",
      "stdin:7: stack overflow",
      "stdin:11: 'end' expected",
    } do
      assert.matches(text, outcome.err, 1, true)
    end
    assert.is_nil(outcome.err:find "%.lua")
  end)

  it("survives the loss of Lua's own globals", function()
    local input =
      'type, table, load, next = "test", 1, 2, 3\n{ type, table, load, next, dnn.ones(2):numel() }'
    answers('{ "test", 1, 2, 3, 2 }\n', input)
  end)

  it("goes on after Ctrl-C", function()
    local press = "io.popen('kill -INT $PPID'):close() for _ = 1, 1e9 do end print 'went on'\n"
    assert.equal("7\n", converse(press .. press .. "7\n").out)
  end)

  -- Fifty tensors of 16 MiB are made in a loop, and fifty more on lines of their own.
  local function assert_memory_is_bounded(flag)
    local input = "for _ = 1, 50 do local x = dnn.zeros(1 << 22) end\n"
      .. ("local x = dnn.zeros(1 << 22)\nx;\n"):rep(50)
      .. "dnn.device():memory().peak >> 20"
    local outcome = box:run { shell.dnnlua, flag, "-i", input = input }
    assert.equal("", outcome.err)
    assert.is_true(tonumber(outcome.out) <= 20 * 16, outcome.out)
  end

  it("drops tensors that nothing refers to", function() assert_memory_is_bounded "--cpu" end)

  it(
    "drops tensors that nothing refers to #gpu",
    gpu.test(function() assert_memory_is_bounded "--gpu=0" end)
  )

  it(
    "survives a GPU's running out of memory #gpu",
    gpu.test(function()
      local input = "dnn.zeros(1 << 20, 1 << 20)\ndnn.ones(3):sum():item()"
      local outcome = box:run { shell.dnnlua, "--gpu=0", "-i", input = input }
      assert.matches("out of memory", outcome.err)
      assert.equal("3.0\n", outcome.out)
    end)
  )

  describe("answers", function()
    local function help(topic, before) return converse((before or "") .. "\n?" .. topic).out end

    it("? with a guide", function() assert.matches("Ctrl%-D", help "") end)

    it("a function's name, whole or in part, with its options", function()
      local text = help "dnn.nn.Conv2d"
      assert.matches("^dnn.nn.Conv2d%(inputs: integer, .*\n  stride%?: ", text)
      assert.equal(text, help "Conv2d")
      assert.equal(text, help("C", "local C = nn.Conv2d"))
    end)

    it(
      "an object's method",
      function() assert.matches("^Tensor:sum%(dims%?.*keep_dims", help("x:sum", "x = dnn.ones(1)")) end
    )

    it("a function of the user's own", function()
      box:write("a.lua", "---Doubles.\n---@param n number any\nfunction twice(n) return 2 * n end")
      assert.equal("twice(n: number)\n  Doubles.\n  n -- any\n", help("twice", "dofile 'a.lua'"))
    end)

    it(
      "a slip with the nearest name",
      function() assert.matches('did you mean "dnn.nn.Linear"', help "linaer2") end
    )
  end)
end)
