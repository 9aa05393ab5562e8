"""The entry point of `python -m fusedjax.demo`."""

from fusedjax.demo._harness.command_line import main

if __name__ == "__main__":
    main()
