"""Lets ``python -m lightning_imbalance`` and ``torchrun -m lightning_imbalance`` run the command."""

from lightning_imbalance.cli.main import main

if __name__ == "__main__":
    main()
