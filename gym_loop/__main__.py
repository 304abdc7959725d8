import sys

from gym_loop._cli import main

if __name__ == "__main__":
    sys.exit(main())
