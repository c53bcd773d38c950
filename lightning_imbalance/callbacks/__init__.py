"""The callbacks. Each works on any LightningModule."""
