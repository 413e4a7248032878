import sys

from order_calib.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
