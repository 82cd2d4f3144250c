"""The one trainer, its optimizers and its logs."""
