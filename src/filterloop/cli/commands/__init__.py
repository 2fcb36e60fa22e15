"""The commands and their options, a file for each family. A command imports what it needs only when it runs."""
