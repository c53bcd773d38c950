"""Uses a trained model without a Trainer: from a checkpoint, or from an exported folder."""
