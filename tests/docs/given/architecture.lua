return { define = require "dnnlua.ops.define", ops = {} }
