-- DRML's region layer, which cuts images into tiles and puts them together again. The fork's own
-- indices mix up the samples of a batch; these layers do what it does to a batch of one.
local errors = require "dnnlua.util.errors"
local log = require "dnnlua.interop.caffe.log"
local message = require "dnnlua.util.protobuf.message"
local rearrange = require "dnnlua.ops.rearrange"
local shapes = require "dnnlua.graph.shape"

---@type table<string, dnn.caffe.LayerType>
local types = {}

local CORNERS = message.list(message.whole())

---@param param dnn.proto.Message
---@param count integer of tiles
---@param shape dnn.Shape of a bottom
local function expect_corners(param, count, shape)
  if #shape ~= 4 then
    errors.raise("it needs images, N x C x H x W, and got %s", log.shape(shape))
  elseif #param.xcoord < count or #param.ycoord < count then
    message.reject(param, "xcoord", "give an xcoord and a ycoord for each of %d tiles", count)
  end
end

types.Box = {
  fields = {
    box_param = {
      width = message.count(),
      height = message.count(),
      xcoord = CORNERS,
      ycoord = CORNERS,
    },
  },
  build = function(layer, shape)
    local param, count = layer.box_param, #layer.top
    local height, width = message.need(param, "height"), message.need(param, "width")
    expect_corners(param, count, shape)
    for i = 1, count do
      if param.ycoord[i] + height > shape[3] or param.xcoord[i] + width > shape[4] then
        errors.raise('the tile "%s" reaches past the bottom, %s', layer.top[i], log.shape(shape))
      end
    end
    return function(x)
      local tiles = {}
      for i = 1, count do
        local top, left = param.ycoord[i], param.xcoord[i]
        tiles[i] = x:slice(3, top + 1, top + height):slice(4, left + 1, left + width)
      end
      return table.unpack(tiles)
    end
  end,
}

---@param param dnn.proto.Message
---@param count integer of tiles
---@param shape dnn.Shape of each
---@return integer[][] grid the number of the tile in each row and column
local function lay_out(param, count, shape)
  local side, at, grid = math.ceil(math.sqrt(count)), {}, {}
  for i = 1, count do
    at[("%d %d"):format(param.ycoord[i], param.xcoord[i])] = i
  end
  for row = 1, side do
    grid[row] = {}
    for column = 1, side do
      local top, left = (row - 1) * shape[3], (column - 1) * shape[4]
      local problem = "its tiles must fill a square grid, and none has xcoord %d and ycoord %d"
      grid[row][column] = at[("%d %d"):format(top, left)]
        or message.reject(param, "xcoord", problem, left, top)
    end
  end
  return grid
end

types.Splice = {
  fields = { splice_param = { xcoord = CORNERS, ycoord = CORNERS } },
  bottoms = { 1, math.maxinteger },
  build = function(layer, shape, ...)
    expect_corners(layer.splice_param, #layer.bottom, shape)
    for _, other in ipairs { ... } do
      if not shapes.equal(shape, other) then
        errors.raise("its bottoms differ in shape: %s and %s", log.shape(shape), log.shape(other))
      end
    end
    local grid = lay_out(layer.splice_param, #layer.bottom, shape)
    return function(...)
      local tiles, rows = { ... }, {}
      for row, numbers in ipairs(grid) do
        local own = {}
        for column, number in ipairs(numbers) do
          own[column] = tiles[number]
        end
        rows[row] = rearrange.cat(own, 4)
      end
      return rearrange.cat(rows, 3)
    end
  end,
}

return types
