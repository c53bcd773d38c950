"""The LightningModules of the three tasks."""
