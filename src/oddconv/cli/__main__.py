import sys

from oddconv.cli import main

sys.exit(main())
