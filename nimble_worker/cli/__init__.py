"""The `nimble-worker` command: one thin module per subcommand."""
