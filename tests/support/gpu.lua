-- Gives the GPU to a test that is tagged #gpu:
--
--   it("adds #gpu", gpu.test(function(device) ... end))
--
-- The GPU is the default device while the body runs. Where there is none the test is pending, or
-- fails if DNNLUA_TEST_GPU=1.
local dnn = require "dnnlua"

local gpu = {}

-- Busted gives `pending` to the running test alone, not to the modules that it calls.
local running
require("busted").subscribe({ "test", "start" }, function(test)
  running = test
  return nil, true
end)

-- Runs `body(device, ...)` with `which` as the default device, and puts the former one back.
function gpu.on(which, body, ...)
  local former = dnn.device()
  local _ <close> = setmetatable({}, { __close = function() dnn.use(former) end })
  return body(dnn.use(which), ...)
end

-- Makes the function of a test that needs the GPU.
function gpu.test(body)
  return function()
    local cards, why = dnn.gpus()
    if #cards > 0 then return gpu.on("cuda:0", body) end
    if os.getenv "DNNLUA_TEST_GPU" == "1" then error("no GPU: " .. why, 0) end
    running.env.pending "no GPU"
  end
end

-- Declares one test for the CPU and the same for the GPU. `it` is the caller's.
function gpu.it_everywhere(it, name, body)
  it(name, function() gpu.on("cpu", body) end)
  it(name .. " #gpu", gpu.test(body))
end

-- Returns two forms of the caller's `it`: one for the CPU alone, and one for both devices.
function gpu.declare(it)
  local function on_cpu(name, body)
    it(name, function() gpu.on("cpu", body) end)
  end
  return on_cpu, function(name, body) gpu.it_everywhere(it, name, body) end
end

return gpu
