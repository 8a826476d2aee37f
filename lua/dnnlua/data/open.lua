-- dnn.data.open: finds the reader for a path, and has it open the set.
local delimited = require "dnnlua.util.delimited"
local files = require "dnnlua.util.files"
local options = require "dnnlua.util.options"
local ranks = require "dnnlua.device.ranks"
local reader_for = require "dnnlua.data.read"

---Which of these apply depends on the kind of set.
---@class dnn.OpenOptions: dnn.RecordOptions
---@field classes? string[]|string|integer their names, a file of them, or their number
---@field root? string the folder that a list's paths start from
---@field path_column? string|integer a list's, by heading or number
---@field label_column? string|integer|string[] likewise; several only with `targets`
---@field group_column? string|integer|true|string[] likewise, or "folder"; `split` keeps each whole
---@field split? dnn.Split the only part to read, if a list or a set of masks or boxes has several
---@field targets? dnn.Targets what each image gets; by default a list gives one label
---@field void? integer|string|false the value or "#rrggbb" in masks of the pixels that do not count
---@field masks? string the folder of the masks, or how their names end, if there is a choice
---@field mask_values? (integer|string)[] the one that each of `classes` has in masks
---@field max_boxes? integer the boxes that are kept of one image; all by default
---@field split_column? string|integer|false likewise; false reads all lines as one set
---@field labels? string the labels' file, for IDX images; or their name in an HDF5 file
---@field inputs? string their name in an HDF5 file; "data" by default

---Opens whatever kind of data set is at `path`.
---@param path string
---@param settings? dnn.OpenOptions
---@return dnn.Dataset set
---@return dnn.Dataset? held_out if `path` has a training part and a validation or test part
return function(path, settings)
  path = files.trim(options.check("dnn.data.open", "the path", path, "string"))
  local _ <close> = ranks.phase("opening " .. path)
  local reader = reader_for(path, type(settings) == "table" and settings.targets or nil)
  if type(settings) == "table" and type(settings.classes) == "string" then
    local names = delimited.names(tostring(settings.classes), settings.encoding)
    settings = options.merge(settings, { classes = names })
    if not reader.has_records then settings.encoding = nil end
  end
  return reader.open(path, settings)
end
