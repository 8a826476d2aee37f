-- Scores that hold up, and ways to look at a model.
local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local finetune = require "dnnlua.finetune"
local gpu = require "tests.support.gpu"
local output = require "dnnlua.cli.output"
local scope = require "dnnlua.util.scope"
local shell = require "tests.runner.shell"
local zoo = require "dnnlua.zoo"

local nn = dnn.nn

local box, quiet

local function path(name) return box.folder .. "/" .. name end

local function small_net()
  dnn.seed(1)
  local net =
    nn.Sequential { nn.Conv2d(3, 8, 1), nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(8, 2) }
  net.input_shape, net.class_count = { 3, 8, 8 }, 2
  return net
end

local function fit(given)
  given.model, given.mean, given.std, given.quiet = given.model or small_net(), 128, 64, true
  given.data, given.lr, given.batch_size = given.data or path "list.csv", 0.05, 8
  return finetune(given)
end

-- Ten patients have four images each. Odd images are blue, but the list says so of image 6 too.
setup(function()
  dnn.use "cpu"
  box = Sandbox.new()
  local lines = { "image,patient,label" }
  for i = 1, 40 do
    local colour = dnn.tensor({ 100 + i, 99, i % 2 * 200 }):reshape(3, 1, 1):expand(3, 8, 8)
    dnn.image.save(path(i .. ".png"), colour:to "u8")
    lines[i + 1] = ("%d,p%d,%s"):format(
      i,
      (i - 1) // 4,
      (i % 2 == 1 or i == 6) and "blue" or "=red"
    )
  end
  box:write("list.csv", table.concat(lines, "\n"))
end)
teardown(function() box:remove() end)
before_each(function()
  dnn.use "cpu"
  quiet = scope.set(io, "stderr", io.tmpfile())
end)
after_each(function() local _ <close> = quiet end)

