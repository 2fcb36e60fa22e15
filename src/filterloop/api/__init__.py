"""The work behind the commands, and the single steps that users call from Python."""
