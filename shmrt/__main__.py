"""`python -m shmrt` is the `shmrt` command."""

from shmrt.cli import main

if __name__ == "__main__":
    main()
