"""``python -m gaudi_compile``."""

from gaudi_compile.cli import main

if __name__ == "__main__":
    main()
