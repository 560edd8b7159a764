"""The entry point of `python -m vlarmor`, and of each rank under `accelerate launch -m vlarmor`."""

from .workflow.cli import main

if __name__ == "__main__":
    main()
