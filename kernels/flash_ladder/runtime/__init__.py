"""From a call of `attention` to its launches: parse, check, plan, launch. This needs no DSL."""
