-- A Caffe net as a module. Its children are its layers, under their names. It takes the tops of
-- its input layers, and returns the blobs that no layer reads, sorted by name.
local create = require "dnnlua.ops.create"
local devices = require "dnnlua.device"
local errors = require "dnnlua.util.errors"
local graph = require "dnnlua.interop.caffe.graph"
local nn = require "dnnlua.nn"
local parameters = require "dnnlua.interop.caffe.parameters"
local plain = require "dnnlua.interop.caffe.plain"
local report_results = require("dnnlua.nn.module").report_results
local scope = require "dnnlua.util.scope"
local shapes = require "dnnlua.graph.shape"
local stored = require "dnnlua.interop.caffe.stored"
local surgery = require "dnnlua.nn.surgery"
local trace = require "dnnlua.graph.trace"

---@class dnn.caffe.Net: dnn.Model
---@field graph dnn.caffe.Graph
---@field task_of_loss string|false how its output is read, if it was not trained to classify
---@field returns_scores boolean its head has been replaced, and the result is [N, classes]
local Net = {}

local OWN_FIELDS = {
  "graph",
  "returns_scores",
  "task_of_loss",
  "input_shape",
  "input_shapes",
  "class_count",
  "classes",
  "preprocessing",
}
local HEADS = { Conv2d = true, Linear = true, TransposedLinear = true }

---@param definition dnn.caffe.Definition
---@param dialect dnn.caffe.Dialect
---@param input_shapes fun(layer: dnn.proto.Message): dnn.Shape[]
function Net:init(definition, dialect, input_shapes)
  -- These are set first, so that no layer can take their names.
  for _, field in ipairs(OWN_FIELDS) do
    self[field] = false
  end
  self.graph = graph.build(self, definition, input_shapes)
  local named, head, input = {}, self:head_step(), self.graph.inputs[1]
  for _, step in ipairs(self.graph.steps) do
    graph.in_layer(step.layer, parameters.configure, step.layer, self[step.key], named)
  end
  if dialect == "nvcaffe" then
    for _, step in ipairs(self:batch_norm_steps()) do
      self[step.key].use_global_stats = nil
      self[step.key]:average_like_nvcaffe()
    end
  end
  self.input_shape = input and { table.unpack(input.shape, 2) }
  local all_shapes = {}
  for i, blob in ipairs(self.graph.inputs) do
    all_shapes[i] = { table.unpack(blob.shape, 2) }
  end
  self.input_shapes = all_shapes[2] and all_shapes
  self.class_count = head and head.tops[1] and head.tops[1].shape[2]
  self.classes, self.preprocessing = nil, nil
end

