import sys

from paceline.api.cli.commands import main

sys.exit(main())
