"""Every stored format."""
