"""From tensors to tensors."""
