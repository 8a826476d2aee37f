-- The list files of image layers. A line has a path, and then a label or a second path.
local delimited = require "dnnlua.util.delimited"
local errors = require "dnnlua.util.errors"
local files = require "dnnlua.util.files"
local locator = require "dnnlua.data.read.locator"
local log = require "dnnlua.interop.caffe.log"
local paths = require "dnnlua.interop.caffe.read.paths"
local text = require "dnnlua.util.text"

local lists = {}

---@class dnn.caffe.Line
---@field place string such as "train.txt, line 3"
---@field path string of its image
---@field rest string what follows that

-- Caffe cuts at the last blank, and takes a line without one for a path.
local CUTS = { "^(.*%S)%s+(%S+)$", "^(.*)(%s*)$", "^(.*%S)%s*[,;]%s*(.*)$" }
-- The forks that take several labels cut at the first blank.
local CUTS_OF_ROWS = { "^(%S+)%s*(.*)$" }

local WIDTHS = { "multilabel_num", "label_dim", "label_size" }

---How many labels a line has, if one of the forks' fields says so.
---@param param dnn.proto.Message
---@return integer? count
---@return string? field
function lists.width(param)
  for _, name in ipairs(WIDTHS) do
    if param[name] then return param[name], name end
  end
end

---The folders that a list's paths may start from, in order of preference.
---@param param dnn.proto.Message the block that names it
---@return string[]
function lists.roots(param)
  local root, home = param.root_folder or "", paths.home(param)
  if root:find "/$" then return { paths.find(param, "root_folder") } end
  if root ~= "" then return { root } end
  if home.root or files.kind(param.source) then return { home.root or "." } end
  return { locator.folder_of(assert(paths.search(param.source, home))), "" }
end

---@param line string
---@param locate dnn.Locator
---@param cuts string[]
---@return string? path
---@return string rest or without a path, the name that Caffe would look for
local function cut(line, locate, cuts)
  for _, pattern in ipairs(cuts) do
    local name, rest = line:match(pattern)
    local path = name and locate(name)
    if path then return path, rest end
  end
  return nil, line:match(cuts[1]) or line
end

---@param place string
---@param name string
function lists.refuse_missing(place, name)
  errors.raise('%s: there is no file "%s"; correct the list, or root_folder', place, name)
end

---@param param dnn.proto.Message the block that names it
---@return dnn.caffe.Line[]
---@return dnn.Locator locate finds the list's other files
function lists.read(param)
  local list, names, found = paths.find(param, "source"), {}, {}
  local cuts = lists.width(param) and CUTS_OF_ROWS or CUTS
  local lines = text.read_lines(list, text.BYTES)
  for i, line in ipairs(lines) do
    lines[i] = delimited.trim(line)
    names[i] = lines[i]:match(cuts[1]) or lines[i]
  end
  local locate = locator.choose(lists.roots(param), names, text.BYTES)
  for number, line in ipairs(lines) do
    local place, path, rest = ("%s, line %d"):format(list, number), cut(line, locate, cuts)
    if path then
      found[#found + 1] = { place = place, path = path, rest = rest }
    elseif line:find "^[^#]" then
      lists.refuse_missing(place, rest)
    end
  end
  if not found[1] then errors.raise("%s lists no images", list) end
  return found, locate
end

---Caffe takes the whole number that a label starts with, and 0 if there is none. Labels that are
---all lost that way cannot be meant, unless the net makes no use of them.
---@param lines dnn.caffe.Line[]
---@param are_read boolean
---@return integer[]
function lists.labels(lines, are_read)
  local labels, changed, has_numbers = {}, nil, false
  for i, line in ipairs(lines) do
    local number =
      tonumber(line.rest:match "^[-+]?%d+" or line.rest:match "^[-+]?%.%d" and "0" or "")
    labels[i], has_numbers = number or 0, has_numbers or number ~= nil
    if not changed and labels[i] ~= tonumber(line.rest) then changed = i end
  end
  if not (changed and are_read) then return labels end
  local place, label = lines[changed].place, lines[changed].rest
  if not has_numbers then
    errors.raise('%s: the label is "%s"; write a whole number after each path', place, label)
  end
  log.warn('%s: as in Caffe, the label "%s" counts as %d', place, label, labels[changed])
  return labels
end

---@param lines dnn.caffe.Line[]
---@param param dnn.proto.Message that gives their width
---@return number[] labels line after line
function lists.rows(lines, param)
  local labels, width, field = {}, lists.width(param)
  for i, line in ipairs(lines) do
    for word in line.rest:gmatch "%S+" do
      labels[#labels + 1] = tonumber(word)
        or errors.raise('%s: the label "%s" is no number', line.place, word)
    end
    local count = #labels - (i - 1) * width
    if count ~= width then
      errors.raise("%s: it has %d labels, but %s is %d", line.place, count, field, width)
    end
  end
  return labels
end

return lists
