-- pictures.lua FOLDER: draws the manual's pictures of augmentations and of each task's predictions.
-- The scene is drawn here too, so the pictures need nobody's permission.
local dnn = require "dnnlua"
local finetune = require "dnnlua.finetune"

local aug, folder = dnn.data.augment, assert(arg[1], "usage: dnnlua pictures.lua FOLDER")
local TILE, GAP, WINDOW = 128, 6, 32
local CLASSES = { "house", "tree" }

dnn.use "cpu"
dnn.seed(1)

---A landscape with houses and trees.
---@param height integer
---@param width integer
---@param things { class: integer, x: number, y: number, size: number }[] in pixels
---@return dnn.Tensor pixels u8 [3, H, W]
---@return dnn.Tensor mask u8 [1, H, W], with 0 for the landscape
local function scene(height, width, things)
  local y = dnn.range(1, height):to("f32"):reshape(1, -1, 1):expand(1, height, width)
  local x = dnn.range(1, width):to("f32"):reshape(1, 1, -1):expand(1, height, width)
  local function colour(...) return dnn.tensor({ ... }):to("f32"):reshape(3, 1, 1) end
  local pixels = colour(110, 170, 235) + y / height * 90
  local mask, class = dnn.zeros(1, height, width), 0
  local function paint(inside, ...)
    pixels, mask = inside:where(colour(...), pixels), inside:where(class, mask)
  end
  paint(((x - 0.15 * width) ^ 2 + (y - 0.15 * height) ^ 2):lt((0.08 * height) ^ 2), 255, 220, 70)
  paint(y:gt(height * (0.4 + 0.05 * (x * (7 / width)):sin())), 165, 200, 110)
  for _, thing in ipairs(things) do
    class = thing.class
    local u, v = (x - thing.x) / thing.size, (y - thing.y) / thing.size
    local function block(left, top, right, bottom)
      return u:gt(left) * u:lt(right) * v:gt(top) * v:lt(bottom)
    end
    if CLASSES[thing.class] == "house" then
      paint(block(-0.4, -0.1, 0.4, 0.5), 245, 235, 215)
      paint(v:lt(-0.1) * (v + 0.5):gt(0.8 * u:abs()), 195, 70, 55)
      paint(block(0.05, 0.15, 0.25, 0.5), 110, 70, 45)
      paint(block(-0.28, 0.05, -0.1, 0.23), 90, 140, 200)
    else
      paint(block(-0.06, 0, 0.06, 0.5), 110, 70, 45)
      paint((u ^ 2 + (v + 0.15) ^ 2):lt(0.35 ^ 2), 40, 120, 60)
    end
  end
  return pixels:clamp(0, 255):to "u8", mask:to "u8"
end

