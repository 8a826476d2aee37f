-- Nets from cfgs: their text, their layers, their weights and their rates.
local Definition = require "dnnlua.interop.darknet.definition"
local adversarial = require "dnnlua.interop.darknet.adversarial"
local classes_of = require "dnnlua.interop.darknet.class_paths"
local dnn = require "dnnlua"
local expect = require "tests.support.expect"
local gpu = require "tests.support.gpu"
local objective = require "dnnlua.interop.darknet.objective"
local rates = require "dnnlua.interop.darknet.rates"
local sizes = require "dnnlua.interop.darknet.sizes"
local support = require "tests.darknet.support"

local START = "[net] width=3 height=3 channels=1 "

local DETECTOR = [[
  [net] width=16 height=16 channels=3
  [convolutional] batch_normalize=1 filters=4 size=3 stride=2 pad=1 activation=leaky
  [maxpool] size=2 stride=1
  [convolutional] filters=7 activation=linear
  [yolo] classes=2 num=3 mask=2 anchors=2,2,4,4,8,8 scale_x_y=1.1
  [route] layers=0 groups=2 group_id=1 [upsample]
  [convolutional] filters=14 activation=linear
  [yolo] classes=2 num=3 mask=0,1 anchors=2,2,4,4,8,8
]]

local function settings(keys)
  return Definition.new(support.cfg(START .. keys .. " [avgpool]"), "net.cfg").settings
end

