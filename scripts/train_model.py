"""The same as `multi-token train`."""

import sys

from multi_token.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
