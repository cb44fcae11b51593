"""`python -m recontrast`."""

from recontrast.cli.main import main

if __name__ == "__main__":
    main()
