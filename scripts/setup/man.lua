-- Writes an argparse parser of the whole program as a man page.

local ENDING = [[
.SH ENVIRONMENT
.TP
.B DNNLUA_CACHE
The folder for compiled kernels and downloads.
The default is $XDG_CACHE_HOME/dnnlua, or else ~/.cache/dnnlua.
.TP
.B DNNLUA_TRACEBACK
If 1, an error shows the library's frames too.
.TP
.B DNNLUA_RANK_TIMEOUT
The seconds that one process of a job waits for another.
.TP
.B DNNLUA_RANKS
If 0, the processes of mpirun or srun run each on its own.
.TP
.B HF_HOME, HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE
As for Hugging Face's own tools, when a model comes from its hub.
.TP
.B CUDA_VISIBLE_DEVICES
The GPUs that may be used.
.TP
.B OMP_NUM_THREADS
The number of threads that compute on the CPU.
.SH EXIT STATUS
0 when done, 1 on failure and 2 on wrong usage.
.SH SEE ALSO
.BR lua (1)
.PP
The manual and the examples are installed in share/doc/dnnlua.
]]

---@param text string
---@return string line that roff shows as it is
local function escape(text)
  local escaped = text:gsub("\\", "\\e"):gsub("%-", "\\-"):gsub("\n+ *", "\n.br\n\\&")
  return "\\&" .. escaped
end

---@param element any an option or an argument
---@return string
local function entry(element)
  local label = table.concat(element:_get_argument_list(), " ")
  if element._aliases then label = table.concat(element._aliases, ", ") .. " " .. label end
  local description = element:_get_description()
  return (".TP\n\\fB%s\\fR\n%s"):format(escape((label:gsub(" $", ""))), escape(description))
end

---@param lines string[]
---@param command any
---@param name string
local function add_command(lines, command, name)
  lines[#lines + 1] = (".SS %s\n%s"):format(escape(name), escape(command._description or name))
  for _, argument in ipairs(command._arguments) do
    lines[#lines + 1] = entry(argument)
  end
  for _, option in ipairs(command._options) do
    if option._name ~= "-h" then lines[#lines + 1] = entry(option) end
  end
  for _, inner in ipairs(command._commands) do
    add_command(lines, inner, name .. " " .. inner._name)
  end
end

---@param program any
---@param help string what `dnnlua --help` prints
---@return string
return function(program, help)
  local lines = {
    ('.TH DNNLUA 1 "" "dnnlua %s"'):format(require("dnnlua").version),
    ".SH NAME\ndnnlua \\- train neural nets from Lua\n.SH SYNOPSIS",
  }
  for form, meaning in help:gmatch " (dnnlua %[.-)  +([^\n]+)" do
    lines[#lines + 1] = (".TP\n\\fB%s\\fR\n%s"):format(escape(form), escape(meaning))
  end
  lines[#lines + 1] = ".SH OPTIONS"
  for _, option in ipairs(program._options) do
    lines[#lines + 1] = entry(option)
  end
  lines[#lines + 1] = ".SH COMMANDS"
  for _, command in ipairs(program._commands) do
    add_command(lines, command, "dnnlua " .. command._name)
  end
  return table.concat(lines, "\n") .. "\n" .. ENDING
end
