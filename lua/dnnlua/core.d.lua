---@meta dnnlua.core
-- The types of the C module (core/bind). It is internal: programs use "dnnlua".
-- This file has the engine, and core.data.d.lua and core.system.d.lua have the rest.

---@alias dnn.Dtype "f64"|"f32"|"f16"|"bf16"|"i32"|"u8"
---@alias dnn.Shape integer[]

---@class dnn.Memory Bytes.
---@field used integer held by tensors and programs
---@field cached integer kept for reuse
---@field peak integer the most that `used` has been
---@field workspace integer the part of `used` that kernels share as scratch
---@field free integer left on the device

---@class dnn.Device: userdata
---@field name fun(self: dnn.Device): string
---@field description fun(self: dnn.Device): string
---@field capability fun(self: dnn.Device): integer 90 for sm_90, and 0 for the CPU
---@field synchronize fun(self: dnn.Device)
---@field memory fun(self: dnn.Device): dnn.Memory

---@class dnn.core.Program: userdata
---@field run fun(self: dnn.core.Program)
---@field profile fun(self: dnn.core.Program): number[] runs it too, and gives each step's seconds
---@field workspace fun(self: dnn.core.Program): integer the bytes that its kernels take
---@field kernel fun(self: dnn.core.Program, step: integer): string? the name of the one chosen
---@field survey fun(self: dnn.core.Program, step: integer): dnn.core.Timing[], number times every
---  kernel that the step could have, and gives the seconds of its floor too

---@alias dnn.core.Timing { name: string, seconds: number, workspace: integer }

---@class dnn.core.Wishes core/tensor/op.h explains them.
---@field workspace integer
---@field spare? integer the bytes beyond `workspace`
---@field tune? boolean
---@field deterministic? boolean
---@field kernel? string

---@class dnn.core.Optimizer: userdata
---@field status fun(self: dnn.core.Optimizer): dnn.OptimizerStatus
---@field set_status fun(self: dnn.core.Optimizer, status: dnn.OptimizerStatus)

---@class dnn.core.View
---@field buffer? dnn.Tensor
---@field dtype dnn.Dtype|"bit"
---@field shape dnn.Shape
---@field strides integer[]
---@field offset? integer in bytes

---@class dnn.core
---@field tensor_metatable table
---@field loader_depth integer the batches that a loader can be asked for at once
local core = {}

---@param name string
---@return dnn.Device? device
---@return string? why
function core.open_device(name) end

---@return string[]? descriptions
---@return string? why
function core.list_gpus() end

---Whether this build can use a card, which is not opened.
---@param id integer
---@return true? fits
---@return string? why
function core.check_gpu(id) end

---@return table<string, string> versions of the libraries that the core uses, by their names
function core.versions() end

---@return table<string, integer>? versions the fields of dnn_gpu_versions
---@return string? why
function core.cuda_versions() end

---@param device dnn.Device
---@param dtype dnn.Dtype
---@param shape dnn.Shape
---@return dnn.Tensor
function core.empty(device, dtype, shape) end

---A tensor without memory, for tracing.
---@return dnn.Tensor
function core.placeholder() end

---@param view dnn.core.View
---@return dnn.Tensor
function core.view(view) end

---A `view` in the buffer's own dtype, which is quicker to make.
---@param buffer dnn.Tensor
---@param shape dnn.Shape
---@param strides integer[]
---@param offset integer in elements
---@return dnn.Tensor
function core.slice(buffer, shape, strides, offset) end

---@param tensor dnn.Tensor
---@return dnn.Device, dnn.Dtype, dnn.Shape
---@return integer start in its storage, in bytes
function core.describe(tensor) end

---Reads a tensor's first element, on any device, and waits for that.
---@param tensor dnn.Tensor
---@return number
function core.first_number(tensor) end

---Hashes a call's arguments, with how its tensors lie in memory but not what they hold.
---@param ... any
---@return integer? key nil if one is more than plain data, a device or a tensor with memory
---@return dnn.Tensor[] tensors among them and in their tables
function core.signature(...) end