---@param tiles dnn.Tensor[] u8 [3, H, W], all of one height
---@param columns integer
---@return dnn.Tensor
local function sheet(tiles, columns)
  local _, height, width = table.unpack(tiles[1].shape)
  local rows = -(-#tiles // columns)
  local shape = { 3, rows * (height + GAP) - GAP, columns * (width + GAP) - GAP }
  local all = dnn.full(shape, 255, { dtype = "u8" })
  for i, tile in ipairs(tiles) do
    local top, left = (i - 1) // columns * (height + GAP), (i - 1) % columns * (width + GAP)
    all:slice(2, top + 1, top + height):slice(3, left + 1, left + width):copy_(tile)
  end
  return all
end

---@param x dnn.Tensor one input, which is normalised about middle grey
---@return dnn.Tensor
local function as_bytes(x) return (x + 128.5):clamp(0, 255):to "u8" end

local THINGS =
  { { class = 1, x = 150, y = 150, size = 100 }, { class = 2, x = 55, y = 170, size = 90 } }
local picture = scene(256, 256, THINGS)

local function draw_augmentations()
  local other = (scene(256, 256, { { class = 2, x = 128, y = 128, size = 160 } }) * 0.5):to "u8"
  local set, tiles = dnn.data.tensors(dnn.stack { picture, other }, { 1, 2 }), {}
  for i, step in ipairs {
    aug.resize { size = TILE },
    aug.random_resized_crop { size = TILE, area = { 0.3, 0.3 } },
    aug.flip { probability = 1 },
    aug.rotate { degrees = { 20, 20 } },
    aug.jitter { share = 0.3 },
    aug.color_jitter { brightness = 0.3, saturation = 0.5, hue = 0.3 },
    aug.hsv { hue = 0.1, saturation = 2, exposure = 1.5 },
    aug.erase { probability = 1, area = { 0.15, 0.15 } },
    aug.mixup { alpha = 100 },
    aug.cutmix { alpha = 100 },
  } do
    set:augment({ step, aug.resize { size = TILE } }):normalize { mean = 128 }
    tiles[i] = as_bytes(set:batches { size = 2, seed = 3 }()[1])
  end
  dnn.image.save(folder .. "/augmentations.png", sheet(tiles, 5))
end

---@param path string
---@param things table[]
---@param side integer of their scene
local function write_boxes(path, things, side)
  local labels <close> = assert(io.open(path, "w"))
  for _, thing in ipairs(things) do
    local width = thing.size * (CLASSES[thing.class] == "tree" and 0.7 or 1)
    local line = "%d %f %f %f %f\n"
    labels:write(
      line:format(thing.class - 1, thing.x / side, thing.y / side, width / side, thing.size / side)
    )
  end
end

---@param scratch string a folder
local function draw_boxes(scratch)
  dnn.image.save(scratch .. "/scene.png", picture)
  write_boxes(scratch .. "/scene.txt", THINGS, 256)
  local set, tiles = dnn.data.boxes(scratch, { classes = CLASSES }), {}
  for i, steps in ipairs {
    {},
    { aug.flip { probability = 1 }, aug.random_crop { size = 170 } },
    { aug.rotate { degrees = { 20, 20 } } },
  } do
    table.insert(steps, aug.resize { size = 220 })
    local x, boxes = set:augment(steps):normalize({ mean = 128 }):batches { size = 1 }()
    local found = {}
    for _, row in ipairs(assert(boxes)[1]:totable()) do
      local class = math.tointeger(row[1])
      local box =
        { class = class, name = CLASSES[class], x = row[2], y = row[3], w = row[4], h = row[5] }
      if box.name then table.insert(found, box) end
    end
    tiles[i] = dnn.detection.draw(as_bytes(assert(x)[1]), found)
  end
  dnn.image.save(folder .. "/boxes.png", sheet(tiles, 3))
end

---Trains a small net on windows of the scene, and lets `dnnlua predict` look for its trees.
---@param scratch string a folder
local function draw_heat_map(scratch)
  local things, windows, labels = {}, {}, {}
  for i, x in ipairs { 35, 80, 135, 180, 235, 295 } do
    things[i] = { class = i % 3 == 2 and 1 or 2, x = x, y = 115 + i * 47 % 80, size = 40 }
  end
  local wide = scene(220, 330, things)
  for top = 1, 220 - WINDOW, 6 do
    for left = 1, 330 - WINDOW, 6 do
      local label = 1
      for _, thing in ipairs(things) do
        local distance = math.max(math.abs(left + 16 - thing.x), math.abs(top + 22 - thing.y))
        if CLASSES[thing.class] == "tree" and distance < 16 then label = 2 end
      end
      table.insert(windows, wide:slice(2, top, top + WINDOW - 1):slice(3, left, left + WINDOW - 1))
      table.insert(labels, label)
    end
  end
  local nn = dnn.nn
  local net =
    nn.Sequential { nn.AvgPool2d(4), nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 2) }
  local set = dnn.data.tensors(dnn.stack(windows), labels, { classes = { "other", "tree" } })
  dnn
    .Solver({
      net = net,
      train = set:normalize(set:statistics()),
      optimizer = dnn.optim.AdamW(net, { lr = 0.003 }),
      batch_size = 64,
      epochs = 20,
      out = scratch .. "/run",
      quiet = true,
    })
    :run()
  dnn.image.save(scratch .. "/wide.png", wide)
  local command =
    "'%s' --cpu predict --model '%s/run' '%s/wide.png' --stride 4 --heat-map '%s/heat.png'"
  assert(os.execute(command:format(arg[-1], scratch, scratch, scratch)))
  dnn.image.save(
    folder .. "/heat_map.png",
    sheet({ wide, dnn.image.load(scratch .. "/heat.png") }, 2)
  )
end

