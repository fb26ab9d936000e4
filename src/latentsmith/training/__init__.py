"""Fine-tuning from the store."""
