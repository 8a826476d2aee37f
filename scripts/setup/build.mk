# Compiles the core. The Makefile runs this as a make of its own, so that it looks for the
# optional libraries only after `make setup` has installed them.

BUILD ?= build
CFLAGS ?= -O3 -g
ONEDNN ?= auto
CUDA ?= auto
MPI ?= auto
HDF5 ?= auto
LEVELDB ?= auto

# What is installed

# $(call has,HEADERS) is "yes" if the compiler finds every header.
hash := \#
has = $(shell printf '$(hash)if !__has_include(<%s>)\n$(hash)error\n$(hash)endif\n' $1 | \
	$(CC) $(CPPFLAGS) -E - >/dev/null 2>&1 && echo yes)

# Each distribution has its own name for Lua.
LUA_PACKAGE := $(firstword $(foreach name,lua5.4 lua-5.4 lua54 lua, \
	$(shell pkg-config --exists '$(name) >= 5.4' '$(name) < 5.5' && echo $(name))) lua5.4)
PACKAGES := $(LUA_PACKAGE) libpng libjpeg zlib minizip lmdb libedit libutf8proc \
	libtiff-4 libwebp libopenjp2
ifneq ($(shell pkg-config --exists $(PACKAGES) stb && echo yes),yes)
$(error the build needs pkg-config and the headers of $(PACKAGES) stb; run `make setup`)
endif

WITH_ONEDNN := $(if $(filter no,$(ONEDNN)),,$(call has,dnnl.h))

WITH_MPI := $(if $(filter no,$(MPI)),,$(shell pkg-config --exists ompi-c && echo yes))

# Each of these formats has a plug-in of one file, core/NAME/plugin.c, that links its library.
FORMATS := $(if $(filter no,$(HDF5)),,$(shell pkg-config --exists hdf5 && echo hdf5)) \
	$(if $(filter no,$(LEVELDB)),,$(if $(call has,leveldb/c.h),leveldb))
ALL_FORMATS := hdf5 leveldb
hdf5_LIBS = $(shell pkg-config --libs hdf5)
leveldb_LIBS := -lleveldb

# This sets CUDA_FOUND, and then either CUDA_INCLUDE and CUDA_LINK, or CUDA_MISSING.
ifeq ($(CUDA),no)
CUDA_MISSING := CUDA=no
else
$(shell mkdir -p $(BUILD) && CC='$(CC) $(CPPFLAGS)' CUDA_HOME='$(CUDA_HOME)' \
	CUDNN_HOME='$(CUDNN_HOME)' scripts/setup/cuda.sh >$(BUILD)/cuda.mk)
include $(BUILD)/cuda.mk
endif
WITH_CUDA := $(CUDA_FOUND)

# Sources and flags

KERNELS := $(wildcard core/cpu/kernels/*.c)
ENTRY := core/bind/entry.c
SOURCES := $(filter-out $(ENTRY) core/cuda/% core/%/plugin.c $(if $(WITH_ONEDNN),,core/cpu/onednn.c), \
	$(wildcard core/*/*.c))
