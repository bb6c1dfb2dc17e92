"""The command-line interface. No other package prints."""
