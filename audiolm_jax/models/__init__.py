"""From a batch to a loss: the stages, SoundStorm and their token layout."""
