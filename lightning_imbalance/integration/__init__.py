"""Reaches into a running Trainer. Only this package touches private Lightning or DataLoader API."""
