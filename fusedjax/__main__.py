"""The entry point of `python -m fusedjax`."""

from fusedjax._self_check.report import main

if __name__ == "__main__":
    raise SystemExit(main())
