"""The papers' formulas as pure tensor functions: no Lightning, no state."""
