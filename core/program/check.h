// Checks that an op's operands are what its primitive will take them for.
#pragma once

#include "tensor/op.h"

// The compiler makes no op that fails this. On the host, one that did would corrupt memory. A GPU
// has more forms of operands and reports a fault as an error, so there only their number is
// checked.
dnn_status dnn_op_check(const dnn_op *op, bool is_on_host);
