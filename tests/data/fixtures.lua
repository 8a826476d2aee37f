-- Encodes small PNG, JPEG, IDX and gzip files, so that the specs need no stored ones.
local fixtures = {}

function fixtures.crc32(bytes)
  local crc = 0xffffffff
  for i = 1, #bytes do
    crc = crc ~ bytes:byte(i)
    for _ = 1, 8 do
      crc = crc >> 1 ~ (crc & 1) * 0xedb88320
    end
  end
  return crc ~ 0xffffffff
end

local function adler32(bytes)
  local low, high = 1, 0
  for i = 1, #bytes do
    low = (low + bytes:byte(i)) % 65521
    high = (high + low) % 65521
  end
  return high << 16 | low
end

-- One deflate block that compresses nothing.
local function deflate(bytes) return ("<BI2I2"):pack(1, #bytes, 0xffff - #bytes) .. bytes end

function fixtures.gzip(bytes)
  local trailer = ("<I4I4"):pack(fixtures.crc32(bytes), #bytes)
  return "\x1f\x8b\8\0\0\0\0\0\0\3" .. deflate(bytes) .. trailer
end

-- `code` is IDX's for the element type, by default bytes.
function fixtures.idx(shape, bytes, code)
  return (">xxBB" .. ("I4"):rep(#shape)):pack(code or 8, #shape, table.unpack(shape)) .. bytes
end

local PNG_KINDS = { grey = 0, rgb = 2, palette = 3, grey_alpha = 4, rgba = 6 }

local function chunk(name, bytes)
  return (">I4"):pack(#bytes) .. name .. bytes .. (">I4"):pack(fixtures.crc32(name .. bytes))
end

-- `image` lists its rows as bytes, and has `width`, `kind`, and maybe `height`, `depth`, `palette`,
-- and an `exif` orientation.
function fixtures.png(image)
  local rows = "\0" .. table.concat(image, "\0")
  local height, kind = image.height or #image, PNG_KINDS[image.kind]
  return "\x89PNG\r\n\x1a\n"
    .. chunk("IHDR", (">I4I4BBxxx"):pack(image.width, height, image.depth or 8, kind))
    .. (image.palette and chunk("PLTE", image.palette) or "")
    .. chunk("IDAT", "\x78\1" .. deflate(rows) .. (">I4"):pack(adler32(rows)))
    .. (image.exif and chunk("eXIf", fixtures.exif(image.exif, ">"):sub(11)) or "")
    .. chunk("IEND", "")
end

-- A PNG of one colour, which is one number or three.
function fixtures.plain_png(width, height, ...)
  local image = { width = width, kind = select("#", ...) == 1 and "grey" or "rgb" }
  for y = 1, height do
    image[y] = string.char(...):rep(width)
  end
  return fixtures.png(image)
end

function fixtures.segment(marker, bytes) return (">BBI2"):pack(0xff, marker, #bytes + 2) .. bytes end

-- The segment with an EXIF orientation. `order` is "<" or ">".
function fixtures.exif(orientation, order)
  local directory = (order .. "I2I4I2I2I2I4I2xxI4"):pack(42, 8, 1, 0x112, 3, 1, orientation, 0)
  return fixtures.segment(0xe1, "Exif\0\0" .. (order == "<" and "II" or "MM") .. directory)
end

local function binary(number, digits)
  return digits == 0 and "" or binary(number >> 1, digits - 1) .. (number & 1)
end

-- Each block is the length of its change in level, that change, and the code that ends a block.
local function jpeg_scan(rows)
  local bits, levels = "", {}
  for _, row in ipairs(rows) do
    for _, colour in ipairs(row) do
      for c, level in ipairs(colour) do
        local change, length = level - (levels[c] or 128), 0
        while math.abs(change) >> length > 0 do
          length = length + 1
        end
        bits = bits .. binary(length, 4) .. binary(change < 0 and change - 1 or change, length) .. 0
        levels[c] = level
      end
    end
  end
  local function byte(digits) return string.char(tonumber(digits, 2)) end
  return ((bits .. ("1"):rep(-#bits % 8)):gsub(("."):rep(8), byte):gsub("\xff", "\xff\0"))
end

-- A JPEG of flat 8x8 blocks, which decode exactly. `rows[y][x]` lists a block's grey level, its
-- R, G and B, or its four inks. `extra` is more segments.
function fixtures.jpeg(rows, extra)
  local segment, count, components, selectors = fixtures.segment, #rows[1][1], "", ""
  for c = 1, count do
    components, selectors = components .. string.char(c, 0x11, 0), selectors .. string.char(c, 0)
  end
  return "\xff\xd8"
    .. (extra or "")
    .. segment(0xee, "Adobe\0\100\0\0\0\0\0") -- no colour transform
    .. segment(0xdb, "\0" .. ("\8"):rep(64))
    .. segment(0xc0, (">BI2I2B"):pack(8, 8 * #rows, 8 * #rows[1], count) .. components)
    .. segment(0xc4, "\0\0\0\0\9" .. ("\0"):rep(12) .. "\0\1\2\3\4\5\6\7\8")
    .. segment(0xc4, "\x10\1" .. ("\0"):rep(16))
    .. segment(0xda, string.char(count) .. selectors .. "\0\63\0")
    .. jpeg_scan(rows)
    .. "\xff\xd9"
end

-- A TIFF of one row, without compression. Three samples are RGB.
function fixtures.tiff(width, bits, samples, row)
  local tags = {
    { 256, width },
    { 257, 1 },
    { 258, bits },
    { 262, samples == 3 and 2 or 1 },
    { 273, 98 },
    { 277, samples },
    { 279, #row },
  }
  for i, tag in ipairs(tags) do
    tags[i] = ("<I2I2I4I2xx"):pack(tag[1], 3, 1, tag[2])
  end
  return ("<c2I2I4I2"):pack("II", 42, 8, #tags) .. table.concat(tags) .. "\0\0\0\0" .. row
end

local LOSSLESS = "\047\001\000\000\000\015\016\243\191" .. "\255\243\031\014\050\162\255\001\000"

-- A red pixel and a blue one, in the formats that dnnlua does not write.
fixtures.RED_AND_BLUE = {
  TIFF = fixtures.tiff(2, 8, 3, "\255\0\0\0\0\255"),
  PPM = "P6 2 1 255\n\255\0\0\0\0\255",
  BMP = ("<c2I4xxxxI4I4i4i4I2I2"):pack("BM", 62, 54, 40, 2, -1, 1, 24)
    .. ("\0"):rep(24)
    .. "\0\0\255\255\0\0\0\0",
  ["BMP with runs"] = ("<c2I4xxxxI4I4i4i4I2I2I4"):pack("BM", 68, 62, 40, 2, 1, 1, 8, 1)
    .. ("\0"):rep(20)
    .. "\0\0\255\0\255\0\0\0\1\0\1\1\0\1",
  ["Sun raster"] = (">I4I4I4I4I4I4I4I4"):pack(0x59a66a95, 2, 1, 24, 6, 1, 0, 0)
    .. "\0\0\255\255\0\0",
  HDR = "#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 1 +X 2\n\128\0\0\129\0\0\128\129",
  GIF = "GIF89a\2\0\1\0\x80\0\0\255\0\0\0\0\255,\0\0\0\0\2\0\1\0\0\2\2\x44\x0a\0;",
  WebP = ("<c4s4"):pack("RIFF", ("<c8s4"):pack("WEBPVP8L", LOSSLESS)),
}

-- A Radiance HDR of 8 pixels in runs, whose red is 0.25, green 0.5 and blue 1.5.
fixtures.HDR_WITH_RUNS = "#?RGBE\nFORMAT=32-bit_rle_rgbe\n\n-Y 1 +X 8\n"
  .. "\2\2\0\8\136\32\136\64\136\192\136\129"

return fixtures