---Trains a small model for masks and one for boxes, and shows them on new scenes.
---@param root string a new folder
local function draw_predictions(root)
  local SIDE, TRAINED, nn = 224, 48, dnn.nn
  assert(os.execute(("mkdir -p '%s/images' '%s/masks' '%s/new'"):format(root, root, root)))
  local scenes, masks = {}, {}
  for i = 1, TRAINED + 3 do
    local things = {}
    for place = 1, 3 do
      local class, x, y, size = table.unpack(dnn.rand(4):totable())
      things[place] = {
        class = class < 0.5 and 1 or 2,
        x = 70 * place - 36 + 14 * x,
        y = 100 + 80 * y,
        size = 44 + 26 * size,
      }
    end
    scenes[i], masks[i] = scene(SIDE, SIDE, things)
    dnn.image.save(("%s/%s/%d.png"):format(root, i > TRAINED and "new" or "images", i), scenes[i])
    dnn.image.save(("%s/masks/%d.png"):format(root, i), masks[i])
    write_boxes(("%s/images/%d.txt"):format(root, i), things, SIDE)
  end
  local function fit(task, classes)
    local net = nn.Sequential()
    for level = 1, 4 do
      local conv = nn.Conv2d(level == 1 and 3 or 16, 16, 3, { stride = 2, pad = 1 })
      net:add { conv, nn.BatchNorm(16), nn.ReLU() }
    end
    net.input_shape = { 3, SIDE, SIDE }
    local given = {
      model = net,
      data = root,
      task = task,
      classes = classes,
      size = 64,
      epochs = 20,
      quiet = true,
    }
    return select(2, finetune(given))
  end
  local names, last = { "background", table.unpack(CLASSES) }, TRAINED + 1
  local found =
    dnn.segmentation.segment(fit("segment", names), ("%s/new/%d.png"):format(root, last))
  local tiles = { scenes[last] }
  for _, mask in ipairs { masks[last][1] + 1, found } do
    table.insert(tiles, dnn.segmentation.overlay(scenes[last], mask, names))
  end
  dnn.image.save(folder .. "/masks.png", sheet(tiles, 3))
  local detector = fit("detect", CLASSES)
  for i = 1, 3 do
    local path = ("%s/new/%d.png"):format(root, TRAINED + i)
    tiles[i] = dnn.detection.draw(scenes[TRAINED + i], dnn.detection.detect(detector, path))
  end
  dnn.image.save(folder .. "/detections.png", sheet(tiles, 3))
end

---@param pixels dnn.Tensor
---@param text string
---@return dnn.Tensor copy with that caption
local function captioned(pixels, text)
  local frame = { class = 1, name = text, x = 0.5, y = 0.5, w = 1, h = 1 } --[[@as table]]
  return dnn.detection.draw(pixels, { frame })
end

---Trains a small model for several labels and one for a number, and shows them on new scenes.
---@param root string a new folder
local function draw_labels_and_numbers(root)
  local SIDE, TRAINED, nn = 224, 400, dnn.nn
  assert(os.execute(("mkdir -p '%s'"):format(root)))
  local SHOWN, lines = { { 2, 0, 2 }, { 1, 2, 0 }, { 0, 1, 1 } }, { "image,things,trees" }
  for i = 1, TRAINED + #SHOWN do
    local classes, things = SHOWN[i - TRAINED] or dnn.randint(0, 2, { 3 }):totable(), {}
    local names, trees = {}, 0
    for place, class in ipairs(classes) do
      local y, size = table.unpack(dnn.rand(2):totable())
      if CLASSES[class] then
        table.insert(
          things,
          { class = class, x = 70 * place - 28, y = 100 + 80 * y, size = 50 + 16 * size }
        )
        table.insert(names, CLASSES[class])
      end
      if CLASSES[class] == "tree" then trees = trees + 1 end
    end
    dnn.image.save(("%s/%d.png"):format(root, i), (scene(SIDE, SIDE, things)))
    if i <= TRAINED then lines[i + 1] = ("%d,%s,%d"):format(i, table.concat(names, "|"), trees) end
  end
  local list <close> = assert(io.open(root .. "/list.csv", "w"))
  list:write(table.concat(lines, "\n")):flush()
  local function show(task, column, name)
    local net = nn.Sequential()
    for level = 1, 3 do
      local conv =
        nn.Conv2d(level == 1 and 3 or 24, 24, 3, { stride = level < 3 and 2 or 1, pad = 1 })
      net:add { conv, nn.BatchNorm(24), nn.ReLU() }
    end
    net:add({ nn.GlobalAvgPool(), nn.Flatten() }):add(nn.Linear(24, 1))
    net.input_shape = { 3, 56, 56 }
    local given = { model = net, data = root .. "/list.csv", task = task, label_column = column }
    given.crop, given.epochs, given.lr, given.quiet = false, 15, 0.01, true
    finetune(given)
    local tiles = {}
    for i in ipairs(SHOWN) do
      local path = ("%s/%d.png"):format(root, TRAINED + i)
      tiles[i] = captioned(dnn.image.load(path), tostring(dnn.task.predict(net, { path })[1]))
    end
    dnn.image.save(("%s/%s.png"):format(folder, name), sheet(tiles, 3))
    return net
  end
  show("regress", "trees", "numbers")
  local net, path = show("multilabel", "things", "labels"), ("%s/%d.png"):format(root, TRAINED + 2)
  local tiles = { dnn.image.load(path) }
  for label, name in ipairs(CLASSES) do
    dnn.task.explain(net, path, root .. "/why.png", { output = label })
    tiles[label + 1] = captioned(dnn.image.load(root .. "/why.png", { size = SIDE }), name)
  end
  dnn.image.save(folder .. "/explain.png", sheet(tiles, 3))
end

local scratch = assert(io.popen "mktemp -d"):read "l"
draw_augmentations()
draw_boxes(scratch)
draw_heat_map(scratch)
draw_predictions(scratch .. "/scenes")
draw_labels_and_numbers(scratch .. "/lists")
os.execute(("rm -r '%s'"):format(scratch))