---Hashes a table, the values that it holds and all that those refer to, but not what tensors hold.
---@param roots table
---@param class table the metatable of values
---@param ignored table<string, any> the fields of values that do not count
---@return string key
---@return dnn.Value[] values
---@return dnn.Tensor[] buffers
---@return userdata[] others
function core.digest(roots, class, ignored) end

---A tensor that uses another's memory without keeping it alive. See `run_on`.
---@param like dnn.Tensor
---@return dnn.Tensor
function core.stand_in(like) end

---@param program dnn.core.Program
---@param stand_ins dnn.Tensor[] that it was built on
---@param buffers dnn.Tensor[] one for each; any that is missing is made, like its stand-in
---@param places? integer[] of those in `buffers`, unless they are in order
function core.run_on(program, stand_ins, buffers, places) end

---Turns symmetric matrices [B, N, N] in f64 on the CPU into diagonal ones.
---@param matrices dnn.Tensor
---@return dnn.Tensor eigenvectors as rows
function core.diagonalise(matrices) end

---Grows a tensor's storage, and may lose its contents. Views follow it.
---@param tensor dnn.Tensor
---@param bytes integer
---@return integer size
function core.reserve(tensor, bytes) end

---Copies between dense tensors of one dtype and size.
---@param to dnn.Tensor
---@param from dnn.Tensor
function core.copy(to, from) end

---Overwrites the start of a dense tensor's memory.
---@param tensor dnn.Tensor
---@param bytes string
function core.write(tensor, bytes) end

---@param dtype dnn.Dtype
---@param shape dnn.Shape
---@param bytes string row-major
---@return dnn.Tensor on_cpu
function core.from_bytes(dtype, shape, bytes) end

---@param on_cpu dnn.Tensor
---@return string row_major
function core.to_bytes(on_cpu) end

---@param dtype dnn.Dtype
---@param shape dnn.Shape
---@param numbers number[] row-major
---@return dnn.Tensor on_cpu
function core.from_numbers(dtype, shape, numbers) end

---@param on_cpu dnn.Tensor
---@return number[] row_major
function core.to_numbers(on_cpu) end

---@param device dnn.Device
---@param steps table[]
---@param wishes dnn.core.Wishes
---@return dnn.core.Program
function core.program(device, steps, wishes) end

---Whether the backend expects to have one kernel for a step, its attached sweeps included.
---@param device dnn.Device
---@param step table whose operands need no memory
---@return boolean
function core.has_kernel(device, step) end

---The workspace that a step would take. Its kernel is prepared, which is slow on a GPU.
---@param device dnn.Device
---@param step table a call, whose operands need no memory
---@return integer bytes
function core.workspace_of(device, step) end

---@param device dnn.Device
---@param rule table
---@return dnn.core.Optimizer optimizer
---@return dnn.Tensor control
function core.optimizer(device, rule) end

---Has `notice` told of each instruction and call of code whose chunk's name lacks the prefix.
---@param prefix string
---@param notice? fun(f: function, frame: lightuserdata, instruction?: integer): boolean nil stops.
---  Unless it returns true, instructions that touch no variable are passed over.
---@return function? former
function core.observe(prefix, notice) end

---Notes from now on which objects are made, until the result is closed.
---@return dnn.core.Era
function core.begin_era() end

---@class dnn.core.Era: userdata
---@field is_older fun(self: self, object: any): boolean whether a table, a function, a coroutine or
---  the identity of an upvalue was made before the era began
---@field call_before fun(self: self, f: function, ...: any): boolean is like pcall, and what `f`
---  makes counts as older than every era

---The first position at which a table's field or a function's upvalue is not what is expected.
---@param holders (table|function)[]
---@param keys any[] nil stands for the number of a table's keys
---@param expected any[]
---@param metatable_key table the key that stands for a table's metatable
---@return integer?
function core.first_change(holders, keys, expected, metatable_key) end

---@param on_cpu dnn.Tensor f32, i32 or u8
---@return number projection on a fixed random direction, of about the norm's size
---@return number norm
function core.sketch(on_cpu) end

---The instruction that a count hook has interrupted.
---@param level integer of a Lua function, as for debug.getinfo
---@return integer
function core.next_instruction(level) end

return core
