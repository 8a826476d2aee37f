# doc/install.md describes the targets and the variables.

BUILD ?= build

MAKEFLAGS += --no-print-directory
COMPILE := -f scripts/setup/build.mk

.PHONY: all

all:
	@$(MAKE) $(COMPILE) BUILD=$(BUILD)
