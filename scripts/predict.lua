-- Prints what a model of any task makes of images, or paints where a class is in a large one.
local arguments = require "dnnlua.cli.arguments"
local dnn = require "dnnlua"
local lfs = require "lfs"
local output = require "dnnlua.cli.output"

local OPTIONS = {
  { "images", "string", argument = "+", help = "image files, or folders with them at any depth" },
  arguments.MODEL,
  { "json", "boolean", help = "print a line of JSON for each image" },
  { "top", "count", 5, help = "how many classes to print" },
  { "batch", "count", 32, help = "the most images to run in one batch" },
  {
    "threshold",
    "fraction",
    help = "boxes count above this (default: 0.25), labels (0.5), or the second of two classes",
  },
  { "tta", "boolean", help = "average over each image and its mirror image" },
  { "embeddings", "string", help = "save the features as this .npy, with a row for each result" },
  { "explain", "boolean", help = "draw what the model has looked at" },
  { "out", "string", help = "where pictures go (default: predictions.jpg, or predictions/)" },
  {
    "heat_map",
    "string",
    excludes = "top threshold tta embeddings explain out",
    help = "slide a window over one large image, and save a picture as this PNG",
  },
  {
    "class",
    "string",
    help = "the class to explain or paint (default: the likeliest; to paint, the second of two)",
  },
  {
    "window",
    "size",
    help = "its size, or a mask's tiles', as SIDE or WIDTHxHEIGHT (default: as in training)",
  },
  { "stride", "size", needs = "heat_map", help = "likewise (default: half the window)" },
}

---@param format string
---@param ... any
local function fail(format, ...) error(format:format(...), 0) end

---@param path string
---@return boolean
local function is_folder(path) return lfs.attributes(path, "mode") == "directory" end

