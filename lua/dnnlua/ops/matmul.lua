-- Matrix products.
local arguments = require "dnnlua.ops.arguments"
local define = require "dnnlua.ops.define"
local errors = require "dnnlua.util.errors"
local padding = require "dnnlua.ops.shortcuts.padding"
local primitive = require "dnnlua.ops.primitive"
local public = require "dnnlua.ops.public"
local shapes = require "dnnlua.graph.shape"
local state = require "dnnlua.tensor.state"

local ops = {}

---Copies a batch of matrices unless each lies row by row, or column by column.
---@param batch dnn.Value [B, rows, columns]
---@return dnn.Value
local function arrange(batch)
  local _, strides = batch:layout()
  local rows, columns = batch.shape[2], batch.shape[3]
  local by_rows = (columns == 1 or strides[3] == 1) and (rows == 1 or strides[2] >= columns)
  local by_columns = (rows == 1 or strides[2] == 1) and strides[3] >= rows and strides[3] > 1
  return (by_rows or by_columns and columns > 1) and batch or batch:copy()
end

---@param shape dnn.Shape
---@return dnn.Shape
local function leading(shape) return { table.unpack(shape, 1, #shape - 2) } end

---@param batch dnn.Shape
---@param rows integer
---@param columns integer
---@return dnn.Shape
local function matrices(batch, rows, columns)
  return shapes.with(shapes.with(batch, #batch + 1, rows), #batch + 2, columns)
end

---A view of `x` as [B, rows, columns]. A single matrix is repeated without being copied.
---@param x dnn.Value
---@param batch dnn.Shape
---@return dnn.Value
local function as_batch(x, batch)
  local rows, columns = x.shape[#x.shape - 1], x.shape[#x.shape]
  local shape = { shapes.count(batch), rows, columns }
  x = x:original()
  if x:count() > rows * columns then
    return x:expand(matrices(batch, rows, columns)):reshape(shape)
  end
  local _, strides, offset = x:layout()
  return x:view(shape, { 0, strides[#strides - 1], strides[#strides] }, offset)
end

---The products of the matrices in the last two dimensions. The others broadcast.
---@param a dnn.Value
---@param b dnn.Value
---@param dtype? dnn.Dtype of the result: that of the operands, or f32
---@param shape? dnn.Shape another with the same elements, in which to give the result
---@return dnn.Value
local function product(a, b, dtype, shape)
  local batch = shapes.broadcast(leading(a.shape), leading(b.shape)) --[[@as dnn.Shape]]
  local rows, columns = a.shape[#a.shape - 1], b.shape[#b.shape]
  shape = shape or matrices(batch, rows, columns)
  local result = {
    shape = shape,
    dtype = dtype or a.dtype,
    seen_as = { shapes.count(batch), rows, columns },
    order = shapes.order_of(shape, shapes.row_major(shape)),
  }
  local step = { kind = "matmul", tf32 = primitive.allows_tf32() }
  return (primitive.call(step, { as_batch(a, batch), as_batch(b, batch) }, { result }, arrange))
end

---@param x dnn.Value
---@return dnn.Value
local function transposed(x) return x:original():transpose(#x.shape - 1, #x.shape) end

---The product of rows and one matrix, at the widths that are fast.
---@param x dnn.Value [..., inputs]
---@param matrix dnn.Value [inputs, outputs]
---@param gradient_dtype? dnn.Dtype the matrix's
---@return dnn.Value y
---@return fun(dy: dnn.Value): dnn.Value, dnn.Value backward the matrix's gradient lies as it does
local function times_matrix(x, matrix, gradient_dtype)
  local inputs, outputs, last = matrix.shape[1], matrix.shape[2], #x.shape
  local count, resized = x:count() // inputs, padding.resized
  local wide_inputs, wide_outputs = padding.product_widths(x, outputs)
  local rows = resized(x:reshape { count, inputs }, 2, 1, wide_inputs)
  local wide = padding.padded_matrix(matrix, wide_inputs, wide_outputs)
  local y = product(rows, wide, nil, shapes.with(x.shape, last, wide_outputs))
  return resized(y, last, 1, outputs),
    function(dy)
      local by_row = resized(dy:reshape { count, outputs }, 2, 1, wide_outputs)
      local dx = product(by_row, transposed(wide), nil, shapes.with(x.shape, last, wide_inputs))
      local dw = padding.lies_by_columns(matrix)
          and transposed(product(transposed(by_row), rows, gradient_dtype))
        or product(transposed(rows), by_row, gradient_dtype)
      return resized(dx, last, 1, inputs), resized(resized(dw, 2, 1, outputs), 1, 1, inputs)
    end
end

---Whether a product is one of rows and a single matrix, which `times_matrix` would pad. Rows that
---lie column by column are left alone, since padding would have to turn them.
---@param left dnn.Value
---@param right dnn.Value
---@return boolean
local function gains_by_padding(left, right)
  local rank, _, strides = #right.shape, left:layout()
  local inputs, outputs = right.shape[rank - 1], right.shape[rank]
  if rank > #strides or right:count() > inputs * outputs or strides[#strides] ~= 1 then
    return false
  end
  local wide_inputs, wide_outputs = padding.product_widths(left, outputs)
  return wide_inputs > inputs or wide_outputs > outputs
end

---The matrix product. A vector counts as a row on the left and as a column on the right, and
---dimensions before the last two broadcast.
---@type fun(a: dnn.Tensor, b: dnn.Tensor): dnn.Tensor
ops.matmul = define("matmul", { "tensor", "tensor" }, function(a, b)
  arguments.expect_float("matmul", a)
  local dtype, a_shape, b_shape = primitive.product_dtype(a), a.shape, b.shape
  local left, right = state.converted(a, dtype), state.converted(b, dtype)
  if #a_shape == 1 then left = left:reshape { 1, a_shape[1] } end
  if #b_shape == 1 then right = right:reshape { b_shape[1], 1 } end
  local fits = #a_shape > 0
    and left.shape[#left.shape] == right.shape[#right.shape - 1]
    and shapes.broadcast(leading(left.shape), leading(right.shape))
  if not fits then
    errors.reject(
      "matmul",
      "cannot multiply %s by %s",
      shapes.format(a_shape),
      shapes.format(b_shape)
    )
  end
  if gains_by_padding(left, right) then
    local y, backward = times_matrix(left, right:reshape { table.unpack(b_shape, #b_shape - 1) })
    return y,
      function(dy)
        local dx, dw = backward(dy)
        return dx, dw:reshape(b_shape)
      end
  end
  local y = product(left, right)
  local full, shape = y.shape, shapes.copy(y.shape)
  if #b_shape == 1 then table.remove(shape, #full) end
  if #a_shape == 1 then table.remove(shape, #full - 1) end
  return y:reshape(shape),
    function(dy)
      dy = dy:reshape(full)
      return product(dy, transposed(right)):sum_to(left.shape):reshape(a_shape),
        product(transposed(left), dy):sum_to(right.shape):reshape(b_shape)
    end
end)

---`x` times the transpose of `weight` [outputs, inputs], plus `bias`, along the last dimension.
---@type fun(x: dnn.Tensor, weight: dnn.Tensor, bias?: dnn.Tensor): dnn.Tensor
ops.linear = define("linear", { "tensor", "tensor", "optional" }, function(x, weight, bias)
  arguments.expect_float("linear", x)
  arguments.expect_rank("linear", weight, 2, "a weight [outputs, inputs]")
  local outputs, inputs, shape = weight.shape[1], weight.shape[2], x.shape
  if shape[#shape] ~= inputs then
    errors.reject("linear", "expects %d input features and got %s", inputs, shapes.format(shape))
  end
  local dtype = primitive.product_dtype(x)
  local gradient_dtype = weight.dtype == "f32" and dtype ~= "f64" and "f32" or dtype
  local y, backward =
    times_matrix(x:cast(dtype), transposed(state.converted(weight, dtype)), gradient_dtype)
  if bias and not shapes.equal(bias.shape, { outputs }) then
    local message = "expects a bias of shape [%d] and got %s"
    errors.reject("linear", message, outputs, shapes.format(bias.shape))
  end
  return bias and (y + bias):cast(dtype) or y,
    function(dy)
      local dx, dw = backward(dy)
      return dx, transposed(dw), dy
    end
end)

return public.all(ops)
