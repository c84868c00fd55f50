"""From a spec to a loaded kernel: compile, cache, bundle. Only compiling itself needs the DSL."""
