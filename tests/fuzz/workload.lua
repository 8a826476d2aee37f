-- Uses every function of the C module once or more, on tiny inputs, in the current folder.
local core = require "dnnlua.core"
local decoding = require "dnnlua.data.source.decoding"
local dnn = require "dnnlua"
local fixtures = require "tests.data.fixtures"
local lfs = require "lfs"
local records = require "tests.data.records"
local scope = require "dnnlua.util.scope"
local switches = require "dnnlua.compile.switches"

local augment, ops = dnn.data.augment, dnn.ops

local function use_every_primitive(dtype)
  local function parameter(...) return dnn.parameter(dnn.randn(...):to(dtype)) end
  local x, filter, matrix = parameter(2, 4, 6, 6), parameter(4, 2, 3, 3), parameter(3, 4)
  local y = ops.lrn(ops.conv2d(x, filter, nil, { pad = 1, groups = 2 }), 3)
  y = ops.avg_pool2d(ops.max_pool2d(ops.dropout(y, 0.5), 3), 2)
  y = y:index_select(1, dnn.tensor({ 2, 1 }, { dtype = "i32" })):flatten(2)
  ops.linear(y, matrix):sum():backward()
end

local function write_images()
  for class, name in ipairs { "a.png", "b.jpg" } do
    lfs.mkdir "images"
    lfs.mkdir("images/" .. class)
    dnn.image.save(("images/%d/%s"):format(class, name), records.picture(9, 8))
  end
end

local function train()
  local steps = {
    augment.pad { pixels = 1 },
    augment.shift { pixels = 1 },
    augment.rotate { degrees = 5 },
    augment.jitter { share = 0.1 },
    augment.letterbox { size = 8 },
    augment.random_resized_crop { size = 6 },
    augment.random_crop { size = 4 },
    augment.mixup {},
  }
  local net = dnn.nn.Sequential { dnn.nn.Flatten(), dnn.nn.Linear(48, 2) }
  for _, resident in ipairs { false, true } do
    dnn
      .Solver({
        net = net,
        train = dnn.data.open("images", { resident = resident }):augment(steps):normalize(),
        optimizer = dnn.optim.AdamW(net, { lr = 0.1 }),
        batch_size = 2,
        steps = 1,
        out = resident and "run" or nil,
        quiet = true,
      })
      :run()
  end
end

local function use_files()
  assert(core.normalize_text(core.to_utf8("\xe9", "latin1") or "", "folded"))
  local images, first = core.file_records "images/1/a.png\0", core.permutation(1)
  local _, datums = images:pack(decoding.new({}, 3), first, first, "jpeg", 90)
  local _, masks = images:read_masks(decoding.new({}, 0), first)
  if masks[1] ~= "" then
    core.paint_mask(masks[1], ("\1"):rep(256), dnn.zeros(1, 2, 3):to "u8", 1)
  end
  records.drain(dnn.data.open(records.lmdb("db", datums)))
  local annotated = records.lmdb("boxes", { records.annotated(datums[1], 1, { 0, 0, 1, 1 }) })
  core.record_objects(assert(core.lmdb_records(annotated)))
  assert(lfs.mkdir "empty" and core.create_lmdb("empty"):sync())
  local file <close> = assert(io.open("x.gz", "wb"))
  assert(file:write(fixtures.gzip "bytes") and core.sync_file(file))
  core.open_gzip("x.gz"):read(3)
  core.read_zip("x.gz", 100)
  core.interpolate_image(core.from_bytes("u8", { 2, 2, 1 }, "abcd"), { height = 3, width = 3 })
  core.write_image(io.tmpfile(), dnn.zeros(1, 3, 2, 2):to "u8", "png", 90)
  core.sync_file(io.tmpfile())
  core.lock_file(io.tmpfile())
  core.file_records("x.gz\0"):name(1)
  core.file_records("x.gz\0"):next_damaged()
end

local function use_attached_sweeps(cpu)
  local _ <close> = scope.set(switches, "attaches_all", true)
  local step = dnn.compile(function(x) return x:tanh():matmul(x):softmax():cumsum(1):argsort() end)
  step(dnn.ones(3, 3))
  local build = step.latest.build
  core.has_kernel(cpu, build.steps[1])
  core.workspace_of(cpu, build.steps[#build.steps])
  return build.program:kernel(1),
    build.program:survey(1),
    dnn.ops.upsample(dnn.ones(1, 1, 2, 2), { size = 3, mode = "bilinear" })
end

local function use_the_rest(cpu)
  local tensor = core.empty(cpu, "f32", { 2, 6 })
  core.reserve(core.empty(cpu, "u8", { 4 }), 1000)
  core.write(tensor, ("\0"):rep(48))
  core.suppress(dnn.rand(2, 6), 0.1, 0.5, 0.6, 2)
  core.integers_to_i32(core.swap_bytes("abcd", 2), 2, true)
  dnn.from_bytes(tensor:tobytes(), { 12 }):totable()
  core.program(cpu, {}, { workspace = 0 }):profile()
  dnn.eye(2):eigh()
  core.first_change({ core, core, use_the_rest }, { "empty", nil, 1 }, { core.empty, 0 }, {})
  core.say_later("", 1000):close()
  core.terminal_width(io.stdout)
  core.crc32("a", 1)
  core.file_stamp "."
  core.next_instruction(1)
  local era <close> = core.begin_era()
  era:call_before(type, era)
  core.check_gpu(0)
  core.open_device "cpu"
  return cpu:memory(), cpu:description(), tostring(cpu), cpu:synchronize()
end

return function()
  local cpu = dnn.use "cpu"
  use_every_primitive "f32"
  use_every_primitive "f64"
  write_images()
  train()
  use_files()
  use_attached_sweeps(cpu)
  use_the_rest(cpu)
end
