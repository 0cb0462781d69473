"""The same as `multi-token serve`."""

import sys

from multi_token.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
