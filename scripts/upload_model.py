"""The same as `multi-token upload`."""

import sys

from multi_token.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["upload", *sys.argv[1:]]))
