import sys

from packmul._cli.main import main

sys.exit(main())
