import sys

from multi_token.cli.main import main

sys.exit(main())
