"""The types that everything shares, in plain PyTorch."""
