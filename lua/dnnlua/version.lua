-- This release of dnnlua.
return "0.1.0"
