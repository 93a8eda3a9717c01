import sys

from pymc_gibbs.cli import main

sys.exit(main())
