-- Trains, scores and runs a Darknet classifier.
local arguments = require "dnnlua.cli.arguments"
local dnn = require "dnnlua"

local BATCH_SIZE, EPOCHS_BETWEEN_SCORES = 32, 2
local METRIC = "top_k" -- the figure that the option `top` adds to a score
local TOP_LINE = "%d: top 1: %f, top %d: %f"

local OPTIONS = {
  { "action", { "train", "valid", "predict" }, argument = "1", help = "what to do" },
  { "topk", "boolean", help = "train: score now and then, and keep the best weights" },
  { "t", "count", flag = "-t", help = "predict: the classes to print (default: the .data's top)" },
}

---@param format string
---@param ... any
local function say(format, ...) print(format:format(...)) end

---@alias dnn.darknet.Visitor fun(scores: number[], label: integer)

---Makes a function that scores a set's images, and calls `visit` for each with its true class.
---@param net dnn.Model
---@return fun(set: dnn.Dataset, visit: dnn.darknet.Visitor)
local function scorer(net)
  net:eval()
  local forward = dnn.compile(function(x) return net(x):flatten(2):to "f32" end)
  return function(set, visit)
    for x, labels in set:batches { size = BATCH_SIZE } do
      local truths = labels:totable()
      for i, scores in
        ipairs(dnn.no_grad(forward --[[@as function]], x):totable())
      do
        visit(scores, truths[i])
      end
    end
  end
end

---@param scores number[]
---@param class integer
---@return integer rank 1 for the best; of equal scores the first is better, and NaN is the worst
local function rank_of(scores, class)
  local rank, own = 1, scores[class]
  for other, score in ipairs(scores) do
    if not (score < own or score == own and other >= class) then rank = rank + 1 end
  end
  return rank
end

---@param score_set function from `scorer`
---@param valid dnn.Dataset
---@param top integer
local function validate(score_set, valid, top)
  local done, first, within = 0, 0, 0
  score_set(valid, function(scores, label)
    local rank = rank_of(scores, label)
    done, first, within =
      done + 1, first + (rank == 1 and 1 or 0), within + (rank <= top and 1 or 0)
    say(TOP_LINE, done - 1, first / done, top, within / done)
  end)
end

local actions = {}

---@param line dnn.darknet.Line
local function show(line)
  local text = "%d, %.3f: %f, %f avg, %f rate, %f seconds, %d images, %f hours left"
  say(
    text,
    line.iteration,
    line.epochs,
    line.loss,
    line.average,
    line.rate,
    line.seconds,
    line.images,
    line.hours_left
  )
end

function actions.train(flags)
  local project =
    dnn.darknet.classifier(flags.data, flags.cfg, flags.weights, { any_classes = true })
  local top = math.min(project.top or 5, project.net.class_count)
  local function score(valid)
    return dnn.evaluate(project.net, valid, { batch_size = BATCH_SIZE, top = top })
  end
  local function show_score(found)
    say(TOP_LINE, found.samples - 1, found.accuracy, top, found[METRIC])
    say(" accuracy top%d = %f ", top, found[METRIC])
  end
  project:train {
    clear = flags.clear,
    show = show,
    score = flags.topk and score or nil,
    show_score = show_score,
    metric = METRIC,
    epochs = EPOCHS_BETWEEN_SCORES,
  }
end

function actions.valid(flags)
  local project = dnn.darknet.classifier(flags.data, flags.cfg, flags.weights)
  local net = project.net
  validate(scorer(net), project:valid_set(), math.min(project.top or 1, net.class_count))
end

function actions.predict(flags)
  local project = dnn.darknet.classifier(flags.data, flags.cfg, flags.weights)
  local net = project.net
  local score_set, top = scorer(net), math.min(flags.t or project.top or 1, net.class_count)
  for path in flags.images do
    local scores, ranked = {}, {}
    local began = dnn.clock()
    score_set(project:images { path }, function(found) scores = found end)
    say("%s: Predicted in %f milli-seconds.", path, 1000 * (dnn.clock() - began))
    for class in ipairs(scores) do
      ranked[rank_of(scores, class)] = class
    end
    for rank = 1, top do
      local class = ranked[rank]
        or error("the net's scores are not numbers; has it been trained?", 0)
      say("%s: %f", net.classes and net.classes[class] or class - 1, scores[class])
    end
    io.stdout:flush()
  end
end

return arguments.main({
  name = "classifier",
  description = "Works as `darknet classifier` does. An option takes one dash or two.",
  style = "darknet",
  options = OPTIONS,
  run = function(flags) actions[flags.action](flags) end,
}, ...)
