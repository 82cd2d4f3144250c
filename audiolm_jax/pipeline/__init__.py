"""Jobs that join the parts: fit, tokenize, train, export and run."""