describe("cross-validation", function()
  it("holds out each image once, with its patient, and finds the wrong label", function()
    local _, _, _, pooled = fit { folds = 3, epochs = 5, out = path "folds" }
    local fold_of, count = {}, 0
    for number, fold in box:read("folds/folds-predictions.csv"):gmatch "(%d+)%.png,(%d)," do
      local patient = (number - 1) // 4
      assert.equal(fold_of[patient] or fold, fold)
      fold_of[patient], count = fold, count + 1
    end
    assert.same({ 40, 1, path "6.png" }, { count, #pooled.suspects, pooled.suspects[1].name })
    assert.matches("accuracy 0.97%d*, with a standard deviation of 0.0[34]", tostring(pooled))
    assert.matches("6.png is blue, but got =red", tostring(pooled))
    assert.matches(",'=red,'=red,", box:read "folds/val-predictions.csv")
  end)

  it("gives each fold its share of a rare class", function()
    local labels = {}
    for i = 1, 30 do
      labels[i] = i <= 3 and 1 or 2
    end
    local set = dnn.data.tensors(dnn.zeros(30, 1), labels)
    for _, fold in ipairs(dnn.task.folds(set, 3, { seed = 4 })) do
      assert.same({ 20, 10, 1 }, { #fold.train, #fold.val, fold.val:labels():eq(1):sum():item() })
    end
    assert.error_matches(function() dnn.task.folds(set, 31) end, "31 folds need as many examples")
  end)
end)

describe("a test set", function()
  it("chooses nothing, even if it is the data's own held-out part", function()
    for i = 1, 40 do
      local name = ("parts/%s/%d/%d.png"):format(i > 30 and "test" or "train", i % 2, i)
      box:write(name, box:read(i .. ".png"))
    end
    local lines = { "image,label,split" }
    for i = 1, 40 do
      local split = i > 30 and "test" or "train"
      lines[i + 1] = ("parts/%s/%d/%d.png,%d,%s"):format(split, i % 2, i, i % 2, split)
    end
    dnn.data.create_lmdb(path "parts", path "db")
    local _, _, stored = fit { data = path "db", epochs = 1 }
    assert.same({ 10, "test" }, { stored.samples, stored.per_image[1][1]:match "_(%a+)/" })
    for _, given in ipairs {
      { data = path "parts" },
      { data = path "parts", test = path "parts/test" },
      { data = box:write("parts.csv", table.concat(lines, "\n")) },
    } do
      given.epochs = 1
      local score, _, test = fit(given)
      assert.same({ 10, "train" }, { test.samples, score.per_image[1][1]:match "parts/(%a+)" })
    end
    local score, _, test = fit { data = path "parts", val = path "parts/test", epochs = 1 }
    assert.same({ 10 }, { score.samples, test })
    local both = { data = path "parts/train", val = path "parts/test", test = path "parts/test/" }
    assert.error_matches(function() fit(both) end, "are the same set")
    assert.error_matches(function() fit { test = path "list.csv" } end, "has no test part")
    box:write("copied/1/1.png", box:read "31.png")
    both.test, both.epochs = path "copied", 1
    fit(both)
    io.stderr:seek "set"
    assert.matches("1 of the 1 held%-out .* that choose the weights", io.stderr:read "a")
  end)
end)

describe("a split and the folds", function()
  -- The images 1 and 2, 3 and 4 and so on belong together.
  local function expect_pairs(folder, name_of, content_of, settings)
    for i = 1, 40 do
      local name = ("%s/%d/%s.png"):format(folder, i > 20 and 1 or 0, name_of(i, (i + 1) // 2))
      box:write(name, box:read(content_of(i) .. ".png"))
    end
    local set = dnn.data.open(path(folder), settings)
    local folds = dnn.task.folds(set, 3)
    for _, part in ipairs { folds[1].val, folds[2].val, (set:split { share = 0.5 }) } do
      local indices = part:indices():totable()
      for i = 1, #indices, 2 do
        assert.same({ 1, indices[i] + 1 }, { indices[i] % 2, indices[i + 1] })
      end
    end
  end

  local function itself(i) return i end

  it("keep copies of a file together, and Roboflow's versions of a photo", function()
    expect_pairs("copies", function(i) return 10 + i end, function(i) return i + i % 2 end)
    expect_pairs("versions", function(i, pair) return ("%02d.rf.%02x"):format(pair, i) end, itself)
  end)

  it("keep a folder's images together on request", function()
    local function name_of(i, pair) return ("%02d/%02d"):format(pair, i) end
    expect_pairs("cases", name_of, itself, { group_column = "folder" })
    dnn.data.create_lmdb(path "cases/0", path "cases_db")
    local groups = dnn.data.open(path "cases_db", { group_column = "folder" }).source.groups
    table.sort(groups)
    assert.same({ "01", "01", "02" }, { table.unpack(groups, 1, 3) })
  end)
end)

describe("a score", function()
  it("has a wider interval if the mistakes go by patient", function()
    local lines = { "image,patient,label" }
    for i = 1, 40 do
      lines[i + 1] = ("%d.png,%d,%s"):format(i, (i - 1) // 4, i <= 12 and "a" or "b")
    end
    local list = box:write("alike.csv", table.concat(lines, "\n"))
    local function always_b(x) return x:flatten(2):slice(2, 1, 2) * 0 + dnn.tensor { 0, 1 } end
    local function interval(settings)
      local set = dnn.data.open(list, settings)
      return dnn.evaluate(nn.Sequential { always_b }, set, { intervals = true }).intervals.accuracy
    end
    expect.close({ 0.5457, 0.8193 }, interval { label_column = "label" }, 1e-3)
    expect.close({ 0.3422, 0.9128 }, interval { group_column = "patient" }, 1e-3)
  end)

  it("has curves, and the gap between its probabilities and its accuracy", function()
    local logits = dnn.tensor { { 0, 2 }, { 0, 2 }, { 0, -1 }, { 0, -3 } }
    local score = dnn.evaluate(nn.Identity(), dnn.data.tensors(logits, { 2, 1, 2, 1 }))
    local roc, precision = score.curves[1].lines[1], score.curves[2].lines[1]
    assert.same({ { 0, 0.5, 0.5, 1 }, { 0, 0.5, 1, 1 } }, { roc.x, roc.y })
    assert.same({ 0.5, 0.6667, 0.5 }, precision.y)
    assert.near((2 * 0.8808 - 1 + 0.7311 + 1 - 0.9526) / 4, score.calibration_error, 1e-4)
  end)

  it("takes another set's thresholds, if it is to choose none", function()
    local logits = dnn.tensor { { 0, 1 }, { 0, 2 }, { 0, 3 } }
    local two = dnn.data.tensors(logits, { 1, 2, 2 })
    local score = dnn.evaluate(nn.Identity(), two, { thresholds_from = { threshold = 0.9 } })
    assert.same({ 0.9, 0.75 }, { score.threshold, score.recall_at_threshold })
    local tags = dnn.data.tensors(logits:slice(2, 2), dnn.tensor { { 0 }, { 1 }, { 1 } })
    local given = { task = "multilabel", thresholds_from = { labels = { { threshold = 0.9 } } } }
    assert.near(2 / 3, dnn.evaluate(nn.Identity(), tags, given).labels[1].f1, 1e-6)
  end)

  it("is written as CSV in which text stays text", function()
    local rows = { header = { "a,b", "@x" }, { 'say "hi"', -0.25 }, { "-3", "-2+cmd" } }
    assert.equal('"a,b",\'@x\n"say ""hi""",-0.25\n-3,\'-2+cmd\n', output.csv(rows))
  end)
end)

describe("a head that learns alone", function()
  gpu.it_everywhere(it, "gets from stored features the weights that images give it", function()
    local function head(is_stored)
      local net, set = small_net(), dnn.data.open(path "list.csv")
      net:freeze { except = "4" }
      local run = is_stored and assert(dnn.models.cache_features(net, set, set, { batch_size = 7 }))
        or { train = set, test = set }
      run.net, run.batch_size, run.epochs, run.quiet, run.precision = net, 8, 2, true, "fp32"
      run.optimizer = dnn.optim.SGD(net, { lr = 0.5 })
      dnn.Solver(run):run()
      return net:get("4.weight"):to "cpu"
    end
    expect.close(head(false), head(true), 5e-3)
  end)

  it("has no stored features if they would change", function()
    local net, set = small_net(), dnn.data.open(path "list.csv")
    assert.is_nil(dnn.models.cache_features(net, set, set))
    local cropped = set:subset({ 1, 2 }):augment { dnn.data.augment.random_crop { size = 8 } }
    assert.is_nil(dnn.models.cache_features(net:freeze { except = "4" }, cropped, set))
  end)

  it("leaves a whole model, with mirrored images too", function()
    fit { head_only = true, crop = false, epochs = 5, out = path "head" }
    local top = dnn.task.predict(dnn.models.load(path "head"), { path "1.png" })[1].top
    assert.equal("blue", top[1].class)
  end)
end)

describe("a family's recipe", function()
  it("decays less from block to block in a deeper net, and can be set on a model", function()
    local function vit(depth)
      return zoo.build("vit_tiny_patch16_224", { depth = depth, embed_dim = 6, img_size = 16 })
    end
    local usual, deep = dnn.models.recipe(vit(12)), dnn.models.recipe(vit(24))
    assert.near(usual.layer_decay, deep.layer_decay ^ 2, 0.02)
    assert.equal(0.2, dnn.models.set_drop_path(vit(3), 0.4):get("blocks.1.drop_path").p)
    assert.error_matches(function() dnn.models.set_drop_path(small_net(), 0.1) end, "residual")
  end)
end)

describe("dnnlua predict", function()
  -- The net's first class is red on the left, and its second is blue.
  setup(function()
    local weigh = nn.define("Weigh", {
      forward = function(_, x) return x * dnn.range(8, 1, -1) end,
    })
    local net = nn.Sequential { weigh(), nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3, 2) }
    net:get("4.weight"):copy_(dnn.tensor { { 1, 0, 0 }, { 0, 0, 1 } })
    net:get("4.bias"):zero_()
    net.input_shape, net.class_count, net.classes = { 3, 8, 8 }, 2, { "red", "blue" }
    dnn.models.save(net, path "sides.safetensors")
    local pixels = dnn.zeros(3, 8, 8)
    pixels[{ 1, {}, { 1, 2 } }]:fill_(255)
    pixels[{ 3, {}, { 7, 8 } }]:fill_(255)
    dnn.image.save(path "sides.png", pixels:to "u8")
  end)

  local function predict(...)
    return box:run { shell.dnnlua, "--cpu", "predict", "--model", "sides.safetensors", ... }
  end

  it("averages over flips, and saves a row of features for each result", function()
    local run = predict("sides.png", "list.csv", "1.png", "--tta", "--embeddings", "rows.npy")
    assert.same({ 1, "sides.png: red 0.500, blue 0.500" }, { run.status, run.out:match "[^\n]*" })
    local rows = dnn.load(path "rows.npy")
    assert.equal(2, #rows)
    expect.close({ 9 / 8, 0, 9 / 8 }, rows[1]:totable(), 1e-5)
  end)

  it("draws where the grounds for a class are", function()
    local function glow(...)
      assert.equal(0, predict("sides.png", "--explain", "--out", "why.png", ...).status)
      return dnn.image.load(path "why.png")[{ 1, 1 }]:to("f32"):argmax():item()
    end
    assert.same({ 1, 7 }, { glow(), glow("--class", "blue") })
  end)
end)
