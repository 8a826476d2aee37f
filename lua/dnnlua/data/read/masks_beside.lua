-- Finds masks that lie among their images: as 1_mask.png does beside 1.jpg, or in a folder `masks`
-- for each class or case, beside its folder `images`.
local files = require "dnnlua.util.files"

local beside = {}

local MOST_DEPTH = 8

---@param paths string[] of images
---@return string[] images
---@return string[] masks
function beside.separate(paths)
  local images, masks, is_stem, has_images = {}, {}, {}, {}
  for _, path in ipairs(paths) do
    is_stem[path:match "^(.*)%." or path] = true
    has_images[path:match "^(.*/)[Ii]mages?/" or ""] = true
  end
  for _, path in ipairs(paths) do
    local stem = path:match "^(.+)[._ -][Mm]ask[_%d]*%.[^./]*$"
    local is_mask = is_stem[stem] or has_images[path:match "^(.*/)[Mm]asks?/"]
    table.insert(is_mask and masks or images, path)
  end
  return images, masks
end

---Looks only into each folder's first subfolder, since a set may have millions of images.
---@param root string
---@return string? folder that has masks
function beside.find(root)
  local folder = root ---@type string?
  for _ = 1, MOST_DEPTH do
    if not folder or files.kind(folder) ~= "directory" then return nil end
    local images, inner, has = {}, nil, {}
    for _, name in ipairs(files.list(folder)) do
      has[name:lower():gsub("s$", "")] = true
      if files.is_image(name) then
        table.insert(images, name)
      elseif not inner and files.kind(folder .. "/" .. name) == "directory" then
        inner = folder .. "/" .. name
      end
    end
    if has.image and has.mask or select(2, beside.separate(images))[1] then return folder end
    folder = inner
  end
  return nil
end

return beside
