-- The man page and completion follow the commands. `make test-install` tries them in the shells.
local commands = require "dnnlua.cli.commands"
local shell = require "tests.runner.shell"

describe("every command and the program's own options are in", function()
  for _, kind in ipairs { "man", "bash", "zsh", "fish" } do
    it("the file for " .. kind, function()
      local pipe = assert(io.popen(shell.quote(shell.dnnlua, "scripts/setup/usage.lua", kind)))
      local text = pipe:read "a"
      assert.is_true(pipe:close())
      for _, command in ipairs(commands.list()) do
        assert.matches(command.name, text, 1, true)
      end
      assert.matches("precision.*solver", text)
      assert.not_matches("minloglevel", text)
    end)
  end
end)
