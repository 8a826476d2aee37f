-- Finds the folders of a set whose images each have a file of annotations, and pairs those files.
-- The part may come first or last, as in train/images, images/train and train_images.
local beside = require "dnnlua.data.read.masks_beside"
local console = require "dnnlua.util.console"
local delimited = require "dnnlua.util.delimited"
local files = require "dnnlua.util.files"
local folders = require "dnnlua.data.read.folders"
local naming = require "dnnlua.data.read.annotation_names"
local splits = require "dnnlua.data.read.splits"
local text = require "dnnlua.util.text"

local layouts = {}

---@class dnn.LayoutPart
---@field images string a folder
---@field annotations string a folder, which may be the same
---@field split? dnn.Split
---@field is_rest? boolean its subfolders that are named as parts do not belong to it
---@field is_mixed? boolean its masks are among its images
---@field siblings? dnn.LayoutPart[] further folders of the same part
---@field passed_over? dnn.LayoutPart images that are in no part
---@field word? string of the kind's, with which the name of its annotations' folder ends
---@field rivals? table<string, string> the other folders that could hold those, by their words
---@field list? string a file of the stems that belong to it, as in Pascal VOC's ImageSets

---@class dnn.LayoutKind
---@field words string that end the names of its folders of annotations, the likeliest first
---@field image_words? string that may end those of its folders of images, beside the usual ones
---@field is_annotation fun(name: string): boolean
---@field endings? string of the annotations to take if an image has several, the likeliest first
---@field lists string[] the folders that may list its parts; the first is its own in ImageSets
---@field may_lie_beside? boolean annotations may be in the images' own folder
---@field may_be_classes? boolean nothing has said yet that the folders are not a classifier's

---@param path string
---@return boolean
local function is_folder(path) return files.kind(path) == "directory" end

---@param folder string
---@param is_wanted fun(name: string): any
---@return string[] paths of such files or folders, directly in it
function layouts.entries(folder, is_wanted)
  local paths = {}
  if not is_folder(folder) then return paths end
  for _, name in ipairs(files.list(folder)) do
    if is_wanted(name) then table.insert(paths, folder .. "/" .. name) end
  end
  return paths
end

