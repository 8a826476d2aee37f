require("tests.docs.stand_ins").caffe_net("deploy.prototxt", "weights.caffemodel")

return { images = require("dnnlua").rand(2, 3, 8, 8) }
