"""`python -m toolnexus` is the `toolnexus` command."""

from .cli import main

if __name__ == "__main__":
    main(prog_name="toolnexus")