describe("a cfg", function()
  local on_cpu, everywhere = gpu.declare(it)

  it("is read however it was saved", function()
    local text = "\u{feff}; a note\r\n[ net ]\r\n width = 8 \r\nheight=4# rows\r\n\r\nchannels=1\r\n"
      .. "steps = 1, 2,\r\nmomentum=.5\r\nmomentum=.6\r\nlearning_rte=1\r\n[max]\r\nstride=2"
    local definition = Definition.new(text, "net.cfg")
    local read = definition.settings
    assert.same(
      { { 1, 2, 4 }, { 1, 2 }, 0.5 },
      { definition.layers[1].shape, read.steps, read.momentum }
    )
    expect.contains(
      read.section.warnings[1],
      "net.cfg:9: momentum= is given again; that of line 8 holds"
    )
    assert.matches(
      'net.cfg:10: "learning_rte" .* did you mean "learning_rate"',
      read.section.warnings[2]
    )
  end)

  on_cpu("gets new heads and anchors of each kind", function()
    local region = support.net(START .. "[conv] filters=7 stride=3 [region] classes=2 anchors=1,1")
    expect.contains(
      region:replace_head(3):set_anchors({ { 6, 1.5 } }).cfg,
      "classes=3\nanchors=2,0.5"
    )
    local gaussian = support.net(
      START .. "[conv] filters=11 [Gaussian_yolo] classes=2 anchors=0,1 counters_per_class=5,1"
    )
    assert.same({ 1, 12, 3, 3 }, gaussian:replace_head(3)(dnn.ones(1, 1, 3, 3)).shape)
  end)

  on_cpu("suppresses by the plain IoU with cornersnms, as Darknet does", function()
    local function boxes(kind)
      dnn.seed(1)
      local head = "[conv] filters=10 [Gaussian_yolo] classes=1 anchors=2,2 nms_kind="
      local net = support.net(START .. head .. kind)
      assert.same({}, net.definition.heads[1].section.warnings)
      return net:detect(dnn.zeros(1, 1, 3, 3), { threshold = 0.01 })
    end
    assert.same(boxes "default", boxes "cornersnms")
    assert.are_not.same(boxes "greedynms", boxes "cornersnms")
  end)

  on_cpu("may list fewer anchors than num says, with a warning", function()
    local head =
      support.net(START .. "[conv] filters=6 [yolo] classes=1 num=2 mask=0 anchors=2,3").definition.heads[1]
    assert.same({ { 2, 3 }, { 0.5, 0.5 } }, head.yolo.anchors)
    expect.contains(head.section.warnings[1], "num=2 needs 4 numbers in anchors=, not 2")
  end)

  on_cpu("is read as leniently as Darknet reads it, with a warning for each slip", function()
    local text = START .. "[conv] Training //size=3 stride= filters=4//(3+1) padding=1.5"
    local layer = support.net(text).definition.layers[1]
    assert.same({ 4, 5, 5 }, layer.shape)
    assert.equal(5, #layer.section.warnings)
    expect.contains(layer.section.warnings[5], 'net.cfg:10: as in Darknet, "1.5" counts as 1')
  end)

  it("takes a word that Darknet does not know as Darknet does, with one warning", function()
    local text = START
      .. "policy=cosine [conv] filters=6 activation=silu [yolo] classes=1 anchors=1,1 "
    local definition = Definition.new(support.cfg(text .. "iou_loss=eiou nms_kind=soft"), "net.cfg")
    local net, conv, head = definition.settings, table.unpack(definition.layers)
    assert.same(
      { "constant", "relu", "iou", "default" },
      { net.policy, conv.keys.activation, head.keys.iou_loss, head.keys.nms_kind }
    )
    assert.same(
      { 1, 1, 2 },
      { #net.section.warnings, #conv.section.warnings, #head.section.warnings }
    )
    expect.contains(
      conv.section.warnings[1],
      'net.cfg:8: activation=silu is unknown, so it counts as "relu"'
    )
  end)

  it("takes a word with a comment or quotes for an unknown one, as Darknet does", function()
    local function read(value)
      local text = support.cfg(START .. "[conv] activation=") .. value
      local layer = Definition.new(text, "net.cfg").layers[1]
      return layer.keys.activation, layer.section.warnings[1]
    end
    for _, value in ipairs { "leaky # note", "leaky;", '"leaky"', "leaky\u{a0}" } do
      local activation, warning = read(value)
      assert.equal("relu", activation)
      assert.matches('^net.cfg:6: .* counts as "relu".* for "leaky", let the word stand', warning)
    end
    assert.same({ { "leaky" }, { "relu" } }, { { read " leaky \r" }, { read "relu # note" } })
  end)

  it("counts a word as 0, and the commas of a comment, as Darknet does", function()
    local function last(text)
      local layers = Definition.new(support.cfg(START .. text), "net.cfg").layers
      return layers[#layers], layers[#layers].section.warnings[1]
    end
    local conv, warning = last "[conv] pad=true"
    assert.same(
      { false, 'net.cfg:6: as in Darknet, "true" counts as 0' },
      { conv.keys.pad, warning }
    )
    local route, stray = last "[conv] [conv] [conv] [route] layers=-1#-1,1"
    assert.same({ 2, 1 }, route.sources)
    expect.contains(stray, "net.cfg:9: as in Darknet, every comma of this line counts")
    assert.same({ 1, 1, 0 }, last("[conv] [conv] [shortcut] from=1,").sources)
    assert.same({ 1 }, last("[conv] [avg] [route] layers=-1,").sources) -- which Darknet cannot run
  end)

  on_cpu("has each fault named with its line", function()
    for text, wanted in pairs {
      ["[crnn] size=2"] = "net.cfg:5: [crnn] is not supported",
      ["[reorg] stride=2"] = "net.cfg:6: stride=2 does not fit an input of 3x3",
      ["[max] [avg] [sam] from=0"] = "net.cfg:8: to scale layer 0, the layer before this one must give [1, 3, 3]",
      ["[max] [conv] share_index=0"] = "net.cfg:7: 0 names no earlier convolution",
      ["[conv] filters=6 [region] classes=2 anchors=1,1"] = "needs (2 classes + 5) x 1 anchors; set filters=7",
      ["[convolutional] size=1 sway=1"] = "net.cfg:7: sway=1 in [convolutional] is not supported",
      ["[convolutional] filters=0,5"] = 'net.cfg:6: filters must be a whole number of 1 or more, not "0,5"',
      ["[convolutional] size=5"] = "net.cfg:6: the window is too large for its input of 3x3",
      ["[avgpool] [route] layers=-2"] = "net.cfg:7: -2 names no earlier layer",
      ["[max] [avg] [route] layers=0,1"] = "net.cfg:8: layer 0 is 3x3, but layer 1 is 1x1",
      ["[upsample] stride=-2"] = "net.cfg:6: stride=-2 does not fit an input of 3x3",
      ["[conv] size=2 dilation=2"] = "net.cfg:7: dilation needs an odd size and pad=1",
      ["[avgpool] [route"] = 'net.cfg:6: expected "[section]" or "key=value"',
      ["[conv] filters=255 [yolo] classes=4 num=2 anchors=1,1,2,2"] = "net.cfg:6: 255 channels go into the [yolo] at line 7, which needs (4 classes + 5) x 2 anchors; set filters=18",
      ["[conv] filters=6 [yolo] classes=1 mask=1 anchors=1,1"] = "net.cfg:9: the mask has 1, but num=1",
    } do
      expect.fails(wanted, support.net, START .. text)
    end
    expect.fails("net.cfg:1: a cfg must begin with [net]", support.net, "[avgpool]")
    local net = support.net(START .. "[crop] crop_width=3 crop_height=3 angle=5")
    expect.fails(
      "net.cfg:8: angle=5 in [crop] is not supported in training",
      net,
      dnn.ones(1, 1, 3, 3)
    )
    expect.holds({ 9 }, net:eval()(dnn.ones(1, 1, 3, 3)):sum():reshape(1))
  end)

  everywhere("has Darknet's layers", function()
    local x = dnn.tensor { { { { -1, -2, -3 }, { -4, -5, -6 }, { -9, -8, -7 } } } }
    for text, wanted in pairs {
      ["[maxpool] size=2 stride=1"] = { -1, -2, -3, -4, -5, -6, -8, -7, -7 },
      ["[maxpool] stride=2"] = { -1, -3, -8, -7 },
      ["[maxpool] size=3 stride=2"] = { -1, -2, -4, -5 },
      ["[maxpool] size=2 stride_x=2 padding=0"] = { -1, -4 },
      ["[avgpool] [upsample] scale=2"] = { -10, -10, -10, -10 },
      ["[upsample] stride=-3 scale=2"] = { -90 },
      ["[max] size=1 [max] size=1 stride=2 [shortcut] from=0"] = { -2, -5, -13, -12 },
      ["[max] size=1 [avg] [shortcut] from=0"] = { -6 },
      ["[max] size=1 stride=2 [upsample] [shortcut] from=0 [max] size=1 stride_y=4"] = {
        -2,
        -1,
        -6,
        -3,
      },
      ["[avg] [upsample] stride=1 scale=.2 [shortcut] from=1 activation=lhtan"] = { -0.002 },
      ["[avg] [shortcut] from=0 activation=plse"] = { -0.06 },
      ["[avg] [upsample] stride=1 scale=.1 [shortcut] from=1 activation=hard_mish"] = { -0.5 },
      ["[crop] crop_width=2 crop_height=1"] = { -9, -11 },
      ["[avgpool] [route] layers=0,0 [shortcut] from=0 activation=leaky"] = { -1, -0.5 },
      ["[avg] [empty] [silence] [local_avg]"] = { -5 },
      ["[avgpool] [upsample] [softmax] groups=2 [cost]"] = { 0.5, 0.5, 0.5, 0.5 },
    } do
      expect.close(wanted, support.net(START .. text):eval()(x), 1e-6, text)
    end
  end)

  everywhere("passes a flattened gradient through an upsample by 1", function()
    local x, dy = dnn.parameter(dnn.ones(2, 3, 3, 3)), dnn.randn(2, 27)
    local net = support.net "[net] width=3 height=3 channels=3 [upsample] stride=1"
    local total = (net(x):flatten(2) * dy):sum()
    total:backward()
    assert.same(dy:totable(), x.grad:flatten(2):totable())
  end)

  everywhere("drops a square from a channel, which grows through a job", function()
    local net = dnn.compile(support.net [[[net] width=6 height=6 channels=500
      [dropout] dropblock=1 probability=.4 dropblock_size_abs=4]])
    local x = dnn.ones(2, 500, 6, 6)
    expect.close(x, net(x, dnn.tensor(0)), 1e-6)
    for progress, side in pairs { [0.45] = 2, [0.9] = 4 } do
      local y = net(x, dnn.tensor(progress))
      local lost = y:eq(0):to "f32"
      local is_hit, chance = lost:max { 3, 4 }, 0.4 * math.min(progress / 0.85, 1) / side ^ 2
      expect.close(side * side * is_hit, lost:sum { 3, 4 }, 0)
      expect.close(side * is_hit, lost:max(3):sum(3), 0)
      assert.near(1 - (1 - chance) ^ 36, is_hit:mean():item(), 0.07)
      expect.close({ 1, 1 }, y:mean { 2, 3, 4 }, 1e-4)
    end
  end)

  everywhere("has the exact gradient of the activations that divide a pixel's channels", function()
    local x, dy = dnn.tensor { { 1, 3, -2 } }, dnn.tensor { { 1, 0, 0 } }
    local function gradient(name)
      local input = dnn.parameter(x:reshape(1, 3, 1, 1))
      local y =
        support.net("[net] width=1 height=1 channels=3 [activation] activation=" .. name)(input)
      return dnn.grad((y:flatten(2) * dy):sum(), input)
    end
    expect.close({ 3 / 16, -1 / 16, 0 }, gradient "normalize_channels", 1e-3)
    local shares = x:softmax(2)
    local wanted = (shares * dy):sum() * (dy - shares)
    expect.close(wanted:flatten():totable(), gradient "normalize_channels_softmax", 1e-3)
    expect.close(wanted:flatten():totable(), gradient "normalize_channels_softmax_maxval", 1e-3)
  end)

  everywhere("hides the objects in half of the subdivisions with adversarial_lr", function()
    local net = support.net [[[net] width=1 height=1 channels=1 adversarial_lr=.2 burn_in=10
      max_batches=100 [conv] filters=6 cbn=1 activation=linear [yolo] classes=1 anchors=1,1]]
    net[0].conv.weight:fill_(4)
    net[0].norm.running_mean:fill_(2)
    net[0].norm.running_var:fill_(4)
    local loss, x = objective(net), dnn.tensor({ 0.5, 0 }):reshape(2, 1, 1, 1)
    local step = dnn.compile(function(done) return adversarial.step(net, loss, x, done) end)
    local changed = 0
    for _ = 1, 40 do
      expect.close(x, step(dnn.tensor(10)), 0)
      local moved = step(dnn.tensor(50))
      if moved:sum():item() ~= 0.5 then
        -- The objectness is 0.5, its slope in the pixel is 4 / 2, and half of the rate is reached.
        expect.close({ 0.5 - 0.1 * 0.5 * 2, 0 }, moved, 1e-5)
        changed = changed + 1
      end
    end
    assert.is_true(changed > 5 and changed < 35)
    assert.same({ true, 12 }, { net[0].norm.training, net[0].norm.running_mean:sum():item() })
  end)

  everywhere("crops anywhere and mirrors while it trains", function()
    local crop =
      dnn.compile(support.net(START .. "[crop] crop_width=2 crop_height=1 flip=1 noadjust=1"))
    local x, seen, count = dnn.range(1, 9):reshape(1, 1, 3, 3), {}, 0
    for _ = 1, 200 do
      local pair = table.concat(crop(x):flatten():totable(), " ")
      count, seen[pair] = count + (seen[pair] and 0 or 1), true
    end
    assert.equal(12, count)
    assert.is_true(seen["1.0 2.0"] and seen["9.0 8.0"])
  end)

  on_cpu("has the gradient of its last layers, which a [cost] doubles", function()
    local x, label =
      dnn.tensor { { { { 0, 0, math.log(2) } } } }, dnn.tensor({ 1 }, { dtype = "i32" })
    for ending, wanted in pairs {
      ["[softmax]"] = { math.log(4), -0.75, 0.25, 0.5 },
      ["[softmax] [cost]"] = { (math.log(4) + 0.875) / 2, -1.5, 0.5, 1 },
      ["[upsample] stride=1 scale=2 [cost] type=smooth"] = { 4 * math.log(2), -2, 0, 2 },
      ["[cost] scale=2"] = { 1 + math.log(2) ^ 2, -2, 0, 2 * math.log(2) },
    } do
      local net, input =
        support.net("[net] width=3 height=1 channels=1 " .. ending), dnn.parameter(x)
      local loss = objective(net)(net(input), label)
      loss:backward()
      expect.close(wanted, { loss, input.grad }, 1e-6, ending)
    end
  end)

  on_cpu("decays weights alone, and freezes up to stopbackward", function()
    local net =
      support.net(START .. "[conv] batch_normalize=1 [conv] stopbackward=1 [conn] learning_rate=3")
    local found = {}
    for i, parameter in ipairs(net:parameters()) do
      found[i] = parameter.requires_grad and parameter.lr_mult .. "/" .. parameter.decay_mult
    end
    assert.same({ false, false, false, false, false, "3/1", "3/0" }, found)
    assert.is_false(net:train()[0].norm.training)
  end)

  it("has burn-in and the policies", function()
    for keys, wanted in pairs {
      ["burn_in=4 power=2"] = { 1 / 16, 1 / 4, 9 / 16, 1 },
      ["policy=steps steps=2,4 scales=.5,.1"] = { 1, 0.5, 0.5, 0.05 },
      ["policy=step step=2 scale=.5"] = { 1, 0.5, 0.5, 0.25 },
      ["policy=poly power=2 max_batches=4"] = { 9 / 16, 1 / 4, 1 / 16, 0 },
      ["policy=exp gamma=.5"] = { 0.5, 0.25, 0.125, 0.0625 },
      ["policy=sigmoid gamma=100 step=2"] = { 1, 0.5, 0, 0 },
      ["policy=sgdr sgdr_cycle=2 learning_rate_min=.2"] = {
        0.6,
        0.2,
        0.6 + 0.4 * math.sqrt(0.5),
        0.6,
      },
    } do
      local rate = rates(settings("learning_rate=1 " .. keys))
      expect.close(wanted, { rate(0), rate(1), rate(2), rate(3) }, 1e-9, keys)
    end
    expect.fails("policy=steps needs steps=", rates, settings "policy=steps steps=1,2 scales=.1")
  end)

  it("with random=1 goes from 320 to 608, and starts and ends at the largest", function()
    local size_after =
      sizes({ width = 416, height = 416, resize_step = 32, max_batches = 5000 }, 1, 7)
    local seen = {}
    for done = 7, 4999 do
      local side = size_after(done)[1]
      seen[side // 32 - 9] = side
      assert.equal(
        (done < 17 or done >= 4907) and 608 or size_after(done - (done - 7) % 10)[2],
        side
      )
    end
    assert.same({ 320, 352, 384, 416, 448, 480, 512, 544, 576, 608 }, seen)
  end)

  it("of a classifier finds the label in a path by its words", function()
    local labels = { "person", "notperson", "cat", "rain", "hot_dog", "dog" }
    assert.same(
      { 2, 3, 5, 6, 6, 4 },
      classes_of({
        "classification/train/notperson/1.png",
        "train/12_cat.png",
        "train/hot_dog7.png",
        "cat/dog/cat_chaser.png",
        "cat/all/dog.3.png",
        "x/raindrops.png",
      }, labels)
    )
    expect.fails(
      'a/cat_dog.png may be of class "cat" or "dog"',
      classes_of,
      { "a/cat_dog.png" },
      labels
    )
    expect.fails("a/b.png has none of the labels", classes_of, { "a/b.png" }, labels)
  end)
end)

describe("a Darknet model", function()
  local on_cpu = gpu.declare(it)
  local box

  setup(function() box = support.sandbox() end)
  teardown(function() box:remove() end)

  local function floats(first, last) return dnn.range(first, last, { device = "cpu" }):tobytes() end

  local function trained_detector()
    local net = dnn.models.load(box:write("net.cfg", support.cfg(DETECTOR)))
    net(dnn.rand(2, 3, 16, 16)) -- for the running statistics
    return net:eval()
  end

  on_cpu("reads and writes the numbers in Darknet's order", function()
    local layers =
      "[conv] filters=2 batch_normalize=1 [avgpool] [connected] output=3 batch_normalize=1"
    local cfg = box:write("order.cfg", support.cfg(START .. layers))
    local bytes = ("<i4i4i4i8"):pack(0, 2, 5, 640) .. floats(1, 28)
    local net = dnn.models.load(cfg, box:write("order.weights", bytes))
    local conv, linear = net[0], net[2]
    expect.close({ 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 }, {
      conv.norm.bias,
      conv.norm.weight,
      conv.norm.running_mean,
      conv.norm.running_var,
      conv.conv.weight,
    }, 0)
    expect.close({ 11, 14, 15, 20, 26 }, {
      linear.norm.bias[1],
      linear.linear.weight[1],
      linear.norm.weight[1],
      linear.norm.running_var[1],
    }, 0)
    net:save_weights(box.path "copy.weights")
    assert.equal(bytes, box:read "copy.weights")

    local old = dnn.models.load(
      cfg,
      box:write("old.weights", ("<i4i4i4i4"):pack(0, 1, 0, 7) .. floats(1, 28))
    )
    assert.same({ 7, 1 }, { old.seen, old[0].norm.bias[1]:item() })
    box:write("turned.weights", ("<i4i4i4i8"):pack(1001, 0, 0, 0) .. floats(1, 28))
    expect.holds({ 14, 17 }, dnn.models.load(cfg, box.path "turned.weights")[2].linear.weight[1])
  end)

  on_cpu("takes a partial file, but not one for another net", function()
    local net, cfg, part = trained_detector(), box.path "net.cfg", box.path "net.conv.2"
    net:save_weights(part, { layers = 2 })
    local fresh = dnn.models.load(cfg, part, { quiet = true })
    expect.close(net[0].conv.weight, fresh[0].conv.weight, 0)
    assert.are_not.same(net[2].conv.weight:totable(), fresh[2].conv.weight:totable())
    net:replace_head(3):save_weights(part)
    expect.fails("has 44 bytes more than", dnn.models.load, cfg, part)
    net:replace_head(1):save_weights(part)
    expect.fails("ends within layer 6 (" .. cfg .. ":30)", dnn.models.load, cfg, part)
    expect.fails("is not a .weights file", dnn.models.load, cfg, cfg)
  end)

  on_cpu("starts training from the weights for other classes, but for its heads", function()
    local data, path = box:write("obj.data", "classes=2"), box.path "other.weights"
    local function open(given)
      return dnn.darknet.detector(data, box.path "net.cfg", path, given).net
    end
    local text = DETECTOR:gsub("%[upsample%]", "%0 [conv] filters=3")
    for _, classes in ipairs { 1, 80 } do
      local other = dnn.models.load(box:write("net.cfg", support.cfg(text))):replace_head(classes)
      other:save_weights(path)
      local net = open { any_classes = true }
      expect.close(other[0].conv.weight, net[0].conv.weight, 0)
      expect.close(other[6].conv.weight, net[6].conv.weight, 0) -- which lies after a head
      expect.fails("for another net", open)
    end
    box:write("other.weights", box:read "other.weights" .. "more")
    expect.fails("for another net", open, { any_classes = true })
  end)

  on_cpu("gets new heads and anchors, and writes the cfg for them", function()
    local net, x = trained_detector(), dnn.rand(1, 3, 16, 16)
    local body = net[0].conv.weight
    net:replace_head(4, { lr_mult = 10 }):set_anchors { { 1, 2 }, { 3, 4 }, { 5, 6.5 } }
    local coarse, fine = net(x)
    assert.same(
      { { 1, 9, 8, 8 }, { 1, 18, 16, 16 }, 4 },
      { coarse.shape, fine.shape, net.class_count }
    )
    assert.equal(body, net[0].conv.weight)
    assert.same({ 10, 0 }, { net[6].conv.bias.lr_mult, net[6].conv.bias.decay_mult })
    net:save_cfg(box.path "four.cfg")
    net:save_weights(box.path "four_final.weights")
    expect.contains(box:read "four.cfg", "filters=18\nactivation=linear\n[yolo]\nclasses=4\n")
    local again = dnn.models.load(box.path "four_final.weights")
    assert.same(net:detect(x, { threshold = 0.1 }), again:detect(x, { threshold = 0.1 }))
    expect.fails("the net has 3 anchors, not 1", net.set_anchors, net, { { 1, 1 } })

    local classifier = support.net(START .. "[conv] filters=2 [avgpool] [softmax]"):replace_head(5)
    assert.same({ 1, 5 }, classifier(dnn.ones(1, 1, 3, 3)).shape)
  end)

  on_cpu("comes back from a model file as itself", function()
    local net, x = trained_detector(), dnn.rand(3, 3, 16, 16)
    net.classes, net.seen = { "a", "b" }, 12
    dnn.models.save(net, box.path "net.safetensors")
    local again = dnn.models.load(box.path "net.safetensors")
    assert.same(net:detect(x), again:detect(x))
    net:save_weights(box.path "a.weights")
    again:save_weights(box.path "b.weights")
    assert.equal(box:read "a.weights", box:read "b.weights")
  end)

  on_cpu("gives boxes in shares of the image, also through a letterbox", function()
    local text =
      "[net] width=8 height=8 channels=3 letter_box=1 [conv] filters=6 size=8 activation=linear [yolo] classes=1 anchors=4,2"
    local net = support.net(text)
    net[0].conv.weight:zero_()
    net[0].conv.bias:copy_(dnn.tensor { 0, math.log(5 / 3), 0, 0, 9, 9 })
    box.picture("wide.png", dnn.zeros({ 3, 10, 20 }, { dtype = "u8" }))
    local found = net:detect(box.path "wide.png")[1]
    expect.close({ 0.5, 0.75, 0.5, 0.5 }, { found.x, found.y, found.w, found.h }, 1e-6)
  end)
end)
