"""The ``lightning-imbalance`` command."""
