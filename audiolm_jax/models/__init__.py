"""From a batch to a loss: the stages and their token layout."""
