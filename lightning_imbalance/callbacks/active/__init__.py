"""Active learning as a loop within one fit."""
