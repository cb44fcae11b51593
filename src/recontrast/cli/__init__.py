"""The CLI parses arguments, calls the API and prints results. Imports are deferred to keep `--help` fast."""