---@return dnn.caffe.Step[]
function Net:batch_norm_steps()
  local found = {}
  for _, step in ipairs(self.graph.steps) do
    if step.key and self[step.key].batches then found[#found + 1] = step end
  end
  return found
end

---The last convolution or inner product.
---@return dnn.caffe.Step?
function Net:head_step()
  local steps = self.graph.steps
  for i = #steps, 1, -1 do
    if steps[i].key and HEADS[self[steps[i].key].kind] then return steps[i] end
  end
end

---@param step dnn.caffe.Step
---@param bottoms dnn.Tensor[]
---@return dnn.Tensor ...
function Net:run_step(step, bottoms)
  local module, layer, active = self[step.key], step.layer, trace.active
  if step.is_absorbed then return report_results(module, bottoms[1]) end
  for i, x in ipairs(bottoms) do
    if layer.propagate_down[i] == false then x = x:detach() end
    bottoms[i] = step.is_wide and x:to "f32" or x
  end
  if step.scale then
    bottoms[2], bottoms[3] = self[step.scale.key].weight, self[step.scale.key].bias
  end
  local wide = active and step.is_wide and (devices.is_gpu(active.device) and "tf32" or "fp32")
  local _ <close> = wide and scope.set(active --[[@as table]], "precision", wide)
  local _ <close> = layer.phase and scope.set(module, "training", layer.phase == "TRAIN")
  return step.call(module, table.unpack(bottoms))
end

---@param ... dnn.Tensor
---@return dnn.Tensor ...
function Net:forward(...)
  local values, results, inputs = {}, {}, self.graph.inputs
  if select("#", ...) ~= #inputs then
    errors.raise("the net takes %d inputs, and got %d", #inputs, select("#", ...))
  end
  for i, blob in ipairs(inputs) do
    values[blob] = select(i, ...)
  end
  for _, step in ipairs(self.graph.steps) do
    local bottoms, is_empty = {}, false -- a Filter may let nothing through
    for i, blob in ipairs(step.bottoms) do
      bottoms[i], is_empty = values[blob], is_empty or not values[blob]
    end
    if step.key and not is_empty then
      local tops = { self:run_step(step, bottoms) }
      for i, blob in ipairs(step.tops) do
        values[blob] = tops[i]
      end
    end
  end
  for i, output in ipairs(self.graph.outputs) do
    results[i] = self:as_result(values[output.blob] or create.zeros(output.blob.shape))
  end
  return table.unpack(results)
end

---@param x dnn.Tensor
---@return dnn.Tensor
function Net:as_result(x)
  local is_one_pixel = x:dim() == 4 and shapes.count(x.shape, 3) == 1
  return self.returns_scores and is_one_pixel and x:flatten(2) or x
end

---Takes the blobs of every layer that the training net has too.
---@param trained dnn.caffe.Net
function Net:share_weights(trained)
  for _, step in ipairs(self.graph.steps) do
    local other = step.key and trained[step.key]
    if other and #parameters.of(other) > 0 then
      graph.in_layer(step.layer, parameters.adopt, self[step.key], other)
      step.is_loaded = true
    end
  end
end

---The output that the head leads to, from before any closing Softmax.
---@param head dnn.caffe.Step
---@return dnn.caffe.Blob
local function scores_after(head)
  local blob = head.tops[1]
  while blob.readers[1] and blob.readers[1].layer.type ~= "Softmax" and blob.readers[1].tops[1] do
    blob = blob.readers[1].tops[1]
  end
  return blob
end

---Makes the last convolution or inner product one of dnn.nn's, with a bias, for `replace_head`.
---@param layer? string
function Net:prepare_new_head(layer)
  if layer then
    errors.raise "replace_head: a Caffe net's head is always its last layer with weights"
  end
  local step = self:head_step()
  if not step then return errors.raise "the net has no Convolution or InnerProduct" end
  local old = self[step.key]
  local head = old.kind == "Conv2d" and nn.Conv2d(old.inputs, old.outputs, old.size, old.options)
    or nn.Linear(old.inputs or #old.weight, 1)
  self[step.key] = head:to(old.weight.device)
end

---From now on the net returns the new head's scores alone.
function Net:follow_new_head()
  local step = self:head_step() --[[@as dnn.caffe.Step]]
  self.graph.outputs, self.returns_scores = { { name = step.key, blob = scores_after(step) } }, true
  graph.reshape(self)
end

---@param channels integer
---@param given? { layer: string? }
---@return self
function Net:set_input_channels(channels, given)
  surgery.set_input_channels(self, channels, given)
  local input = self.graph.inputs[1]
  input.shape = shapes.with(input.shape, 2, self.input_shape[1])
  graph.reshape(self)
  return self
end

---The blobs whose names an export keeps, since its users' programs know them.
---@return { inputs: { name: string }[], outputs: { name: string }[]? }
function Net:named_ports()
  return {
    inputs = self.graph.inputs,
    outputs = not self.returns_scores and self.graph.outputs or nil,
  }
end

Net.as_plain, Net.usual_preprocessing = plain, stored.usual_preprocessing

function Net:describe() return self.graph.name ~= "" and errors.show(self.graph.name) or nil end

---@type fun(...: any): dnn.caffe.Net
return nn.define("CaffeNet", Net --[[@as table]])
