"""The audiolm command: the only place that parses flags or gin."""
