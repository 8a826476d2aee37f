-- dnn.data: the ways to get a data set.
return {
  tensors = require "dnnlua.data.tensors",
  fashion_mnist = require "dnnlua.data.fashion_mnist",
}
