-- Notices for the user. They go to standard error, so that a program's output stays clean.

---@param format string
---@param ... any
return function(format, ...) io.stderr:write("dnnlua: " .. format:format(...) .. "\n") end