CUDA_SOURCES := $(if $(WITH_CUDA),$(wildcard core/cuda/*.c))
MPI_SOURCES := $(if $(WITH_MPI),core/mpi/plugin.c)
FORMAT_SOURCES := $(FORMATS:%=core/%/plugin.c)

OBJECTS := $(patsubst %.c,$(BUILD)/%.o,$(SOURCES) $(KERNELS)) $(KERNELS:%.c=$(BUILD)/%.wide.o)
CUDA_OBJECTS := $(CUDA_SOURCES:%.c=$(BUILD)/%.o)
MPI_OBJECTS := $(MPI_SOURCES:%.c=$(BUILD)/%.o)

LANGUAGE := -std=c11 -D_GNU_SOURCE $(if $(WITH_ONEDNN),-DDNN_ONEDNN) -Icore \
	$(patsubst -I%,-isystem %,$(shell pkg-config --cflags stb)) \
	$(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES))) $(CPPFLAGS)
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wno-unused-parameter
# Without these two, compilers keep branches and calls in loops that they could vectorise.
MATH := -fno-math-errno -fno-trapping-math
COMPILE := $(CC) $(LANGUAGE) -fPIC -fopenmp -MMD -MP $(WARNINGS) $(MATH) $(CFLAGS)
LINK := $(CC) $(CFLAGS) $(LDFLAGS)
# Threads and devices outlive the Lua state, so these libraries must too.
SHARED := -shared -fopenmp -Wl,-z,nodelete

# Like any Lua module, the core takes Lua's functions from the program that loads it.
LUA_LIBS := $(shell pkg-config --libs $(LUA_PACKAGE))
LIBS := $(shell pkg-config --libs $(filter-out $(LUA_PACKAGE),$(PACKAGES))) \
	$(if $(WITH_ONEDNN),-ldnnl) -lm -ldl
# NVRTC opens its builtins by name. An RPATH of ours reaches that search; a RUNPATH would not.
CUDA_LIBS := $(CUDA_LINK) -Wl,--disable-new-dtags -lm

# Rules

CORE := $(BUILD)/lib/libdnnlua.so
PLUGIN := $(BUILD)/lib/libdnnlua_cuda.so
MPI_PLUGIN := $(BUILD)/lib/libdnnlua_mpi.so
FORMAT_PLUGINS := $(FORMATS:%=$(BUILD)/lib/libdnnlua_%.so)

.PHONY: all tidy always
.DELETE_ON_ERROR:
say = $(if $(V),,@echo '$1';)

all: $(BUILD)/bin/dnnlua $(BUILD)/lib/core.so $(BUILD)/lua $(if $(CUDA_SOURCES),$(PLUGIN)) \
	$(if $(WITH_MPI),$(MPI_PLUGIN)) $(FORMAT_PLUGINS)
	@rm -f $(patsubst %,$(BUILD)/lib/libdnnlua_%.so,$(filter-out $(FORMATS),$(ALL_FORMATS)))
ifeq ($(WITH_MPI),)
	@rm -f $(MPI_PLUGIN)
endif
ifeq ($(WITH_CUDA),)
	@rm -f $(PLUGIN)
	@echo 'Built the CPU backend only: $(CUDA_MISSING).'
endif
ifeq ($(WITH_ONEDNN)$(filter no,$(ONEDNN)),)
	@echo 'Built without oneDNN, which was not found: convolutions on the CPU will be slow.'
endif
	@:

$(BUILD)/lua:
	@mkdir -p $(@D)
	@ln -sfnr lua $@

$(BUILD)/bin/dnnlua: $(BUILD)/core/main.o | $(CORE)
	@mkdir -p $(@D)
	$(call say,link $@) $(LINK) -o $@ $^ -Wl,-rpath,'$$ORIGIN/../lib' $(LUA_LIBS)

$(BUILD)/lib/core.so: $(BUILD)/$(ENTRY:.c=.o) | $(CORE)
	$(call say,link $@) $(LINK) -shared -o $@ $^ -ldl

$(CORE): $(OBJECTS) $(BUILD)/link.settings
	@mkdir -p $(@D)
	$(call say,link $@) $(LINK) $(SHARED) -Wl,-soname,$(@F) -o $@ $(OBJECTS) $(LIBS)

# The driver's functions stay undefined and bind lazily, so that the plug-in loads without one.
$(PLUGIN): $(CUDA_OBJECTS) $(CORE)
	$(call say,link $@ with $(CUDA_FOUND)) \
		$(LINK) $(SHARED) -o $@ $^ -Wl,-z,lazy -Wl,-rpath,'$$ORIGIN' $(CUDA_LIBS)

# libFuzzer's target needs only the code that reads records.
FUZZED := base/status $(addprefix image/,decode fit image interpolate jpeg orientation png pnm render resize samples \
	jpeg2000 runs stb tiff webp) \
	$(addprefix records/,datum example lmdb lmdb_check records)
$(BUILD)/parsers: $(BUILD)/tests/fuzz/parsers.o $(FUZZED:%=$(BUILD)/core/%.o)
	$(call say,link $@) $(LINK) -fsanitize=fuzzer -o $@ $^ $(LIBS)

# Only the plug-in sees the toolkit's headers, since conda keeps other libraries' beside them.
$(CUDA_OBJECTS) $(addprefix tidy/,$(CUDA_SOURCES)): private INCLUDE := $(CUDA_INCLUDE)
$(CUDA_OBJECTS): $(BUILD)/cuda.settings

$(MPI_PLUGIN): $(MPI_OBJECTS) $(CORE)
	$(call say,link $@) $(LINK) $(SHARED) -o $@ $^ -Wl,-rpath,'$$ORIGIN' \
		$(shell pkg-config --libs ompi-c) -lm

$(MPI_OBJECTS) $(addprefix tidy/,$(MPI_SOURCES)): private INCLUDE = \
	$(patsubst -I%,-isystem %,$(shell pkg-config --cflags ompi-c))

$(FORMAT_PLUGINS): $(BUILD)/lib/libdnnlua_%.so: $(BUILD)/core/%/plugin.o $(CORE)
	$(call say,link $@) $(LINK) $(SHARED) -o $@ $^ -Wl,-rpath,'$$ORIGIN' $($*_LIBS)

$(BUILD)/core/hdf5/plugin.o tidy/core/hdf5/plugin.c: private INCLUDE = \
	$(patsubst -I%,-isystem %,$(shell pkg-config --cflags hdf5))

# This one embeds the kernels' text with .incbin, which -MMD does not see.
$(BUILD)/core/cuda/sources.o: $(wildcard core/cuda/kernels/*) core/tensor/scalar.h core/optim/rule.h \
	core/tensor/resample.h

$(BUILD)/%.o: %.c $(BUILD)/compile.settings
	@mkdir -p $(@D)
	$(call say,compile $<) $(COMPILE) $(INCLUDE) -c -o $@ $<

$(BUILD)/%.wide.o: %.c $(BUILD)/compile.settings
	@mkdir -p $(@D)
	$(call say,compile $< for f64) $(COMPILE) -DDNN_WIDE -c -o $@ $<

# These files change only when their text does, so new flags or features trigger a rebuild.
$(BUILD)/compile.settings: export SETTINGS := $(COMPILE)
$(BUILD)/cuda.settings: export SETTINGS := $(CUDA_FOUND) $(CUDA_INCLUDE)
$(BUILD)/link.settings: export SETTINGS := $(LINK) $(LUA_LIBS) $(LIBS) $(CUDA_LIBS) \
	$(SOURCES) $(KERNELS) $(CUDA_SOURCES)
$(BUILD)/compile.settings $(BUILD)/cuda.settings $(BUILD)/link.settings: always
	@mkdir -p $(@D)
	@echo "$$SETTINGS" | cmp -s - $@ || echo "$$SETTINGS" >$@

# clang-tidy reads each file as the compiler does.
TIDY := $(addprefix tidy/,core/main.c $(ENTRY) $(SOURCES) $(KERNELS) $(CUDA_SOURCES) $(MPI_SOURCES) \
	$(FORMAT_SOURCES))
.PHONY: $(TIDY)
tidy: $(TIDY)
$(TIDY): tidy/%:
	@clang-tidy --quiet $* -- $(LANGUAGE) $(INCLUDE) -fopenmp -fno-caret-diagnostics

-include $(patsubst %.o,%.d,$(BUILD)/core/main.o $(BUILD)/tests/fuzz/parsers.o $(OBJECTS) $(CUDA_OBJECTS) $(MPI_OBJECTS)) \
	$(FORMAT_SOURCES:%.c=$(BUILD)/%.d)
