"""`python -m thinkclock`."""

from thinkclock.cli.app import main

main()
