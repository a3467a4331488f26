"""The `compile-once` command. Each module is one subcommand, which its `register` adds to the parser."""
