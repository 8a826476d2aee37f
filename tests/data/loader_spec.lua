local Sandbox = require "tests.runner.sandbox"
local dnn = require "dnnlua"
local files = require "dnnlua.util.files"
local fixtures = require "tests.data.fixtures"
local gpu = require "tests.support.gpu"
local lfs = require "lfs"
local records = require "tests.data.records"

local aug, difference, drain = dnn.data.augment, records.difference, records.drain

describe("a streamed set", function()
  local box

  before_each(function()
    dnn.use "cpu"
    box = Sandbox.new()
  end)
  after_each(function() box:remove() end)

  local function counting(count, resident)
    return dnn.data.open(records.counting(box.folder .. "/db", count), { resident = resident })
  end

  -- Class folders of pictures whose sizes differ, from about `side` on.
  local function put_pictures(count, side, extension)
    for i = 1, count do
      lfs.mkdir(box.folder .. "/" .. i % 2)
      local path = ("%s/%d/%d.%s"):format(box.folder, i % 2, i, extension)
      dnn.image.save(path, records.picture(side + 3 * i, side + 40 - 5 * i, i))
    end
  end

  local function open(resident, steps)
    return dnn.data.open(box.folder, { resident = resident }):augment(steps):normalize {}
  end

  local function take(set, settings, count)
    local batches = {}
    for _, labels in set:batches(settings) do
      batches[#batches + 1] = labels:totable()
      if #batches == count then break end
    end
    return batches
  end

  for _, resident in ipairs { false, true } do
    it("wraps within a batch" .. (resident and ", as a resident one does" or ""), function()
      local set = counting(5, resident)
      assert.same(
        { { 1, 2, 3 }, { 4, 5, 1 }, { 2, 3, 4 } },
        take(set, { size = 3, wrap = true }, 3)
      )
      assert.same(
        { { 3, 4, 5, 1, 2, 3, 4, 5, 1 } },
        take(set, { size = 9, wrap = true, start = 12 }, 1)
      )
      assert.same({ { 3, 4 }, { 5 } }, take(set, { size = 2, start = 2 }))
      assert.same({ { 3, 4 } }, take(set, { size = 2, start = 2, drop_last = true }))
      assert.error_matches(function() set:feed { size = 2, start = 6 } end, "cannot start after 6")
    end)
  end

  it("gives every example once, at any batch size", function()
    local set = counting(103)
    for _, size in ipairs { 1, 10, 64 } do
      assert.same(dnn.range(1, 103):totable(), select(2, drain(set, { size = size })):totable())
    end
  end)

  it("goes on from a saved position, across epochs", function()
    put_pictures(5, 20, "png")
    local set =
      open(false, { aug.random_resized_crop { size = 4 }, aug.color_jitter { hue = 0.2 } })
    local function fifth(start)
      local next_batch =
        set:batches { size = 3, wrap = true, shuffle = true, seed = 7, start = start }
      for _ = 1, 4 - start // 3 do
        next_batch()
      end
      return (next_batch())
    end
    assert.equal(0, difference(fifth(0), fifth(9)))
    local third_epoch = drain(set, { size = 5, shuffle = true, seed = 7, epoch = 3 })
    assert.equal(0, difference(fifth(12), third_epoch:slice(1, 3, 5)))
  end)

  gpu.it_everywhere(it, "gives the same samples on any threads, and in any batches", function()
    put_pictures(7, 40, "jpg")
    local set = open(false, { aug.random_resized_crop { size = 12 }, aug.flip(), aug.erase() })
    local function epoch(size, threads, number)
      return (drain(set, { size = size, shuffle = true, threads = threads, epoch = number or 1 }))
    end
    local first = epoch(7, 1)
    assert.equal(0, difference(first, epoch(7, 5)))
    assert.equal(0, difference(first, epoch(2, 3)))
    assert.is_true(difference(first, epoch(7, 1, 2)) > 50)
  end)

  it("decodes a part of a JPEG to the same pixels as the whole", function()
    put_pictures(6, 70, "jpg")
    local steps = { aug.random_crop { size = 21 }, aug.rotate { degrees = 10 } }
    for epoch = 1, 8 do
      local settings = { size = 6, epoch = epoch }
      assert.equal(
        0,
        difference(drain(open(true, steps), settings), (drain(open(false, steps), settings)))
      )
    end
  end)

  it("does so for progressive, CMYK and other odd JPEGs", function()
    local folder = "../shared/images/jpeg/"
    if not lfs.attributes(folder) then return pending("no " .. folder) end
    local list = box:write("list.txt", table.concat(files.list(folder), " 0\n") .. " 0")
    local function epoch(resident, number)
      local set = dnn.data.open(list, { root = folder, resident = resident })
      return (drain(set:augment { aug.random_crop { size = 19 } }, { size = #set, epoch = number }))
    end
    for number = 1, 12 do
      assert.equal(0, difference(epoch(true, number), epoch(false, number)))
    end
  end)

  for _, extension in ipairs { "jpg", "png" } do
    it("shrinks a large " .. extension .. " early, to nearly the same pixels", function()
      put_pictures(2, 400, extension)
      local steps = { aug.random_resized_crop { size = 48, area = { 0.5, 0.7 } } }
      local gap = (drain(open(true, steps)) - drain(open(false, steps))):abs()
      assert.is_true(gap:max():item() > 0)
      assert.near(0, gap:mean():item(), 1.5)
    end)
  end

  it("turns a JPEG upright before it is cut or shrunk", function()
    for orientation = 1, 8 do
      local blocks = { { { 10 }, { 60 }, { 110 } }, { { 160 }, { 210 }, { 250 } } }
      box:write(
        ("a/%d.jpg"):format(orientation),
        fixtures.jpeg(blocks, fixtures.exif(orientation, "<"))
      )
    end
    local steps = { aug.random_crop { size = 10 } }
    assert.equal(0, difference(drain(open(true, steps)), (drain(open(false, steps)))))
    local function corners(resident)
      return drain(open(resident, { aug.resize { size = 8 } })):slice(3, 1, 8, 7):slice(4, 1, 8, 7)
    end
    assert.near(0, difference(corners(true), corners(false)), 1e-3)
  end)

  it("brings the first failure of its threads to the caller, wherever the crop lies", function()
    put_pictures(6, 90, "jpg")
    local set = open(false, { aug.center_crop { size = 2 } })
    box:write("1/3.jpg", box:read("1/3.jpg"):sub(1, -40))
    os.remove(box.folder .. "/1/5.jpg")
    for _, threads in ipairs { 1, 4 } do
      local message = box.folder .. "/1/3.jpg: bad JPEG: the file is cut off"
      assert.error_matches(
        function() drain(set, { size = 6, threads = threads }) end,
        message,
        1,
        true
      )
    end
  end)

  it("names an image that is too small for its crop", function()
    put_pictures(1, 5, "png")
    for _, resident in ipairs { false, true } do
      local set = open(resident, { aug.random_crop { size = 9 } })
      assert.error_matches(
        function() drain(set) end,
        "1.png: it is 40x8, too small for a crop of 9x9"
      )
    end
  end)

  it("keeps its threads between passes, asleep, and ends them with the set", function()
    local function states()
      local letters = ""
      for task in lfs.dir "/proc/self/task" do
        local file <close> = io.open("/proc/self/task/" .. task .. "/stat")
        letters = letters .. ((file and file:read "a" or ""):match "%(dnnlua loader%) (%a)" or "")
      end
      return letters
    end
    local function settle(expected)
      for _ = 1, 500 do
        if states() == expected then break end
        collectgarbage()
        os.execute "sleep 0.01"
      end
      assert.equal(expected, states())
    end
    settle ""
    local sets = { counting(50) }
    for _ = 1, 3 do
      take(sets[1], { size = 4, threads = 3 }, 2)
    end
    sets[2] = sets[1]:feed { size = 4, threads = 3 }
    settle "SSS"
    sets[1], sets[2] = nil, nil
    settle ""
  end)

  it(
    "never overwrites a batch that a slow step has yet to read #gpu",
    gpu.test(function()
      local set, total = counting(240):normalize {}, dnn.zeros {}
      local ballast = dnn.rand(2048, 2048)
      local step = dnn.compile(function(raw, turn)
        local x, labels = set:prepare(raw)
        ballast:copy_(ballast:matmul(ballast):sin())
        total:add_((x:flatten(1) - labels):abs():sum() + (labels:max() - 4 * turn):abs())
      end)
      for _ = 1, 3 do
        local turn = 0
        for raw in set:feed { size = 4 } do
          turn = turn + 1
          step(raw, turn)
        end
      end
      assert.equal(0, total:item())
    end)
  )

  gpu.it_everywhere(it, "trains a net through the Solver", function()
    local datums = {}
    for i = 1, 32 do
      datums[i] = records.datum({ 1, 6, 6 }, string.char(i % 2 * 200 + i):rep(36), i % 2)
    end
    local train, test =
      dnn.data.open(records.lmdb(box.folder .. "/db", datums)):split { share = 0.25 }
    train:augment { aug.random_crop { size = 4 }, aug.mixup() }:normalize { mean = 116, std = 100 }
    test:augment { aug.center_crop { size = 4 } }:normalize { mean = 116, std = 100 }
    dnn.seed(1)
    local net = dnn.nn.Sequential { dnn.nn.Flatten(), dnn.nn.Linear(16, 2) }
    local result = dnn
      .Solver({
        net = net,
        train = train,
        test = test,
        optimizer = dnn.optim.SGD(net, { lr = 0.1 }),
        batch_size = 8,
        epochs = 4,
        quiet = true,
      })
      :run()
    assert.same({ 1, 8 }, { result.accuracy, result.samples })
  end)
end)
