"""The command line. A command imports heavy modules only when it runs, so that --help and completion are instant."""
