"""`python -m kinsplit`."""

from kinsplit.cli.main import main

if __name__ == "__main__":
    main()
