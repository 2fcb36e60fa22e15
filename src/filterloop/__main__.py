from filterloop.cli.main import main

main(prog_name="filterloop")
