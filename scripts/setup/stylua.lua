-- stylua.lua check|format FILE...: runs StyLua on Lua 5.4.
--
-- conda-forge builds StyLua for Lua 5.1 only. So StyLua gets a copy in which each newer construct
-- has a stand-in, as wide as the original where that can be, and the originals are put back after.

local STAND_INS =
  { ["//"] = "..", ["<<"] = "<=", [">>"] = ">=", ["&"] = "*", ["|"] = "+", ["~"] = "-" }

-- Tried in order. The tokens that StyLua never adds, drops or reorders are "fixed".
local TOKENS = {
  { "text", "^%-%-%[(=*)%[.-%]%1%]" },
  { "text", "^%-%-[^\n]*" },
  { "text", "^%[(=*)%[.-%]%1%]" },
  { "statement", "^::[%w_]+::" },
  { "statement", "^goto +[%w_]+" },
  { "attribute", "^ *<c[lo][on]s[et]>" },
  { "text", "^[%a_][%w_]*" },
  { "fixed", "^0[xX][%x.]+[pP][+-]?%d+" },
  { "fixed", "^%d[%w.]*" },
  { "fixed", "^([/<>])%1" },
  { "fixed", "^[<>~=]=" },
  { "fixed", "^%.%.%.?" },
  { "fixed", "^[&|~*+-]" },
  { "text", "^." },
}

---@return string kind, integer last
local function token_at(code, first)
  local quote = code:match("^['\"]", first)
  if quote then
    local last = first + 1
    while last < #code and code:sub(last, last) ~= quote do
      last = last + (code:sub(last, last) == "\\" and 2 or 1)
    end
    return "text", last
  end
  for _, token in ipairs(TOKENS) do
    local _, last = code:find(token[2], first)
    if last then return token[1], last end
  end
  return "text", #code
end

---@param code string
---@param replace fun(kind: string, token: string, at: integer): string?
local function map_tokens(code, replace)
  local pieces, first = {}, 1
  while first <= #code do
    local kind, last = token_at(code, first)
    local token = code:sub(first, last)
    pieces[#pieces + 1], first = replace(kind, token, first) or token, last + 1
  end
  return table.concat(pieces)
end

---@return string masked, (string|false)[] originals what each fixed token stands in for
local function mask(code)
  local originals = {}
  -- Blanks are added only where there are none, or they would pile up in what StyLua ignores.
  local function gap(at) return code:find("^%s", at) and "" or " " end
  local masked = map_tokens(code, function(kind, token, at)
    if kind == "attribute" then return "__" .. token:match "%a+" .. "_" end
    if kind == "statement" then
      return (token:gsub("^goto +(.*)", "goto__%1()"):gsub("^::(.*)::", "label__%1()"))
    end
    if kind ~= "fixed" then return nil end
    local stand_in = STAND_INS[token] or (token:find "^0[xX].*[pP]" and ("1"):rep(#token))
    originals[#originals + 1] = stand_in and token or false
    return stand_in and gap(at - 1) .. stand_in .. gap(at + #token)
  end)
  return masked, originals
end

local function unmask(code, originals)
  local count = 0
  code = map_tokens(code, function(kind, token)
    if kind ~= "fixed" then return (token:gsub("^([%w_]+)__(c[lo][on]s[et])_$", "%1 <%2>")) end
    count = count + 1
    return originals[count] or nil
  end)
  assert(count == #originals, "StyLua added or dropped an operator")
  return (code:gsub("goto__([%w_]+)%(%)", "goto %1"):gsub("label__([%w_]+)%(%)", "::%1::"))
end

local function read(path)
  local file <close> = assert(io.open(path))
  return file:read "a"
end

local function write(path, text)
  local file <close> = assert(io.open(path, "w"))
  assert(file:write(text))
end

local settings, draft = os.tmpname(), os.tmpname()

---@return boolean ok
local function process(path, only_check)
  local code = read(path)
  local masked, originals = mask(code)
  write(draft, masked)
  local command = "stylua --config-path '%s' --stdin-filepath '%s' - <'%s'"
  local pipe = assert(io.popen(command:format(settings, path, draft)))
  local output = pipe:read "a"
  if not pipe:close() then
    io.stderr:write("StyLua cannot read ", path, "\n")
    return false
  end
  local formatted = unmask(output, originals)
  if formatted == code then return true end
  assert(load(formatted, "@" .. path))
  write(only_check and draft or path, formatted)
  if only_check then os.execute(("diff -u '%s' - <'%s'"):format(path, draft)) end
  return not only_check
end

write(settings, (read(".stylua.toml"):gsub("syntax = [^\n]*", "")))
local all_ok = true
for i = 2, #arg do
  all_ok = process(arg[i], arg[1] == "check") and all_ok
end
os.remove(settings)
os.remove(draft)
os.exit(all_ok)
