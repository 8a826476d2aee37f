-- Busted's configuration.
return {
  default = {
    ROOT = { "tests" },
    pattern = "_spec%.lua$",
    loaders = "lua",
    lpath = "",
    cpath = "",
    output = "tests.runner.events",
    lazy = true, -- a `setup` runs only in the processes that have a test for it
    ["auto-insulate"] = false, -- the C module and its metatables belong to the process
  },
}
