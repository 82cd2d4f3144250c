"""Speed beside the fastest peers, and what the demo's model can say."""
