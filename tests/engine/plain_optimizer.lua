-- The update rules as their papers give them, on Lua numbers.
local merge = require("dnnlua.util.options").merge

local DEFAULTS = {
  SGD = { momentum = 0 },
  Nesterov = { momentum = 0.9 },
  LARS = { momentum = 0.9, trust = 0.001, eps = 1e-8 },
  LARC = { momentum = 0.9, trust = 0.001, eps = 1e-8 },
  Adam = { beta1 = 0.9, beta2 = 0.999, eps = 1e-8 },
  AdamW = { beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0.01, decay_kind = "decoupled" },
  RMSProp = { momentum = 0, rho = 0.99, eps = 1e-8 },
  AdaGrad = { eps = 1e-10 },
  AdaDelta = { rho = 0.9, eps = 1e-6 },
}

local function mix(old, new, keep) return keep * old + (1 - keep) * new end

-- Each gives the distance that a weight moves. `s` has the settings, and `m` the weight's moments.
local rules = {}

function rules.SGD(s, m, g)
  local inside, outside = s.form == "caffe" and s.lr or 1, s.form == "caffe" and 1 or s.lr
  m.speed = s.momentum * m.speed + inside * g
  return outside * (s.name == "Nesterov" and inside * g + s.momentum * m.speed or m.speed)
end

function rules.Adam(s, m, g)
  m.speed, m.square = mix(m.speed, g, s.beta1), mix(m.square, g * g, s.beta2)
  local speed, bias = m.speed / (1 - s.beta1 ^ s.step), 1 - s.beta2 ^ s.step
  if s.form == "caffe" then
    return s.lr * speed * math.sqrt(bias) / (math.sqrt(m.square) + s.eps)
  end
  return s.lr * speed / (math.sqrt(m.square / bias) + s.eps)
end

function rules.RMSProp(s, m, g)
  m.square = mix(m.square, g * g, s.rho)
  m.speed = s.momentum * m.speed + g / (math.sqrt(m.square) + s.eps)
  return s.lr * m.speed
end

function rules.AdaGrad(s, m, g)
  m.square = m.square + g * g
  return s.lr * g / (math.sqrt(m.square) + s.eps)
end

function rules.AdaDelta(s, m, g)
  m.square = mix(m.square, g * g, s.rho)
  local delta = g * math.sqrt(m.speed + s.eps) / math.sqrt(m.square + s.eps)
  m.speed = mix(m.speed, delta * delta, s.rho)
  return s.lr * delta
end

rules.Nesterov, rules.LARS, rules.LARC, rules.AdamW = rules.SGD, rules.SGD, rules.SGD, rules.Adam

local function norm(numbers)
  local squares = 0
  for _, number in ipairs(numbers) do
    squares = squares + number ^ 2
  end
  return math.sqrt(squares)
end

local function trust_ratio(s, weights, gradients)
  if not s.trust then return 1 end
  local ratio = s.trust * norm(weights) / (norm(gradients) + s.weight_decay * norm(weights) + s.eps)
  return s.name == "LARC" and math.min(ratio / s.lr, 1) or ratio
end

-- Returns a function that updates a list of weights, given their gradients and the rate.
return function(name, settings)
  local common = { name = name, step = 0, weight_decay = 0, decay_kind = "l2" }
  local s, moments = merge(common, DEFAULTS[name], settings), {}
  return function(weights, gradients, lr)
    s.step, s.lr = s.step + 1, lr
    local trust = trust_ratio(s, weights, gradients)
    for i, w in ipairs(weights) do
      local pull = ({ l2 = w, l1 = w / math.abs(w), decoupled = 0 })[s.decay_kind]
      if s.decay_kind == "decoupled" then w = w * (1 - lr * s.weight_decay) end
      moments[i] = moments[i] or { speed = 0, square = 0 }
      weights[i] = w - rules[name](s, moments[i], trust * (gradients[i] + s.weight_decay * pull))
    end
  end
end
