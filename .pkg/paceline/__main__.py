import sys

from paceline.api.cli import main

sys.exit(main())
