"""Rebalance, our recommended method for classifiers."""
