-- Cuts a large image into overlapping tiles.
--
-- A model that has learnt from images of one size knows things at that scale, so its tiles have
-- that size. Each pixel is then taken from the tile in which it is farthest from an edge.
local options = require "dnnlua.util.options"

local tiles = {}

local OVERLAP = 0.25 -- of a tile's side, at least
local LEAST_TILED = 1.5 -- tiles along an image's side

---Each field is { rows, columns }, and each of those is { first, last }.
---@class dnn.Tile
---@field window integer[][] its pixels in the image, which it may overhang
---@field from integer[][] the part of it that is used
---@field to integer[][] where that lies in the image

---@param length integer
---@param side integer of a tile
---@return { window: integer[], from: integer[], to: integer[] }[]
local function spans(length, side)
  local room, list = math.max(length - side, 0), {}
  local gaps = math.ceil(room / (side * (1 - OVERLAP)))
  local function start(i) return i * room // math.max(gaps, 1) end
  local function border(i) return (start(i - 1) + side + start(i)) // 2 end
  for i = 0, gaps do
    local first, last = i > 0 and border(i) + 1 or 1, i < gaps and border(i + 1) or length
    list[i + 1] = {
      window = { start(i) + 1, start(i) + side },
      from = { first - start(i), last - start(i) },
      to = { first, last },
    }
  end
  return list
end

---@param net dnn.Model
---@param how dnn.Preprocessing
---@return integer[]? size of what the net saw of an image in training, if that was always the same
function tiles.trained_size(net, how)
  local names = {}
  for _, step in ipairs(how.steps) do
    names[step.name] = true
  end
  local saw_crops = names.center_crop and not names.resize
  return saw_crops and { table.unpack(net.input_shape, 2) } or how.patch
end

---@param size integer[] of the image
---@param trained? integer[]
---@param given? dnn.Pair the user's size for a tile
---@return dnn.Tile[] tiles
---@return integer[] size of each, which is the image's if there is only one
function tiles.of(size, trained, given)
  local is_large = trained and math.max(size[1] / trained[1], size[2] / trained[2]) >= LEAST_TILED
  local tile, list = is_large and trained or size, {}
  if given then tile = options.pair(given) end
  if tile[1] >= size[1] and tile[2] >= size[2] then tile = size end
  for _, row in ipairs(spans(size[1], tile[1])) do
    for _, column in ipairs(spans(size[2], tile[2])) do
      table.insert(list, {
        window = { row.window, column.window },
        from = { row.from, column.from },
        to = { row.to, column.to },
      })
    end
  end
  return list, tile
end

return tiles