---@param places string[] files and folders
---@return string[] paths
local function find_images(places)
  local paths = {}
  for _, place in ipairs(places) do
    local found = is_folder(place) and dnn.image.find(place) or { place }
    if #found == 0 then fail("%s holds no images", place) end
    table.move(found, 1, #found, #paths + 1, paths)
  end
  return paths
end

-- Heat maps

---@param flags table
---@param usage dnn.cli.Usage
local function check_heat_map(flags, usage)
  local out, image = flags.heat_map, flags.images[1]
  if flags.images[2] or is_folder(image) then
    usage:error "--heat-map takes one image"
  elseif not out:lower():find "%.png$" or arguments.same_file(out, image) then
    usage:error "--heat-map must name a .png other than the image"
  end
end

---@param classes string[]
---@param name string
---@return integer?
local function label_of(classes, name)
  for label, class in ipairs(classes) do
    if class == name then return label end
  end
  fail('the model has no class "%s"; did you mean "%s"?', name, arguments.nearest(name, classes))
end

---@param classifier dnn.Classifier
---@param path string
---@param flags table
local function paint_class(classifier, path, flags)
  local classes = classifier.classes
  local label = flags.class and label_of(classes, flags.class)
  if not label and #classes == 2 then label = 2 end
  local map = classifier:heat_map(path, { window = flags.window, stride = flags.stride })
  label = label or map.probabilities:max({ 1, 2 }):argmax():item() --[[@as integer]]
  map:save(label, flags.heat_map)
  local grid = map.probabilities:select(3, label)
  if flags.json then
    return print(output.json {
      file = output.json_path(path),
      class = classes[label],
      heat_map = flags.heat_map,
      window = map.window,
      tops = map.tops,
      lefts = map.lefts,
      probabilities = grid:totable(),
    })
  end
  local peak = ("%s, up to %.3f"):format(classes[label], grid:max():item())
  local windows = ("%d windows of %dx%d"):format(grid:numel(), map.window[2], map.window[1])
  print(("%s: %s in %s; see %s"):format(path, peak, windows, flags.heat_map))
end

-- Pictures

---@param path string
---@return string key that all paths to one file share
local function identity(path)
  if not lfs.attributes(path) then return path end
  return lfs.attributes(path, "dev") .. ":" .. lfs.attributes(path, "ino")
end

---Where each image's pictures go. None takes the place of an image, or of another picture.
---@param paths string[]
---@param out string a picture, or a folder for them
---@param endings string[] of the names of an image's pictures
---@return string[][]
local function picture_paths(paths, out, endings)
  local is_picture = out:find "%.%a%a%a%a?$" and not is_folder(out)
  if is_picture and paths[2] then fail "for several images, --out must be a folder" end
  local all, is_taken, is_input = {}, {}, {}
  for _, path in ipairs(paths) do
    is_input[identity(path)] = true
  end
  local counts = {}
  for i, path in ipairs(paths) do
    local stem = is_picture and out or out:gsub("/*$", "/", 1) .. path:match "[^/]*$"
    stem, all[i] = stem:gsub("%.%w+$", ""), {}
    local name = stem
    while is_taken[name] do
      counts[stem] = (counts[stem] or 1) + 1
      name = stem .. "-" .. counts[stem]
    end
    for k, ending in ipairs(endings) do
      local picture = is_picture and k == 1 and out or name .. ending
      if is_input[identity(picture)] then
        fail("%s is one of the images; choose another --out", picture)
      end
      all[i][k], is_taken[name], is_taken[picture:gsub("%.%w+$", "")] = picture, true, true
    end
  end
  return all
end

---Chooses the pictures' paths, and sets aside what is there unless the user has named that file.
---@param paths string[]
---@param flags table
---@param endings string[]
---@return string[][]
local function place_pictures(paths, flags, endings)
  local usual = paths[2] and "predictions" or "predictions" .. endings[1]
  local all, unnamed = picture_paths(paths, flags.out or usual, endings), {}
  for _, pictures in ipairs(all) do
    for _, picture in ipairs(pictures) do
      if picture ~= flags.out then table.insert(unnamed, picture) end
    end
  end
  output.set_aside(unnamed, flags.out or "predictions")
  return all
end

---@param model dnn.Model
---@param flags table
---@return string[]? endings of the pictures that each image gets, if it gets any
---@return fun(prediction: table, path: string, pictures: string[])? draw
local function choose_drawing(model, flags)
  local task = dnn.task.of(model)
  if not flags.explain then return task.pictures, task.draw end
  local label = flags.class and label_of(dnn.models.classifier(model).classes, flags.class)
  local function explain(_, path, pictures)
    dnn.task.explain(model, path, pictures[1], { output = label })
  end
  return { ".jpg" }, explain
end

-- Predictions

---@param path string
---@param prediction table
---@param pictures string[]
---@param flags table
local function print_one(path, prediction, pictures, flags)
  local fields = { picture = pictures[#pictures], pictures = pictures[2] and pictures }
  for name, value in pairs(prediction) do
    if not dnn.is_tensor(value) then fields[name] = value end
  end
  if flags.json then
    fields.file = output.json_path(path)
    return print(output.json(fields))
  end
  local text = (getmetatable(prediction) or {}).__tostring and tostring(prediction)
  local first, rest = (text or output.json(fields)):match "^([^\n]*)(.*)"
  if pictures[1] then first = first .. "; see " .. table.concat(pictures, " and ") end
  print(path .. ": " .. first .. rest)
end

---Prints each image's result. One that cannot be read is named, and fails the command at its end.
---@param model dnn.Model
---@param paths string[]
---@param flags table
local function print_all(model, paths, flags)
  local endings, draw = choose_drawing(model, flags)
  local pictures = endings and place_pictures(paths, flags, endings) or {}
  local predictor = dnn.task.predictor(model, {
    batch_size = flags.batch,
    top = flags.top,
    threshold = flags.threshold,
    tta = flags.tta,
    window = flags.window,
    embeddings = flags.embeddings ~= nil,
  })
  local count, printed, embeddings = 0, 0, {}
  predictor:each_file(paths, function(path, prediction, problem)
    count = count + 1
    if not prediction then return output.tell("%s", problem) end
    if draw then
      output.make_folder(pictures[count][1]:match "^(.+)/" or ".")
      if not output.try(draw, prediction, path, pictures[count]) then return end
    end
    print_one(path, prediction, pictures[count] or {}, flags)
    printed = printed + 1
    embeddings[printed] = prediction.embedding and prediction.embedding:tobytes()
  end)
  if embeddings[1] then
    local shape, bytes = { printed, #embeddings[1] // 4 }, table.concat(embeddings)
    dnn.save(flags.embeddings, dnn.from_bytes(bytes, shape, { device = "cpu" }))
  end
  if printed < #paths then
    local message = draw and "%d of %d images failed" or "%d of %d images could not be read"
    fail(message, #paths - printed, #paths)
  end
end

---Refuses the flags that would do nothing for this model.
---@param model dnn.Model
---@param flags table
---@param usage dnn.cli.Usage
local function check_flags(model, flags, usage)
  local task = dnn.task.of(model)
  local why = ("is not for a model whose task is %s"):format(task.name)
  for name in ("top threshold tta embeddings explain"):gmatch "%S+" do
    if not (" " .. task.predict_options .. " "):find(" " .. name .. " ") then
      usage:refuse(name, why)
    end
  end
  if not (flags.heat_map or task.predict_options:find "window") then
    usage:refuse("window", "needs --heat-map, or a model that gives masks")
  end
  if task.pictures then
    usage:refuse("heat_map", why)
  elseif not flags.explain then
    usage:refuse("out", "is for pictures, which this model gives only with --explain")
  end
  local gives_features = flags.embeddings and not (model.class_count or flags.explain)
  if task.name ~= "classify" or gives_features then return end
  if #dnn.models.classifier(model).classes ~= 2 then
    usage:refuse("threshold", "is for boxes, for several labels, and for models of two classes")
  end
end

---@param flags table
---@param usage dnn.cli.Usage
local function predict(flags, usage)
  if flags.heat_map then
    check_heat_map(flags, usage)
  elseif not flags.explain then
    usage:refuse("class", "goes with --heat-map or --explain")
  end
  if flags.embeddings and not flags.embeddings:lower():find "%.npy$" then
    usage:error "--embeddings must name a .npy file"
  end
  local paths = find_images(flags.images)
  if arguments.lacks_weights(flags) then
    fail("%s has no weights; give --weights, or a name such as timm/resnet18.a1_in1k", flags.model)
  end
  local model = arguments.load_model(flags, true)
  check_flags(model, flags, usage)
  if not flags.heat_map then return print_all(model, paths, flags) end
  paint_class(dnn.models.classifier(model, { batch_size = flags.batch }), paths[1], flags)
end

return arguments.main({
  name = "predict",
  description = "Prints each image's classes, labels, numbers or boxes, or draws its mask.",
  options = OPTIONS,
  run = predict,
}, ...)
