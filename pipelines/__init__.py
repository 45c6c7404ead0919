"""One module a command. Each has `main(arguments)`, which wires stages together and returns the exit status."""
