local nn = require("dnnlua").nn

return { net = nn.Sequential { nn.Flatten(), nn.Linear(28 * 28, 10) } }
