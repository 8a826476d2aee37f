std = "lua54"
max_code_line_length = false -- StyLua's to decide
max_comment_line_length = 100
self = false -- a method need not use it

files["tests"] = { std = "+busted" }
files["**/*.d.lua"] = { unused_args = false }