---@param folder string
---@return string[] names
local function subfolders(folder)
  local names = {}
  for _, name in ipairs(files.list(folder)) do
    if not files.is_image(name) and is_folder(folder .. "/" .. name) then
      names[#names + 1] = name
    end
  end
  return names
end

---@param folder string
---@param kind dnn.LayoutKind
---@param depth? integer of the subfolders to look into, as in gtFine/train/ulm
---@return boolean
local function holds_annotations(folder, kind, depth)
  depth = depth or 2
  if layouts.entries(folder, kind.is_annotation)[1] then return true end
  for _, name in ipairs(depth > 0 and subfolders(folder) or {}) do
    if holds_annotations(folder .. "/" .. name, kind, depth - 1) then return true end
  end
  return false
end

---@param folder string
---@param names string[] of its subfolders
---@param fits fun(name: string, prefix: string): boolean given "train" too, for train_masks
---@param kind dnn.LayoutKind
---@return table? part with only its `annotations`, `word` and `rivals`
local function find_annotations(folder, names, fits, kind)
  local part
  for word in kind.words:gmatch "%S+" do
    for _, name in ipairs(names) do
      local path, prefix = folder .. "/" .. name, naming.without_word(name, word)
      if prefix and fits(name, prefix) and holds_annotations(path, kind) then
        part = part or { annotations = path, word = word, rivals = {} }
        if path ~= part.annotations then part.rivals[word] = path end
      end
    end
  end
  return part
end

---@param name string
---@return dnn.Split? split if the name says nothing else
local function split_of(name)
  local split, rest = splits.of(name)
  return rest == "" and split or nil
end

---@param path string
---@return boolean is_part its name is just that of a part, such as "val"
function layouts.is_part(path) return split_of(path:match "[^/]*$") ~= nil end

---@param part dnn.LayoutPart
---@param folder string its images' or its annotations'
---@param is_wanted fun(name: string): boolean
---@return string[] paths
local function files_of(part, folder, is_wanted)
  local paths = {}
  for _, path in ipairs(folders.files(folder, is_wanted)) do
    local subfolder = path:match("^([^/]+)/", #folder + 2)
    if not (part.is_rest and subfolder and split_of(subfolder)) then table.insert(paths, path) end
  end
  return paths
end

---@param part dnn.LayoutPart
---@return string[] paths without its siblings'
function layouts.images(part)
  local paths = files_of(part, part.images, files.is_image)
  return part.is_mixed and beside.separate(paths) or paths
end

---Adds a pair of folders: the parts that it has subfolders for, and what remains.
---@param found dnn.LayoutPart[]
---@param whole dnn.LayoutPart
local function add_divided(found, whole)
  local count = #found
  for _, name in ipairs(subfolders(whole.images)) do
    local annotations = whole.annotations .. "/" .. name
    if split_of(name) then
      table.insert(found, {
        images = whole.images .. "/" .. name,
        annotations = is_folder(annotations) and annotations or whole.annotations,
        split = split_of(name),
        rivals = whole.rivals,
      })
    end
  end
  whole.is_rest = true
  if #found == count or layouts.images(whole)[1] then table.insert(found, whole) end
end

---Two classes among many may be named like a pair, as "Tilia cordata" and "Rosa damask" are.
---@param folder string
---@param names string[] of its subfolders
---@param kind dnn.LayoutKind
---@param words string that end the names of the kind's folders
---@return boolean has_class a subfolder has images, and a name that says nothing of their role
local function has_class_folder(folder, names, kind, words)
  for _, name in ipairs(names) do
    local has_role = split_of(name) or naming.without_word(name, words)
    if not has_role and holds_annotations(folder .. "/" .. name, kind) then return true end
  end
  return false
end

---@param found dnn.LayoutPart[]
---@param folder string
---@param kind dnn.LayoutKind
---@param split? dnn.Split that the folder's own name tells
---@param is_loose? boolean two folders need only name the same part, as PNGImages and PedMasks do
local function add_parts(found, folder, kind, split, is_loose)
  local names, has_own_pair = subfolders(folder), false
  local image_words = naming.IMAGE_WORDS .. " " .. (kind.image_words or "")
  local may_mistake = is_loose and kind.may_be_classes
  if may_mistake and has_class_folder(folder, names, kind, image_words .. " " .. kind.words) then
    return
  end
  for _, name in ipairs(names) do
    local path, prefix = folder .. "/" .. name, naming.without_word(name, image_words)
    local is_part = not split and split_of(name)
    local function fits(other, other_prefix)
      if is_loose and prefix then return other ~= name and splits.of(other) == splits.of(name) end
      return other ~= name and other_prefix == (prefix or naming.letters(name))
    end
    local part = (prefix or is_part) and find_annotations(folder, names, fits, kind)
    if not part and prefix and kind.may_lie_beside and holds_annotations(path, kind) then
      part = { annotations = path }
    end
    if part then
      has_own_pair = has_own_pair or not is_part
      part.images, part.split = path, split or splits.of(name)
      add_divided(found, part)
    elseif is_part then
      add_parts(found, path, kind, split_of(name), is_loose)
    end
  end
  local has_both = kind.may_lie_beside
    and not has_own_pair
    and layouts.entries(folder, kind.is_annotation)[1]
    and layouts.entries(folder, files.is_image)[1]
  if has_both then
    table.insert(found, { images = folder, annotations = folder, split = split, is_rest = true })
  end
end

---The first of a part's entries gets the others as its `siblings`.
---@param found table[] each with its `split`, if it has one
---@param wanted? dnn.Split the only part to give, if it is there
---@return table[] parts the one for training, and then any held-out one
function layouts.choose(found, wanted)
  local by_split = {}
  for _, part in ipairs(found) do
    local first = by_split[part.split or "whole"]
    if first then
      table.insert(first.siblings, part)
    else
      by_split[part.split or "whole"], part.siblings = part, {}
    end
  end
  if by_split[wanted] then return { by_split[wanted] } end
  local training = by_split.train or by_split.whole
  if not training then return { found[1] } end
  training.passed_over = by_split.train and by_split.whole
  return { training, by_split.val or by_split.test }
end

---The lists train.txt, val.txt and the like in a folder. trainval.txt stands in for the first.
---@param folder string
---@param wanted? dnn.Split
---@return { list: string, split: dnn.Split }[] lists the one for training, and any held-out one
function layouts.lists(folder, wanted)
  local found = {}
  for _, path in ipairs(layouts.entries(folder, function(name) return name:find "%.txt$" end)) do
    local split = split_of(path:match "([^/]*)%.txt$")
    if split and files.head(path, 64):find "%S" then
      table.insert(found, { list = path, split = split })
    end
  end
  local chosen = layouts.choose(found, wanted)
  if wanted and chosen[1] and chosen[1].split == wanted then return chosen end
  if not (chosen[1] and chosen[1].split == "train") then return {} end
  local repeats_val = chosen[2] and chosen[2].split == "val" and chosen[1].list:find "val%.txt$"
  return repeats_val and { chosen[1] } or chosen
end

---The parts whose two folders are not named alike. There are none if two folders of images claim
---the same annotations, since nothing tells whose those are.
---@param root string
---@param kind dnn.LayoutKind
---@return dnn.LayoutPart[]
local function loose_parts(root, kind)
  local found, is_claimed, kept = {}, {}, {}
  add_parts(found, root, kind, nil, true)
  for _, part in ipairs(found) do
    if layouts.have_pairs({ part }, kind) then
      local claim = part.annotations .. "/" .. (part.split or "")
      if is_claimed[claim] then return {} end
      is_claimed[claim], kept[#kept + 1] = true, part
    end
  end
  return kept
end

---A folder that one part has passed over must not stand in for another part's missing annotations.
---DRIVE's `mask`, which is beside `1st_manual`, shows only the field of view.
---@param root string
---@param kind dnn.LayoutKind
---@return dnn.LayoutPart[]
local function all_parts(root, kind)
  local found, is_passed_over, kept = {}, {}, {}
  if not is_folder(root) then return found end
  add_parts(found, root, kind)
  if not found[1] then found = loose_parts(root, kind) end
  for _, part in ipairs(found) do
    for word in pairs(part.rivals or {}) do
      is_passed_over[word] = is_passed_over[word] or word ~= part.word
    end
  end
  for _, part in ipairs(found) do
    if not is_passed_over[part.word] then table.insert(kept, part) end
  end
  return kept
end

---@param root string a folder, or one of the lists in its ImageSets
---@param kind dnn.LayoutKind
---@param wanted? dnn.Split
---@return dnn.LayoutPart[] parts none, or the one for training and then any held-out one
function layouts.find(root, kind, wanted)
  local listed, lists = {}, {}
  local above = root:match("^(.-)/?" .. kind.lists[1] .. "/[^/]+%.txt$")
  if above then
    root, lists = above == "" and "." or above, { { list = root } }
  end
  local parts = layouts.choose(all_parts(root, kind), wanted)
  if #parts ~= 1 or parts[1].split then return parts end
  for _, folder in ipairs(kind.lists) do
    if not lists[1] then lists = layouts.lists(files.trim(root .. "/" .. folder), wanted) end
  end
  for i, entry in ipairs(lists) do
    listed[i] = { images = parts[1].images, annotations = parts[1].annotations }
    listed[i].list, listed[i].split, listed[i].rivals = entry.list, entry.split, parts[1].rivals
  end
  return listed[1] and listed or parts
end

---The parts of a set whose masks are among its images.
---@param root string
---@param wanted? dnn.Split
---@return dnn.LayoutPart[] parts
function layouts.mixed(root, wanted)
  local found = {}
  if beside.find(root) then add_divided(found, { images = root, annotations = root }) end
  for _, part in ipairs(found) do
    part.is_mixed = true
  end
  return layouts.choose(found, wanted)
end

---A line is an image's stem, or a path that ends with its name. Other fields may follow.
---@param line string
---@param by_key table<string, string>
---@return string? path
local function find_listed(line, by_key)
  for _, field in ipairs { line, line:match "^[^%s,;]+" } do
    local rest = field:gsub("\\", "/")
    while rest do
      local path = by_key[text.folded(rest)] or by_key[naming.key("/" .. rest, "")]
      if path then return path end
      rest = rest:match "^[^/]*/(.+)"
    end
  end
  return nil
end

---@param part dnn.LayoutPart
---@param images string[]
---@return string[] images those that the part's list names
---@return string[] missing
local function listed_images(part, images)
  local by_key, listed, missing = {}, {}, {}
  for _, path in ipairs(images) do
    by_key[naming.key(path, part.images)] = path
  end
  for number, line in ipairs(text.read_lines(part.list)) do
    local stem = delimited.unquote(line)
    local path = find_listed(stem, by_key)
    if path then
      table.insert(listed, path)
    elseif stem ~= "" then
      table.insert(
        missing,
        ("%s:%d: %s has no image %s"):format(part.list, number, part.images, stem)
      )
    end
  end
  return listed, missing
end

---@class dnn.Pairing
---@field images string[]
---@field annotations table<integer, string> by the place of their image, where it has one
---@field faults string[]
---@field strays string[] annotations that belong to no image
---@field rival? string a file or folder of annotations that has been passed over for others

---@param whole dnn.LayoutPart
---@param kind dnn.LayoutKind
---@return dnn.Pairing
function layouts.pair(whole, kind)
  local pairing = { images = {}, annotations = {}, faults = {}, strays = {} }
  for _, part in ipairs { whole, table.unpack(whole.siblings or {}) } do
    local images, paths = layouts.images(part), files_of(part, part.annotations, kind.is_annotation)
    if part.is_mixed then paths = select(2, beside.separate(paths)) end
    local matches = naming.match(part, images, paths, kind.endings)
    local annotations, seconds, strays = matches.annotations, matches.seconds, matches.strays
    pairing.rival = pairing.rival or matches.rival or select(2, next(part.rivals or {}))
    if part.list then
      images, pairing.faults = listed_images(part, images)
    end
    for _, image in ipairs(images) do
      if seconds[image] then
        local message = "%s has both %s and %s, but an image takes one such file"
        table.insert(pairing.faults, message:format(image, annotations[image], seconds[image]))
      else
        table.insert(pairing.images, image)
        pairing.annotations[#pairing.images] = annotations[image]
      end
    end
    -- A folder of annotations that is not divided as the images are has the other parts' too.
    if part.is_rest or layouts.is_part(part.annotations) then
      table.move(strays, 1, #strays, #pairing.strays + 1, pairing.strays)
    end
  end
  return pairing
end

---Says what lies beside a part and is not read.
---@param part dnn.LayoutPart
---@param strays string[]
function layouts.tell_of_leftovers(part, strays)
  if part.passed_over then
    console.tell("passed over the images in %s that are in no part", part.passed_over.images)
  end
  if strays[1] then
    console.tell("passed over annotations without an image (%d); the first: %s", #strays, strays[1])
  end
end

---@param parts dnn.LayoutPart[]
---@param kind dnn.LayoutKind
---@return boolean
function layouts.have_pairs(parts, kind)
  return parts[1] ~= nil and next(layouts.pair(parts[1], kind).annotations) ~= nil
end

return layouts
