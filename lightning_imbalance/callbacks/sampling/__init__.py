"""SABI, its parts and its baselines."""
