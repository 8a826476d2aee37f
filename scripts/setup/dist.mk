# The Makefile of the folder that `make dist` leaves. Everything in it is already built.

TEST := bin/dnnlua tests/run.lua $(if $(JOBS),--jobs $(JOBS)) $(if $(WRAP),--wrap '$(WRAP)') $(TESTS)

.PHONY: all run test test-gpu

all:
	@echo 'The program is bin/dnnlua. The targets are run, test and test-gpu.'

run:
	bin/dnnlua examples/train.lua

test:
	@$(TEST)

test-gpu:
	@DNNLUA_TEST_GPU=1 $(TEST) --tags gpu
