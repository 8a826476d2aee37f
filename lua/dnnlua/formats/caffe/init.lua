-- dnn.caffe. The rest of the front end is reached by its commands, and by dnn.models.load.
return { register = require("dnnlua.formats.caffe.layers").register }
