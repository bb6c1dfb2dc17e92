"""The names, defaults, limits and help text of every command's options. The CLI is generated from these classes."""
