local Sandbox = require "tests.runner.sandbox"
local Terminal = require "tests.support.terminal"
local shell = require "tests.runner.shell"

local UP, LEFT, DELETE, HOME = "\27[A", "\27[D", "\27[3~", "\1"
local CTRL_C, CTRL_D, CTRL_R = "\3", "\4", "\18"

describe("the prompt on a terminal", function()
  if not Terminal.is_available then return pending "needs util-linux's script" end
  local box, terminal

  local function open(...)
    terminal = Terminal.open(box, { shell.dnnlua, "--cpu", ... })
    if not ... then terminal:await "\n> " end
  end

  local function answers(wanted, keys) assert.equal(wanted, terminal:enter(keys)) end

  before_each(function() box = Sandbox.new() end)
  after_each(function()
    terminal:close()
    box:remove()
  end)

  it("edits a line, in UTF-8 too, and leaves on Ctrl-D", function()
    open()
    answers("46", "2 * 13" .. LEFT .. LEFT .. DELETE .. "2")
    answers("3", '"éaü\127"' .. HOME .. "#")
    terminal:type(CTRL_D)
    assert.equal(0, terminal:close())
  end)

  it("recalls entries, whole, in later sessions too", function()
    open()
    answers("", "for i = 6, 7 do")
    answers("42\n49", "\tprint(i * 7) end")
    answers("2", "1 + 1")
    answers("2", UP)
    terminal:type(CTRL_D)
    terminal:close()
    open()
    answers("  print(i * 7) end\n42\n49", UP .. UP) -- the entry's second line is seen too
    terminal:type(CTRL_R .. "1 +\r")
    terminal:await "\n2\n"
  end)

  it("completes globals, locals, fields and methods", function()
    open()
    answers("", "local weights = { first = dnn.ze\t(2, 3) }")
    answers("6", "wei\t.f\t:nume\t()")
    answers("f32", "tostr\t(weights.first.dty\t)")
    terminal:type "nn.Conv\t"
    terminal:await "\nConv2d +ConvTranspose2d\n.*> nn.Conv"
    answers("Conv2d", "2\t(1, 1, 1).kind")
  end)

  it("completes the paths of files and of layers", function()
    box:write("my notes/first.txt", "found")
    open()
    answers("found", 'io.open("my\t\t"):read "a"')
    answers("", 'net = nn.Sequential():add({ nn.Linear(2, 5) }, "stem")')
    answers("5", 'net:get("st\t.\t.b\t"):numel()')
  end)

  it("drops what is typed on Ctrl-C", function()
    open()
    answers("", "if true then")
    terminal:type("error 'typed'" .. CTRL_C)
    terminal:await "%^C\n> "
    answers("7", "7")
  end)

  it("stops a loop of steps between two of them, however often Ctrl-C is pressed", function()
    box:write(
      "setup.lua",
      [[local w = dnn.parameter(dnn.zeros(100000))
      local optimizer = dnn.optim.SGD({ w }, { lr = 1 })
      local step = dnn.compile(function()
        optimizer:backward(-w:sum())
        optimizer:step()
      end)]]
    )
    open("-i", "setup.lua")
    terminal:await "\n> "
    for _ = 1, 8 do
      terminal:type "step() print(6 * 7) while true do step() end\r"
      terminal:await "\n42\n"
      terminal:type(CTRL_C)
      terminal:await "interrupted!.-\n> "
      answers("true", "w:min():item() == optimizer.iteration")
    end
    terminal:type "print(6 * 7) while true do end\r"
    terminal:await "\n42\n"
    terminal:type(CTRL_C:rep(3) .. "1 + 1\r")
    terminal:await "\n2\n"
  end)

  it("stops a script's training, and leaves its net and solver to go on with", function()
    box:write(
      "train.lua",
      [[local net = dnn.nn.Linear(2, 2)
      local solver = dnn.Solver {
        net = net, optimizer = dnn.optim.SGD(net, { lr = 0.1 }), batch_size = 2, steps = 1e9,
        train = dnn.data.tensors(dnn.tensor { { 1, 0 }, { 0, 1 } }, { 1, 2 }, { classes = 2 }),
        quiet = true,
        callbacks = {
          step = function(solver)
            if solver.step == 100 then print "training" end
            if last then solver:stop() end
          end,
        },
      }
      solver:run()]]
    )
    open("-i", "train.lua")
    terminal:await "training\n"
    terminal:type(CTRL_C)
    terminal:await "interrupted.-\n> "
    answers("{ 1, 2 }", "net(dnn.tensor { { 1, 0 }, { 0, 1 } }):argmax(2):totable()")
    answers("", "last = solver.step")
    answers("1", "solver:run().steps - last")
  end)

  it("says how long a slow entry took", function()
    open()
    terminal:type 'os.execute "sleep 0.2";\r'
    assert.is_true(tonumber(terminal:await("%[[%d.]+ s%]"):match "%[([%d.]+) s") >= 0.2)
  end)

  it("draws in colour", function()
    open()
    assert.matches("\27%[34m.*\27%[33m", terminal:enter "dnn.plot { a = { 1, 2 }, b = { 2, 1 } }")
    local red_over_blue =
      terminal:enter "dnn.show(dnn.tensor { { { 1 }, { 0 } }, { { 0 }, { 0 } }, { { 0 }, { 1 } } })"
    assert.matches("^\27%[38;5;196;48;5;196m▀.*\27%[38;5;21;48;5;21m▀\27%[0m$", red_over_blue)
  end)
end)
