-- Tells by their names which file of annotations belongs to which image.
local delimited = require "dnnlua.util.delimited"
local options = require "dnnlua.util.options"
local text = require "dnnlua.util.text"

local naming = {}

naming.IMAGE_WORDS = "jpegimages images image imgs imgdir img photos frames"

-- What an annotation's name may have after its image's.
local SUFFIXES = "mask masks seg segmentation gt label labels l p ann annotation"

-- These words say only whether a file is an image or an annotation.
local ROLES = (" %s %s trimaps xmls xml "):format(naming.IMAGE_WORDS, SUFFIXES)

---@class dnn.Matches
---@field annotations table<string, string> by the path of their image
---@field seconds table<string, string> the same for a further file, such as 1_mask_1.png
---@field strays string[] those that belong to no image
---@field rival? string one that has been passed over for its ending

---@param name string
---@return string
function naming.letters(name) return (name:lower():gsub("[%s._-]", "")) end

---@param name string
---@param words string
---@return string? rest before the first of the words that ends the name
function naming.without_word(name, words)
  local letters = naming.letters(name)
  for word in words:gmatch "%S+" do
    if letters:sub(-#word) == word then return letters:sub(1, -#word - 1) end
  end
  return nil
end

---@param path string
---@param folder string that it is below
---@return string key its path from there, without extension, and in one spelling
function naming.key(path, folder) return text.folded((path:sub(#folder + 2):gsub("%.[^./]*$", ""))) end

---@param key string
---@return string
local function without_suffix(key)
  local stem, last = key:match "^(.+)[._ -](%a+)$"
  return last and (" " .. SUFFIXES .. " "):find(" " .. last .. " ", 1, true) and stem or key
end

---@param paths string[]
---@param endings? string
---@return string[] paths those with the first of the endings that any has, or else all
---@return string? rival one of the others
local function with_best_ending(paths, endings)
  for ending in (endings or ""):gmatch "%S+" do
    local chosen, rival = {}, nil
    for _, path in ipairs(paths) do
      if naming.without_word(path:match "([^/]*)%.[^./]*$", ending) then
        table.insert(chosen, path)
      else
        rival = rival or path
      end
    end
    if chosen[1] then return chosen, rival end
  end
  return paths
end

---Pairs 1.jpg with 1.png, 1.jpg.xml or 1_mask.png.
---@param part dnn.LayoutPart
---@param images string[]
---@param paths string[]
---@param matches dnn.Matches
local function match_stems(part, images, paths, matches)
  local by_key, by_stem, image_of = {}, {}, {}
  for _, image in ipairs(images) do
    image_of[naming.key(image, part.images)] = image
  end
  for _, path in ipairs(paths) do
    local key = naming.key(path, part.annotations)
    by_key[key] = path
    if not image_of[key] then by_stem[without_suffix(key)] = path end
  end
  for _, image in ipairs(images) do
    local key = naming.key(image, part.images)
    local whole = text.folded(image:sub(#part.images + 2))
    matches.annotations[image] = by_key[whole] or by_key[key] or by_stem[key]
  end
  for _, path in ipairs(paths) do
    local key = naming.key(path, part.annotations)
    local stem = not image_of[key] and key:match "^(.+)[._ -]%d+$"
    local image = stem and without_suffix(stem) ~= stem and image_of[without_suffix(stem)]
    if image and matches.annotations[image] then matches.seconds[image] = path end
  end
end

---@param paths string[]
---@param folder string that they are below
---@return table<string, string|false> paths by their names without roles; false for several
local function by_bare_name(paths, folder)
  local function bare(word) return ROLES:find(" " .. word .. " ", 1, true) and " " or nil end
  local found = {}
  for _, path in ipairs(paths) do
    local name = delimited.trim((naming.key(path, folder):gsub("%a+", bare):gsub("[%s/._-]+", " ")))
    found[name] = found[name] == nil and path
  end
  return found
end

---Pairs img_1.png with mask_1.png.
---@param part dnn.LayoutPart
---@param images string[]
---@param paths string[]
---@param matches dnn.Matches
local function match_bare_names(part, images, paths, matches)
  local named = by_bare_name(paths, part.annotations)
  for name, image in pairs(by_bare_name(images, part.images)) do
    if image and named[name] then matches.annotations[image] = named[name] end
  end
end

---@param images string[]
---@param folder string that they are below
---@return table<string, string> images by their keys, less a last word that all of them have
local function by_own_name(images, folder)
  local whole, shortened, endings = {}, {}, {}
  for _, image in ipairs(images) do
    local key = naming.key(image, folder)
    local stem, ending = key:match "^(.+)[._ -](%w*%a%w*)$"
    whole[key], shortened[stem or key], endings[ending or ""] = image, image, true
  end
  return #options.sorted_keys(endings) == 1 and shortened or whole
end

---Pairs 21_training.tif with 21_manual1.gif: all images end in one way, and annotations in another.
---@param part dnn.LayoutPart
---@param images string[]
---@param paths string[]
---@param matches dnn.Matches
local function match_endings(part, images, paths, matches)
  local image_of = by_own_name(images, part.images)
  for _, path in ipairs(paths) do
    local stem = naming.key(path, part.annotations) ---@type string?
    while stem and not image_of[stem] do
      stem = stem:match "^(.+)[._ -]%w*%a%w*$"
    end
    local image = image_of[stem]
    if image then
      local found = matches.annotations[image] and matches.seconds or matches.annotations
      found[image] = path
    end
  end
end

---The first rule that pairs any files is used for all.
---@param part dnn.LayoutPart
---@param images string[]
---@param all string[] the annotations
---@param endings? string of those to take if there are several kinds, the likeliest first
---@return dnn.Matches
function naming.match(part, images, all, endings)
  local paths, rival = with_best_ending(all, endings)
  local matches, is_used = { annotations = {}, seconds = {}, strays = {}, rival = rival }, {}
  for _, rule in ipairs { match_stems, match_bare_names, match_endings } do
    if not next(matches.annotations) then rule(part, images, paths, matches) end
  end
  for image, path in pairs(matches.annotations) do
    is_used[path], is_used[matches.seconds[image] or path] = true, true
  end
  for _, path in ipairs(paths) do
    if not is_used[path] then table.insert(matches.strays, path) end
  end
  return matches
end

return naming
