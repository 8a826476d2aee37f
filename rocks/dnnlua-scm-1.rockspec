rockspec_format = "3.0"
package = "dnnlua"
version = "scm-1"

-- `luarocks make` builds the checkout that it runs in. `make rock` fills in that checkout's URL.
source = { url = "git+file:///path/to/dnnlua" }

description = {
  summary = "Trains neural nets from Lua, on NVIDIA GPUs and on the CPU",
  detailed = [[
    A training engine with a C core and a CUDA plug-in. It also runs the jobs of Caffe, NVCaffe,
    DIGITS, SINGA and Darknet. The CUDA Toolkit, cuDNN and oneDNN are used if they are found.
  ]],
  license = "MIT",
}

supported_platforms = { "linux" }

dependencies = {
  "lua >= 5.4, < 5.5",
  "argparse >= 0.6",
  "dkjson >= 2.5",
  "luaexpat >= 1.3",
  "luafilesystem >= 1.8",
  "lyaml >= 6.2",
}

-- The build finds the C libraries with pkg-config, and names those that are missing.
build = {
  type = "make",
  variables = { BUILD = "build/rock", CFLAGS = "$(CFLAGS) -O3" },
  install_variables = {
    PREFIX = "$(PREFIX)",
    BINDIR = "$(BINDIR)",
    LUADIR = "$(LUADIR)",
    CMODDIR = "$(LIBDIR)",
    DOCDIR = "$(PREFIX)/doc",
  },
}
