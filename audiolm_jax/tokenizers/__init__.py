"""From audio to tokens, and back."""
