BUILD ?= build
CUDA_HOME ?= /usr/local/cuda

CFLAGS ?= -O3 -g
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wno-unused-parameter
# Without these two, compilers keep branches and calls in loops that they could vectorise.
MATH := -fno-math-errno -fno-trapping-math
COMPILE = $(CC) -std=c11 -D_GNU_SOURCE -Icore -fPIC -fopenmp -MMD $(WARNINGS) $(MATH) $(CFLAGS) $(FLAGS)

SOURCES := $(wildcard $(addprefix core/,$(addsuffix /*.c,base tensor cpu program data bind)))
KERNELS := $(wildcard core/cpu/kernels/*.c)
OBJECTS := $(patsubst %.c,$(BUILD)/%.o,$(SOURCES) $(KERNELS)) $(KERNELS:%.c=$(BUILD)/%.wide.o)
FLAGS := $(shell pkg-config --cflags lua5.4) -DDNN_ONEDNN
LIBS := -ldnnl -lm -ldl

CUDA_SOURCES := $(wildcard core/cuda/*.c)
CUDA_OBJECTS := $(CUDA_SOURCES:%.c=$(BUILD)/%.o)

all: $(BUILD)/lib/libdnnlua.so $(if $(CUDA_SOURCES),$(BUILD)/lib/libdnnlua_cuda.so)

$(BUILD)/lib/libdnnlua.so: $(OBJECTS)
	@mkdir -p $(@D)
	$(COMPILE) -shared -Wl,-soname,libdnnlua.so -o $@ $^ $(LIBS)

# The driver's functions stay undefined and bind lazily, so that the plug-in loads without one.
$(BUILD)/lib/libdnnlua_cuda.so: $(CUDA_OBJECTS) $(BUILD)/lib/libdnnlua.so
	$(COMPILE) -shared -o $@ $^ -Wl,-z,lazy -Wl,-rpath,'$$ORIGIN' -L$(CUDA_HOME)/lib64 -lcudnn -lcublasLt -lnvrtc

$(CUDA_OBJECTS): FLAGS += -isystem $(CUDA_HOME)/include

# This one embeds the kernels' text with .incbin, which -MMD does not see.
$(BUILD)/core/cuda/sources.o: $(wildcard core/cuda/kernels/*) core/tensor/scalar.h core/optim/rule.h

$(BUILD)/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) -c -o $@ $<

$(BUILD)/%.wide.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) -DDNN_WIDE -c -o $@ $<

-include $(OBJECTS:.o=.d) $(CUDA_OBJECTS:.o=.d)
