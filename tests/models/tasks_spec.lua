-- Tasks: one of a user's own, several labels, and numbers.
local Sandbox = require "tests.runner.sandbox"
local dkjson = require "dkjson"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local finetune = require "dnnlua.finetune"
local scope = require "dnnlua.util.scope"
local shell = require "tests.runner.shell"
local nn = dnn.nn

describe("a task", function()
  local box, quiet

  -- Image i is as red as i is large, and blue if i is odd.
  setup(function()
    dnn.use "cpu"
    box = Sandbox.new()
    local tags, numbers = { "file,tags" }, { "id;file;redness;blue" }
    for i = 1, 40 do
      local colour = dnn.tensor({ 6 * i, 99, i % 2 * 200 }):reshape(3, 1, 1):expand(3, 8, 8)
      dnn.image.save(("%s/%d.png"):format(box.folder, i), colour:to "u8")
      tags[i + 1] = ("%d.png,%s%s"):format(
        i,
        i > 20 and "dark red|" or "",
        i % 2 == 1 and "blue" or ""
      )
      numbers[i + 1] = ("%d;%d.png;%d,5;%d"):format(i, i, 5000 + 100 * i, i % 2)
    end
    box:write("tags.csv", table.concat(tags, "\r\n"))
    box:write("numbers.csv", table.concat(numbers, "\n"))
  end)
  teardown(function() box:remove() end)
  before_each(function()
    dnn.use "cpu"
    quiet = scope.set(io, "stderr", io.tmpfile())
  end)
  after_each(function() local _ <close> = quiet end)

  local function path(name) return box.folder .. "/" .. name end

  local function fit(given, model)
    if not model then
      model =
        nn.Sequential { nn.Conv2d(3, 8, 1), nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(8, 5) }
      model.input_shape, model.class_count = { 3, 8, 8 }, 5
    end
    given.model, given.mean, given.std, given.quiet = model, 128, 64, true
    given.lr, given.batch_size, given.epochs, given.val_share =
      0.02, 8, given.epochs or 25, not given.val and 0.25 or nil
    return finetune(given)
  end

  local function predict(...)
    local outcome = box:run { shell.dnnlua, "--cpu", "predict", "--model", ... }
    assert.equal(0, outcome.status, outcome.err)
    return outcome.out
  end

  it("of the user's trains, scores, chooses the best and predicts from the model's file", function()
    local task = dnn.task.define("redness", {
      targets = "numbers",
      loss = function(output, target) return (output - target / 9000):abs():mean() end,
      measure = function(output, target) return (output * 9000 - target):abs() end,
      score = function(rows) return { worst = rows:max():item() } end,
      metric = "worst",
      better = "lower",
      read = function(row, context) return { [context.classes[1]] = 9000 * row:item() } end,
    })
    local set = dnn.data.open(path "numbers.csv", { targets = "numbers", label_column = "redness" })
    local net = nn.Sequential { nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3, 1) }
    local optimizer = dnn.optim.Adam(net, { lr = dnn.schedule.cosine(0.1) })
    local settings = { net = net, train = set, test = set, optimizer = optimizer, task = task }
    settings.batch_size, settings.epochs, settings.keep = 8, 20, "best"
    settings.out, settings.quiet = path "own", true
    local result, model = dnn.Solver(settings):run(), dnn.models.load(path "own")
    assert.equal(task, dnn.task.of(model))
    assert.near(result.worst, dnn.evaluate(model, path "numbers.csv").worst, 0.01)
    assert.near(7000, dnn.task.predict(model, { path "20.png" })[1].redness, 100)
    local outcome = box:run { shell.dnnlua, "--cpu", "predict", "--model", "own", "20.png" }
    expect.contains(outcome.err, 'there is no task "redness"')
    expect.fails(
      "is one of dnnlua's own tasks",
      dnn.task.define,
      "classify",
      { targets = "label", loss = print }
    )
  end)

  it("of several labels is fine-tuned from joined labels, and predicts by sigmoids", function()
    local score = fit { data = path "tags.csv", task = "multilabel", out = path "tags" }
    assert.same(
      { 1, "blue", "dark red" },
      { score.mean_ap, score.labels[1].name, score.labels[2].name }
    )
    local labels = dkjson.decode(predict("tags", "39.png", "--json")).labels
    assert.is_true(labels[2].probability > 0.9)
    assert.equal("blue", dkjson.decode(box:read "tags/details.json").test.tables.labels[1].name)
    assert.equal("2.png: no label\n", predict("tags", "2.png"))
    assert.equal(40, dnn.evaluate(dnn.models.load(path "tags"), path "tags.csv").samples)
  end)

  it("of several labels takes tied scores together, as scikit-learn does", function()
    local logits = dnn.tensor { { 3, 0 }, { 1, 0 }, { 1, 0 }, { 0, 0 }, { -1, 0 } }
    local targets = dnn.tensor { { 1, 0 }, { 0, 0 }, { 1, 0 }, { 0, 0 }, { 1, 0 } }
    local score =
      dnn.evaluate(nn.Identity(), dnn.data.tensors(logits, targets), { task = "multilabel" })
    assert.near((1 + 2 / 3 + 3 / 5) / 3, score.mean_ap, 1e-9)
    assert.near(3.5 / 6, score.mean_auc, 1e-9)
    assert.same({ 0.75, { name = "2", count = 0 } }, { score.labels[1].f1, score.labels[2] })
    assert.same({ index = 5, text = "has 1, but got 0.27" }, score.worst[2])
  end)

  it("of numbers is fine-tuned in the user's units, and can be fitted to another task", function()
    local columns = { "redness", "blue" }
    expect.fails(
      "3 columns that could be the targets",
      fit,
      { data = path "numbers.csv", task = "regress" }
    )
    local score =
      fit { data = path "numbers.csv", task = "regress", label_column = columns, out = path "fit" }
    assert.is_true(score.r2 > 0.99 and score.columns[1].mae < 100)
    local values = dkjson.decode(predict("fit", "21.png", "--json")).values
    assert.near(7100.5, values[1].value, 100)
    assert.near(1, values[2].value, 0.05)
    local _, model =
      fit({ data = path "tags.csv", task = "multilabel", epochs = 1 }, dnn.models.load(path "fit"))
    assert.same({ "multilabel", "Linear" }, { model.task, model[4].kind })
  end)

  it("of numbers has the errors and R² of each column, and their means", function()
    local set = dnn.data.tensors(
      dnn.tensor { { 1, 5 }, { 2, 5 }, { 6, 5 } },
      dnn.tensor { { 1, 5 }, { 2, 5 }, { 3, 5 } }
    )
    local score = dnn.evaluate(nn.Identity(), set, { task = "regress", batch_size = 2 })
    expect.close(
      { 0.5, math.sqrt(3) / 2, (1 - 4.5 + 1) / 2 },
      { score.mae, score.rmse, score.r2 },
      1e-6
    )
  end)

  it(
    "keeps groups on one side, goes by mean recall if classes are unequal, and has a test set",
    function()
      local lines = { "image,label,patient" }
      for i = 1, 40 do
        lines[i + 1] = ("%d.png,%s,p%d"):format(i, i > 32 and "red" or "dark", (i - 1) // 4)
      end
      local list = box:write("patients.csv", table.concat(lines, "\n"))
      box:write("later.csv", "image,label,patient\n40.png,red,p11\n39.png,red,p11")
      local _, held_out = dnn.data.open(list, { group_column = "patient" }):split { share = 0.3 }
      local reds, counts = {}, {}
      for x in held_out:batches { size = 1 } do
        table.insert(reds, math.floor(x[{ 1, 1, 1, 1 }]:item() * 255 / 6 - 0.5) // 4)
        counts[reds[#reds]] = (counts[reds[#reds]] or 0) + 1
      end
      assert.same({ 12, 4, 4 }, { #reds, counts[reds[1]], counts[reds[12]] })
      local given = {
        data = list,
        val = list,
        test = path "later.csv",
        group_column = "patient",
        out = path "groups",
      }
      local _, _, test = fit(given)
      assert.equal("balanced_accuracy", dkjson.decode(box:read "groups/run.json").ranking.metric)
      assert.same({ { 0, 2 }, 1 }, { test.counts, test.accuracy })
      expect.close({ 0.34238, 1 }, test.accuracy_interval, 1e-5)
    end
  )

  it("is fine-tuned through low-rank adapters, which leave the weights alone", function()
    local model =
      nn.Sequential { nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3, 8), nn.Linear(8, 5) }
    model.input_shape, model.class_count = { 3, 8, 8 }, 5
    local before = model[3].weight:tobytes()
    local score = fit({ data = path "tags.csv", task = "multilabel", lora = 2, epochs = 8 }, model)
    assert.is_true(score.mean_ap > 0.95 and before == model[3].weight:tobytes())
    assert.is_true(model[3].lora_up:abs():max():item() > 0)
  end)

  it("reads columns of 0 and 1, and names the line of a field that is none", function()
    local function open(text, targets)
      return dnn.data.open(box:write("list.csv", text), { targets = targets })
    end
    local train, val = open("image,cat,dog,split\n1.png,1,no,train\n2.png,1,1,val", "labels")
    assert.same(
      { { "cat", "dog" }, { { 1, 0 } }, { { 1, 1 } } },
      { val.target_names, train:labels():totable(), val:labels():totable() }
    )
    expect.fails(
      "line 3: it is empty; write 0",
      open,
      "image,cat,dog\n1.png,1,0\n2.png,,1",
      "labels"
    )
    expect.fails('line 2: "n/a" is not a number', open, "image,age\n1.png,n/a", "numbers")
    expect.fails(
      "but a decimal comma on line 3",
      open,
      "image;kg\n1.png;1.500\n2.png;0,5",
      "numbers"
    )
    assert.same({ "kg" }, open("image,kg,,\n1.png,2,,", "numbers").target_names)
    expect.fails("could have a decimal comma", open, 'image,price\n1.png,"1,234"', "numbers")
  end)
end)
